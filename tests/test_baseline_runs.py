"""The other algorithms of Table 3 as whole runs, and the building blocks that they add."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL_MODEL, TINY_ROLLOUTS, assert_same_run, read_metrics, read_policy_arrays

from edge_of_reach import UserError, load_run, results
from edge_of_reach.algorithms import bc, combo, cql, edac, mobile, morel, rambo
from edge_of_reach.common import average_terms, map_where
from edge_of_reach.envs import evaluation
from edge_of_reach.experiments import collect, evaluate, report, sweep
from edge_of_reach.training import storage
from edge_of_reach.training.population import train_population

SETTINGS = TINY_ROLLOUTS | dict(env="hopper-medium", model=SMALL_MODEL, num_critics=2, real_ratio=0.5)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    collect.collect_dataset(
        collect.Options("hopper", path := str(tmp_path_factory.mktemp("data") / "data.npz"), steps=300)
    )
    return path


def make_config(module, **values):
    return module.Config(**{name: value for name, value in SETTINGS.items() if hasattr(module.Config, name)} | values)


@pytest.mark.parametrize(
    ("module", "shared", "varied"),
    [
        (mobile, {}, dict(penalty_weight=50.0)),
        (morel, dict(rollout_length=40), dict(threshold_coef=0.9, halt_penalty=1.0)),
        (combo, {}, dict(cql_weight=0.5)),
        (rambo, dict(model_updates_per_epoch=4, pretrain_epochs=2), dict(adversarial_lr=0.01)),
        (cql, {}, dict(cql_temperature=3.0)),
        (edac, {}, dict(eta=20.0)),
        (bc, {}, dict(actor_lr=0.01)),
    ],
)
def test_a_member_extends_alone_to_the_run_trained_alone_and_is_loaded_evaluated_and_reported(
    module, shared, varied, dataset, capsys
):
    config = make_config(module, dataset=dataset, **shared | varied, run_dir="runs/member", epochs=1)
    configs = [make_config(module, dataset=dataset, **shared, run_dir="runs/other", epochs=1), config]
    assert [error for _, error in train_population(module.train, configs)] == [None, None]
    assert "Training 2 runs as one program" in capsys.readouterr().out
    for run_dir in ("runs/member", "alone"):
        [result] = module.train(dataclasses.replace(config, epochs=2, run_dir=run_dir))
    assert "Resuming after epoch 1" in capsys.readouterr().out
    assert_same_run("runs/member/seed_0", "alone/seed_0", 2e-3)

    run = load_run("alone")
    obs, policy = np.float32(np.random.default_rng(0).normal(size=(5, 11))), read_policy_arrays(result["folder"])
    np.testing.assert_allclose(run.actor(obs), evaluation.compute_action(policy, obs), atol=1e-4)
    [returns] = evaluate.evaluate_policies(evaluate.Options("alone", episodes=2)).values()
    assert len(returns) == 2 and min(returns) > 0
    assert result["eval_score"] in [row["mean"] for row in report.write_report(report.Options(("alone",)))]
    if module is rambo:
        assert abs(run.model.logvar_bounds - storage.read_arrays(result["folder"] / "model.npz")["bounds"]).max() > 0.01
    if module is morel:
        line = read_metrics("alone/seed_0")[0]
        assert 0 < line["halt_fraction"] < 1 and 20 < line["rollout_rows"] < 20 * 40


def test_true_dynamics_have_no_penalty_and_no_halts():
    [result] = mobile.train(mobile.Config(**TINY_ROLLOUTS))
    assert read_metrics(result["folder"])[-1]["penalty"] == 0
    [result] = morel.train(morel.Config(**TINY_ROLLOUTS))
    assert read_metrics(result["folder"])[-1]["rollout_rows"] == 20 * 3


@pytest.mark.parametrize(
    ("module", "values", "message"),
    [
        (mobile, dict(model=dict(elites=1)), "--model.elites 2"),
        (morel, dict(threshold_coef=3.0), "cannot exceed 1"),
        (combo, dict(real_ratio=0.01), "Raise --real-ratio"),
        (rambo, dict(updates_per_epoch=5), "multiples of --rollout-rounds"),
        (rambo, dict(env="point2d"), "learned model"),
        (cql, dict(env="point2d"), "requires --dataset"),
        (bc, dict(diagnostics=True), "has none"),
    ],
)
def test_a_config_that_cannot_work_is_refused(module, values, message):
    with pytest.raises(UserError, match=message):
        module.train(make_config(module, **values))


def test_table3_has_every_published_column():
    published = {row["method"] for row in results.published("scores") if row["table"] == "3"}
    jobs = sweep.plan_jobs(sweep.Options(name="table3", seeds=(0,)))
    assert len(jobs) == 9 * 8 and {job.run_directory.name.partition("_")[0].upper() for job in jobs} == published


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_map_where_and_average_terms_equal_their_plain_forms(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    x, masks = jax.numpy.asarray(rng.normal(size=(300, 2))), rng.random((3, 300)) < [[0.0], [0.5], [1.0]]
    outputs = jax.jit(jax.vmap(lambda mask: map_where(mask, lambda x: 2 * x.T, x, out_axis=1)))(masks)
    for mask, output in zip(masks, outputs, strict=True):
        np.testing.assert_array_equal(output[:, mask], 2 * x[mask].T)

    def compute_loss(average, w):  # `w` enters as the parameters, through the arrays and through the closure
        return average(lambda params, x: jnp.sin(params @ x) * w[0], w, x * w)

    def average_plainly(function, params, x):
        return jax.vmap(partial(function, params))(x).mean()

    ours, expected = (
        jax.jit(jax.value_and_grad(partial(compute_loss, f)))(x[0]) for f in (average_terms, average_plainly)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), ours, expected)
