"""Whole runs through `train`: the family of algorithms, seeds and divergence."""

import os
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_MODEL,
    SMALL_MODEL_FLAGS,
    TINY_ROLLOUTS,
    assert_same_policy,
    assert_same_run,
    make_linear_data,
    read_metrics,
    read_policy_arrays,
    require_success,
    run_python,
    save_dataset,
    to_flags,
)

from edge_of_reach.algorithms import dr3, mbpo_offline, mopo, oracle_mbpo, ravl
from edge_of_reach.errors import UserError
from edge_of_reach.training import model_cache
from edge_of_reach.training.run_directory import RunDirectory

DATA = make_linear_data(seed=1)  # other files cache models fitted beside other seeds, which differ by rounding
SETTINGS = TINY_ROLLOUTS | dict(env="none", model=SMALL_MODEL, real_ratio=0.5)
AS_MBPO = dict(actor_lr=3e-4, alpha_lr=3e-4, actor_decay_epochs=None, max_alpha=None)


def train(module, data=None, **settings):
    return module.train(module.Config(**settings), data)[0]["folder"]


@pytest.fixture(scope="module")
def mbpo_run(tmp_path_factory):
    return train(mbpo_offline, DATA, **SETTINGS, run_dir=tmp_path_factory.mktemp("mbpo"))


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (mopo, AS_MBPO | dict(penalty_weight=0.0)),
        (ravl, dict(num_critics=2, eta=0.0)),
        (dr3, dict(dr3_weight=0.0, diagnostics=False)),
    ],
)
def test_the_family_equals_mbpo_under_equal_settings_and_shares_its_model(mbpo_run, module, settings, monkeypatch):
    monkeypatch.setattr(model_cache, "fit_models", None)  # a second fit would fail
    assert_same_run(train(module, DATA, **SETTINGS, **settings), mbpo_run, tolerance=0 if module is dr3 else 1e-4)


def test_the_penalty_and_the_diversity_term_each_change_the_run(mbpo_run):
    plain = read_metrics(mbpo_run)[0]
    assert read_metrics(train(mopo, DATA, **SETTINGS, **AS_MBPO))[0]["rollout_reward"] < plain["rollout_reward"] - 1
    assert (
        abs(
            read_metrics(train(ravl, DATA, **SETTINGS, num_critics=2, eta=1000.0))[0]["critic_loss"]
            - plain["critic_loss"]
        )
        > 1
    )


def test_on_the_2d_task_mopo_is_the_oracle():
    seed_paths = [train(module, **TINY_ROLLOUTS) for module in (mopo, oracle_mbpo)]
    ours, oracle = map(read_metrics, seed_paths)
    assert [line.pop("penalty") for line in ours] == [0, 0] and [line.pop("edge_share") for line in oracle] == [0, 0]
    # The two programs round differently on some CPUs.
    assert ours == [pytest.approx(line, rel=1e-5, abs=1e-6) for line in oracle]
    assert_same_policy(*seed_paths, tolerance=1e-6)


def test_one_seed_fixes_everything_and_diagnostics_change_nothing(mbpo_run, monkeypatch):
    monkeypatch.setenv("EDGE_OF_REACH_CACHE", "elsewhere")  # so the model is fitted again too
    again = train(mbpo_offline, DATA, **SETTINGS, diagnostics=True)
    assert {"feature_dot", "feature_cosine", "feature_norm", "effective_rank"} < read_metrics(again)[0].keys()
    assert_same_run(again, mbpo_run, tolerance=1e-6)  # another program may sum a logged mean in another order
    np.testing.assert_equal(read_policy_arrays(again), read_policy_arrays(mbpo_run))
    assert (
        read_metrics(train(mbpo_offline, DATA, **SETTINGS, seed=1))[0]["q_mean"] != read_metrics(mbpo_run)[0]["q_mean"]
    )


