"""The baselines do the same arithmetic as we do, and the benchmark reports what it promises."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, SMALL_MODEL, TINY_ROLLOUTS, make_linear_data, read_metrics

from edge_of_reach.algorithms import ravl
from edge_of_reach.benchmarks import eager_run, reference, throughput, workloads
from edge_of_reach.common import EnsembleTrainer
from edge_of_reach.envs import datasets
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import collect, report
from edge_of_reach.training.formats import to_named_arrays

torch = pytest.importorskip("torch", reason="the PyTorch baselines need the bench extra")

from edge_of_reach.benchmarks import torch_eager, torch_tuned  # noqa: E402


@pytest.mark.parametrize(
    ("variant", "file"), [("eager", "ravl"), ("eager", "sac"), pytest.param("tuned", "ravl", marks=pytest.mark.slow)]
)
def test_pytorch_matches_the_recorded_updates(variant, file):
    recorded = dict(np.load(ROOT / f"tests/reference/{file}_updates.npz"))
    config = ravl.Config(env="none", num_critics=len(recorded["before/critic/0/w"]), eta=float(recorded["eta"]))
    before = {name.removeprefix("before/"): value for name, value in recorded.items()}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    agent = (torch_eager if variant == "eager" else torch_tuned).Agent(config, before, device)
    for step, batch in enumerate(reference.read_batches(recorded)):
        logs = agent.update(*(torch.tensor(np.float64(x), device=device) for x in batch))
        for name in ("critic_loss", "actor_loss", "alpha"):
            assert float(logs[name]) == pytest.approx(recorded[f"log/{name}"][step], abs=1e-8)
    for part in ("actor", "critic", "target"):
        for name, weights in getattr(agent, part).items():
            np.testing.assert_allclose(weights.detach().cpu(), recorded[f"after/{part}/{name}"], rtol=0, atol=1e-8)


def test_our_dynamics_steps_equal_pytorchs_with_its_own_adam_and_weight_decay():
    _, data = datasets.load_dataset("none", make_linear_data())
    with jax.enable_x64():
        trainer = EnsembleTrainer(SMALL_MODEL)
        split = trainer.prepare(
            (
                jax.tree.map(np.float64, data.transitions)._replace(terminal=data.transitions.terminal),
                data.has_next_obs,
            ),
            0,
        )
        state = jax.tree.map(
            lambda x: np.float64(x) if x.dtype.kind == "f" else x, trainer.init(split, jax.random.PRNGKey(0))
        )
        state = state._replace(weights=jax.tree.map(lambda x: x + 0.1, state.weights))
        weights = dict(members=state.weights[0], bounds=state.weights[1], centre=0.0, scale=1.0)
        theirs = torch_eager.Dynamics(jax.tree.map(np.array, to_named_arrays(weights)), 2)
        for index in np.random.default_rng(0).integers(300, size=(5, 3, 32)):
            theirs.train_step(*(torch.tensor(np.array(x)) for x in split.get_examples(index)[:2]))
            state = jax.jit(trainer.train_step)(state, split, index)
    np.testing.assert_allclose(theirs.bounds.detach(), state.weights[1], rtol=0, atol=1e-9)
    for layer in range(2):
        weights = [member[layer].weight.detach().T for member in theirs.members]
        np.testing.assert_allclose(weights, state.weights[0][str(layer)]["kernel"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["mopo", *(pytest.param(x, marks=pytest.mark.slow) for x in ("epoch", "dynamics-x6"))])
def test_the_benchmark_writes_its_rows_and_chart(name):
    shape = workloads.Shape(obs_size=5, action_size=2, batch_size=64, width=16)
    options = throughput.Options((name,), ("eager",), shape, repeats=1, effort=1e-4, json="rows.json")
    throughput.run_benchmark(options)
    rows = json.loads(Path("rows.json").read_text())
    assert [(row["work"], row["baseline"]) for row in rows] == [(name, "eager")]
    assert all(
        row["ratio"] == pytest.approx(row["theirs"]["ms"] / row["ours"]["ms"], rel=0.01, abs=0.01) for row in rows
    )
    assert Path(options.chart).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_run_repeated_in_pytorch_learns_the_same_values_and_is_reported_beside_it():
    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=300))
    sizes = TINY_ROLLOUTS | dict(updates_per_epoch=100, rollouts_per_epoch=200, batch_size=64, critic_lr=3e-3)
    ravl.train(ravl.Config(env="hopper", dataset="data.npz", run_dir="runs/jax", model=SMALL_MODEL, **sizes))
    eager_run.repeat_run(eager_run.Options("runs/jax", "runs/torch"))
    ours, theirs = (read_metrics(f"runs/{name}/seed_0")[-1] for name in ("jax", "torch"))
    for name in ("alpha", "critic_loss"):
        assert theirs[name] == pytest.approx(ours[name], rel=0.2)
    rows = report.write_report(report.Options(curves=False))
    assert [(row["algorithm"], row["mean"]) for row in rows] == [
        ("ravl", ours["eval_score"]),
        ("ravl_eager", theirs["eval_score"]),
    ]
    with pytest.raises(UserError, match="exists"):
        eager_run.repeat_run(eager_run.Options("runs/jax", "runs/jax"))


def test_pytorchs_rollouts_keep_a_terminal_step_and_nothing_after_it():
    class Climb:
        def roll_out(self, agent, obs, length, steps):
            steps[3][:] = torch.arange(length).repeat_interleave(len(obs))[:, None]

    rows = [
        torch.tensor(np.float32(column)) for column in datasets.load_dataset("none", make_linear_data())[1].transitions
    ]
    config = ravl.Config(env="none", rollouts_per_epoch=2, rollout_length=4)
    steps = eager_run.generate_rollouts(config, lambda obs: obs[:, 0] % 2 == 1, Climb(), None, rows)
    assert steps[3][:, 0].tolist() == steps[4].tolist() == [0, 0, 1, 1]
