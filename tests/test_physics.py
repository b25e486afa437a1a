"""Our simulator against real D4RL transitions, published policies and Gymnasium's own stepping."""

import gymnasium
import jax
import numpy as np
import pytest
from helpers import require_success, run_python

from edge_of_reach.envs import evaluation, locomotion, make_env, tasks
from edge_of_reach.experiments import check_physics
from edge_of_reach.training.policy_files import read_policy

TASK_NAMES = list(locomotion.LOCOMOTION_SPECS)


@pytest.mark.parametrize("dataset_type", ["medium", "medium-expert"])
@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_real_transitions_replay(real_data, task_name, dataset_type):
    report = check_physics.replay_dataset(
        check_physics.Options(task_name, real_data / f"d4rl/{task_name}-{dataset_type}-sample.hdf5")
    )
    print(report)
    assert report["rows"] > 4000
    assert report["error_99"] < 1e-4
    assert report["reward_error_99"] < 1e-4
    assert report["flags_that_differ"] == 0


@pytest.mark.parametrize(
    ("name", "expected", "standard_error"),
    [
        ("halfcheetah_online_5", 9291, 20),
        ("halfcheetah_online_10", 12685, 42),
        ("hopper_online_5", 1793, 171),
        ("hopper_online_10", 1305, 14),
        ("walker2d_online_5", 3515, 30),
        ("walker2d_online_10", 3719, 286),
    ],
)
def test_published_policies_get_their_returns(real_data, name, expected, standard_error):
    task, rng = tasks.get_builtin_task(name.split("_")[0], None), np.random.default_rng(0)
    policy = read_policy(real_data / f"policies/{name}.npz", task)

    def sample_action(obs, _):
        return evaluation.compute_action(policy, obs, rng.standard_normal((len(obs), task.action_size)))

    returns = evaluation.compute_returns(task, sample_action, range(20))
    own_error = returns.std(ddof=1) / 20**0.5
    print(f"{name}: {returns.mean():.0f} ± {own_error:.0f}")
    assert abs(returns.mean() - expected) < max(0.03 * expected, 3 * np.hypot(standard_error, own_error))


def test_compiling_uses_no_deprecated_attribute():
    program = "from edge_of_reach.envs import make_env; make_env('halfcheetah')"
    process = run_python("-c", program)
    assert "settotalmass" not in require_success(process) + process.stderr


def test_masses_are_those_of_d4rl():
    masses = make_env("hopper").unwrapped.model.body_mass[1:]
    np.testing.assert_allclose(masses, [3.5343, 3.9270, 2.7143, 5.0894], atol=1e-4)
    assert make_env("halfcheetah").unwrapped.model.body_mass.sum() == pytest.approx(14)


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_a_batch_of_episodes_equals_gymnasium_one_at_a_time(task_name):
    task = tasks.get_builtin_task(task_name, None)
    length = 40 if task_name == "halfcheetah" else 90  # it never falls, and chaos grows the solver's tolerance
    actions = np.random.default_rng(0).uniform(-1, 1, (length, 3, task.action_size))
    action_iterator = iter(actions)
    rollout = evaluation.run_episodes(task, lambda _, episode: next(action_iterator)[episode], [5, 6, 7])
    steps = [step for _, step in zip(actions, rollout, strict=False)]
    for episode in range(3):
        env = gymnasium.make(make_env(task_name).spec)
        env.reset(seed=5 + episode)
        for action, step in zip(actions, steps, strict=False):
            obs, reward, terminal, _, _ = env.step(action[episode])
            [index] = np.flatnonzero(step.episode == episode)
            np.testing.assert_allclose([*step.next_obs[index], step.reward[index]], [*obs, reward], atol=1e-5)
            assert step.terminal[index] == terminal
            if terminal:
                break
        assert terminal == (task_name != "halfcheetah")


@pytest.mark.parametrize(
    ("task_name", "column", "value", "is_terminal"),
    [
        ("hopper", 0, 0.71, False),
        ("hopper", 0, 0.69, True),
        ("hopper", 0, np.inf, True),
        ("hopper", 1, -0.21, True),
        ("hopper", 7, -101, True),
        ("hopper", 7, np.nan, True),
        ("walker2d", 0, 0.79, True),
        ("walker2d", 0, 2.01, True),
        ("walker2d", 1, -0.99, False),
        ("walker2d", 1, 1.01, True),
        ("halfcheetah", 0, -50, False),
    ],
)
def test_termination_functions_agree_under_jit(task_name, column, value, is_terminal):
    obs = np.zeros((1, locomotion.LOCOMOTION_SPECS[task_name].obs_size))
    obs[0, 0] = 1.25
    obs[0, column] = value
    termination_fn = locomotion.LOCOMOTION_SPECS[task_name].termination_fn
    assert termination_fn(obs).tolist() == jax.jit(termination_fn)(obs).tolist() == [is_terminal]


def test_reference_returns_score_0_and_100():
    assert tasks.get_builtin_task("walker2d", None).compute_score(4592.3) == pytest.approx(100)
    assert tasks.get_builtin_task("halfcheetah", None).compute_score(-280.178953) == pytest.approx(0)