@pytest.mark.parametrize("devices", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 3))])
def test_a_seed_among_others_equals_the_seed_alone(devices, tmp_path):
    data = save_dataset(tmp_path / "data.npz", DATA)
    # Wide enough for the sparse backward pass, and for the seeds of a device to take turns.
    settings = TINY_ROLLOUTS | dict(env="none", dataset=data, width=256, depth=2, num_critics=4)
    arguments = to_flags(settings | SMALL_MODEL_FLAGS)
    simulated = os.environ | {
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
    }
    require_success(
        run_python(
            ROOT / "algorithms/ravl.py", *arguments, "--seed=4", "--num-seeds=3", "--run-dir=many", env=simulated
        )
    )
    assert RunDirectory(Path("many")).read_record()["device"].startswith(f"{devices} ×")
    assert_same_run("many/seed_6", train(ravl, **settings, model=SMALL_MODEL, seed=6), tolerance=2e-3)
    assert read_metrics("many/seed_5") != read_metrics("many/seed_6")


def test_the_oracle_runs_several_seeds_in_mujoco():
    from edge_of_reach.experiments import collect

    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=200))
    settings = TINY_ROLLOUTS | dict(env="hopper", dataset="data.npz")
    both = oracle_mbpo.train(oracle_mbpo.Config(**settings, num_seeds=2))
    assert_same_run(both[1]["folder"], train(oracle_mbpo, **settings, seed=1), tolerance=1e-3)
    assert both[1]["eval_score"] == pytest.approx(100 * (both[1]["eval_return"] + 20.272305) / 3254.572305)
    assert not Path(train(ravl, **settings, dynamics="true"), "model.npz").exists()


def test_a_real_run_diverges_cleanly():
    [result] = ravl.train(ravl.Config(**TINY_ROLLOUTS | dict(critic_lr=1e30, epochs=50)))
    assert result["status"] == "diverged" and len(read_metrics(result["folder"])) == result["epoch"] < 50
    assert all(np.isfinite(array).all() for array in read_policy_arrays(result["folder"]).values())


def test_more_epochs_extend_a_run_and_other_changes_are_refused_by_name(mbpo_run):
    directory = train(mbpo_offline, DATA, **SETTINGS | dict(epochs=1))
    assert train(mbpo_offline, DATA, **SETTINGS) == directory
    assert_same_run(directory, mbpo_run)
    before = {path: path.read_bytes() for path in directory.parent.rglob("*") if path.is_file()}
    train(mbpo_offline, DATA, **SETTINGS)
    for module, data, change, message in (
        (mbpo_offline, DATA, dict(tau=0.1, epochs=1), "--tau: stored 0.005, requested 0.1"),
        (mbpo_offline, make_linear_data(seed=2), {}, "data: stored the arrays given"),
        (mopo, DATA, {}, "algorithm: stored mbpo_offline, requested mopo"),
    ):
        with pytest.raises(UserError, match=message):
            train(module, data, **SETTINGS | change, run_dir=directory.parent)
    assert before == {path: path.read_bytes() for path in directory.parent.rglob("*") if path.is_file()}


def test_terminal_transitions_without_a_termination_function_never_roll_out():
    data = DATA | {"terminals": DATA["next_observations"][:, 0] > 1}
    with pytest.raises(UserError, match="no termination function"):
        train(ravl, data, **SETTINGS)
    Path("rules.py").write_text(
        "def high(obs): return obs[:, 0] > 1\ndef branching(obs): return True if obs.sum() > 0 else False"
    )
    with pytest.raises(UserError, match="--termination must map"):
        train(ravl, data, **SETTINGS, termination="rules.py:branching")
    assert 20 <= read_metrics(train(ravl, data, **SETTINGS, termination="rules.py:high"))[0]["rollout_rows"] < 60
    directory = train(ravl, data, **SETTINGS | dict(real_ratio=1.0))
    assert "rollout_rows" not in read_metrics(directory)[0] and not (directory / "model.npz").exists()


@pytest.mark.parametrize("units", [dict(observations=1e-3), dict(observations=1e4), dict(rewards=1e3)])
def test_outside_the_papers_tasks_training_does_not_depend_on_units(mbpo_run, units):
    scales = units | {"next_observations": units.get("observations", 1)}
    scaled_run = train(mbpo_offline, {key: value * scales.get(key, 1) for key, value in DATA.items()}, **SETTINGS)
    for line, expected in zip(read_metrics(scaled_run), read_metrics(mbpo_run), strict=True):
        assert line == pytest.approx(expected, rel=2e-2, abs=1e-4)
    assert not any(
        module.Config(env=env).normalize for module in (ravl, mopo, dr3) for env in ("point2d", "hopper-medium")
    )
