"""Each figure script end to end, on runs far too short to show its effect."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import SMALL_MODEL

from edge_of_reach import load_run
from edge_of_reach.algorithms import ravl
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import collect, plotting
from edge_of_reach.experiments.figures import (
    coadaptation,
    collapse_map,
    dr3_collapse,
    figure3,
    figure4,
    figure5,
    figure6,
    figure7,
    point2d_study,
    rollout_study,
    table2,
    tandem_fork,
    tandem_gap,
    true_dynamics,
)
from edge_of_reach.experiments.figures.experiment import Experiment


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    create = Experiment.create

    def create_small(module, runs, **settings):
        small = dict(
            updates_per_epoch=3,
            batch_size=16,
            width=8,
            depth=1,
            eval_episodes=1,
            rollouts_per_epoch=20,
            model=SMALL_MODEL,
        )
        return create(
            module, runs, **settings | {name: value for name, value in small.items() if hasattr(module.Config, name)}
        )

    monkeypatch.setattr(Experiment, "create", create_small)


def read_numbers(name):
    assert Path(f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    return json.loads(Path(f"figures/{name}.json").read_text())


def test_the_2d_figures_share_their_runs():
    options = point2d_study.Options(num_seeds=1, epochs=1)
    for script in (figure4, figure5, figure7):
        script.create_figure(options)
    assert len([*Path("runs").iterdir()]) == 3
    measurements = read_numbers("figure4")
    assert measurements["optimal_return"] == pytest.approx(25.8, abs=0.2) and measurements["share_patched"] == [0]
    assert (
        measurements["SAC"]["q_mean"]
        == measurements["SAC with the oracle patch"]["q_mean"]
        != measurements["RAVL"]["q_mean"]
    )
    assert read_numbers("figure5")["median_variance"]["edge of reach"] > 0
    assert read_numbers("figure7")["RAVL"]["first_seed_share_ending_at_edge"] == {"1": 0}


def test_the_collapse_map():
    collapse_map.create_figure(collapse_map.Options(goals=(6,), depths=(2,), lengths=(), num_seeds=1, epochs=1))
    assert read_numbers("collapse_map")["goal 6, depth 2, k = 10, no edge"]["outcome"] == ["fails"]
    outcomes = [
        collapse_map.classify_outcome(np.array(shares), 500, 100) for shares in ([0.1, 0.9], [0.9, 0.1], [0.2, 0.1])
    ]
    assert outcomes == ["learns", "improves, then collapses", "collapses"]


def test_the_locomotion_figures_train_runs_or_read_existing_ones():
    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=300))
    figure3.create_figure(figure3.Options("hopper-medium", "data.npz", epochs=1))
    options = rollout_study.Options(("hopper-medium",), ("data.npz",), (1,), rollouts=100)
    table2.create_figure(options)
    figure6.create_figure(options)
    assert len(paths := sorted(map(str, Path("runs").iterdir()))) == 5
    expected = {name: read_numbers(name) for name in ("figure3", "table2", "figure6")}
    (_, agents), (label, rewards), (_, penalties) = (list(numbers.items())[-1] for numbers in expected.values())
    assert [len(agent["q_mean"][0]) for agent in agents.values()] == [1] * 5
    assert "not D4RL" in label and rewards["published"]["dataset"] == "hopper-medium-replay"
    assert 0.5 < rewards["true_reward"][0] < 1.5

    [study] = rollout_study.sample_rollouts(ravl, options)
    run, obs, action = (
        load_run(ravl_path := next(p for p in paths if "/ravl" in p and "true" not in p)),
        *study.transitions[:2],
    )
    penalty = np.linalg.norm(run.model.predict(obs, action)[1], axis=-1).max(axis=0)
    variance = run.critics(obs, action).var(axis=0)
    assert penalties["pearson"] == pytest.approx(scipy.stats.pearsonr(penalty, variance)[0], abs=2e-3)
    assert penalties["spearman"] == pytest.approx(scipy.stats.spearmanr(penalty, variance)[0], abs=2e-3)

    shutil.rmtree("figures")
    figure3.create_figure(figure3.Options(from_runs=tuple(paths)))
    table2.create_figure(rollout_study.Options(from_runs=(paths[0],), rollouts=100))
    figure6.create_figure(rollout_study.Options(from_runs=(ravl_path,), rollouts=100))
    assert {name: read_numbers(name) for name in expected} == expected
    with pytest.raises(UserError, match="is a run of mbpo_offline. Expected a run of ravl"):
        figure6.create_figure(rollout_study.Options(from_runs=(paths[0],)))
    collect.collect_dataset(collect.Options("hopper", "other.npz", steps=200))
    with pytest.raises(UserError, match="other.npz is not the dataset"):
        figure6.create_figure(rollout_study.Options(from_runs=(ravl_path,), datasets=("other.npz",)))


def test_figure_3_gives_all_agents_equal_hyperparameters():
    configs = [run.config for run in figure3.create_experiments(figure3.Options())]
    for name in ("epochs", "actor_lr", "critic_lr", "alpha_lr", "rollout_length", "real_ratio"):
        assert [getattr(config, name) for config in configs] == [getattr(ravl.Config(env=configs[0].env), name)] * 5
    for config in (configs[1], configs[3]):
        assert (config.actor_decay_epochs, config.max_alpha, config.obs_limit) == (None, None, None)


@pytest.mark.slow
def test_the_passive_learning_figures():
    tandem_gap.create_figure(tandem_gap.Options(epochs=2, num_seeds=2, variations=("plain",)))
    plain = read_numbers("tandem_gap_cartpole")["plain"]
    assert plain["final_gap"]["mean"] == np.subtract(plain["final_active"], plain["final_passive"]).mean()
    tandem_fork.create_figure(tandem_gap.GameOptions(epochs=2, num_seeds=1))
    assert len(read_numbers("tandem_fork")["copy"][0]) == 1
    dr3_collapse.create_figure(dr3_collapse.Options(weights=(0.1,), num_seeds=1, epochs=1))
    assert read_numbers("dr3_collapse")["0.1"]["feature_dot"][0] > 0
    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=300))
    coadaptation.create_figure(coadaptation.Options(("hopper",), ("data.npz",), epochs=1))
    assert [name.split()[0] for name in read_numbers("coadaptation")] == ["hardware", "TD", "SARSA", "DR3"]


@pytest.mark.slow
def test_each_model_based_method_runs_on_the_2d_task():
    true_dynamics.create_figure(true_dynamics.Options(num_seeds=1, epochs=1))
    numbers = read_numbers("true_dynamics")
    assert all(numbers[label]["eval_return"][0] > 0 for label in true_dynamics.METHODS)
    assert numbers["COMBO"]["data"]["rows"] == 10_000


@pytest.mark.parametrize(
    ("values", "linear_threshold"), [((0.9, 3.6), None), ((2, 3), None), ((200, 700), 10), ((1, 1e10), 10)]
)
def test_a_logarithmic_axis_has_at_least_two_labels(values, linear_threshold):
    _, [[axes]] = plotting.make_figure(1, 1, (4.2, 3.0))
    axes.plot(values)
    plotting.set_log_scale(axes, linear_threshold)
    bottom, top = axes.get_ylim()
    assert len({label.get_text() for label in axes.get_yticklabels() if bottom <= label.get_position()[1] <= top}) >= 2
