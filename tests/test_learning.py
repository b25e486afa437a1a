"""A probe task with known values, on which each actor-critic must learn within seconds."""

import numpy as np
import pytest
from helpers import read_metrics

from edge_of_reach import load_run
from edge_of_reach.algorithms import (
    bc,
    combo,
    cql,
    dr3,
    edac,
    mbpo_offline,
    mobile,
    mopo,
    morel,
    oracle_mbpo,
    rambo,
    ravl,
)
from edge_of_reach.envs import Point2D

SIZES = dict(epochs=2, updates_per_epoch=1000, batch_size=64, width=32, depth=2, num_critics=2, rollouts_per_epoch=500)
LEARNING = dict(actor_lr=3e-3, critic_lr=3e-3, alpha_lr=1e-2, tau=0.05, gamma=0.5, slow_from_epoch=1)
MODEL = dict(members=2, elites=2, width=32, depth=2, batch_size=64, learning_rate=5e-3, max_epochs=15)


def make_two_step_data(episode_count=1500):
    """s₀ counts steps, and the second step is terminal. The reward is 1 − (a − a*)², with a* = 0.5, then −0.5."""
    step, action = np.tile([0.0, 1.0], episode_count), np.random.default_rng(0).uniform(-1, 1, 2 * episode_count)
    action[:2] = -1, 1  # the action bounds
    return {
        "observations": step[:, None],
        "actions": action[:, None],
        "rewards": 1 - (action - (0.5 - step)) ** 2,
        "next_observations": step[:, None] + 1,
        "terminals": step == 1,
    }


@pytest.mark.parametrize(
    ("module", "values"),
    [
        (ravl, dict(eta=0.01, num_critics=4)),
        (mbpo_offline, {}),
        (mopo, dict(penalty_weight=0.1)),
        (dr3, dict(dr3_weight=1e-4, real_ratio=1.0)),
        (mobile, dict(penalty_weight=0.1, num_samples=1)),
        (morel, dict(threshold_mode="max", threshold_coef=2.0)),
        (combo, dict(cql_weight=0.01, num_samples=1)),
        (rambo, dict(pretrain_epochs=1, model_updates_per_epoch=20)),
        (cql, dict(cql_weight=0.01, num_samples=1)),
        (edac, dict(eta=0.01, num_critics=4)),
    ],
)
def test_the_optimal_actions_and_values_are_learned(module, values, tmp_path):
    (tmp_path / "task.py").write_text("def is_terminal(obs): return obs[:, 0] > 1.5")
    task = dict(env="none", termination="task.py:is_terminal", rollout_length=2, model=MODEL, run_dir="run")
    shared = {name: value for name, value in (SIZES | LEARNING | task).items() if hasattr(module.Config, name)}
    module.train(module.Config(**shared | values), make_two_step_data())
    run, obs = load_run("run"), np.array([[0.0], [1.0], [1.0]])
    np.testing.assert_allclose(run.actor(obs[:2]), [[0.5], [-0.5]], atol=0.1)
    # Q*(0, 0.5) = 1 + γ, Q*(1, −0.5) = 1 and Q*(1, 0.5) = 0. The entropy bonus is below the tolerance.
    np.testing.assert_allclose(run.critics(obs, [[0.5], [-0.5], [0.5]]).mean(axis=0), [1.5, 1, 0], atol=0.1)


@pytest.mark.parametrize(
    ("module", "values"), [(bc, {}), (morel, dict(actor_lr=0.0, pretrain_lr=3e-3, pretrain_epochs=20, real_ratio=1.0))]
)
def test_behavior_cloning_learns_the_mean_action(module, values):
    data = make_two_step_data()
    data["actions"][2:] = 0.2 * data["actions"][2:] + 0.5 - data["observations"][2:]
    module.train(module.Config(env="none", epochs=1, width=32, batch_size=64, run_dir="run", **values), data)
    np.testing.assert_allclose(load_run("run").actor([[0.0], [1.0]]), [[0.5], [-0.5]], atol=0.05)


def test_the_oracle_learns_the_optimal_policy_and_values_between_walls():
    point = Point2D(goal=(3.0, 3.0), box=3.0)
    [result] = oracle_mbpo.train(oracle_mbpo.Config(**SIZES | LEARNING, point2d=point, run_dir="run"))
    assert result["eval_return"] > 0.95 * point.compute_optimal_return()
    assert read_metrics(result["folder"])[-1]["edge_share"] == 0
    obs = np.array([[2.0, 2.0], [0.0, 0.0]])
    q = load_run("run").critics(obs, np.ones((2, 2))).mean(axis=0)
    # The optimal action is at the bound, which a stochastic policy falls short of.
    np.testing.assert_allclose(q, point.compute_optimal_value(obs, 0.5, 10), rtol=0.15)
