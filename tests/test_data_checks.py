"""Datasets are checked against their own continuity and against the task, and ordinary ones pass."""

import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import make_linear_data

from edge_of_reach.envs import datasets, make_env
from edge_of_reach.errors import UserError

KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
EQUAL_LENGTHS, VARIED_LENGTHS = (200,) * 6, (50, 120, 80, 150, 60, 199)


@functools.cache
def record_episodes(env_name, lengths):
    transitions = []
    env = gymnasium.make(env_name).unwrapped if "-v" in env_name else make_env(env_name).unwrapped
    for seed, length in enumerate(lengths):
        env.action_space.seed(seed)
        obs, _ = env.reset(seed=seed)
        for step in range(1, length + 1):
            action = env.action_space.sample()
            next_obs, reward, terminal, _, _ = env.step(action)
            transitions.append((obs, action, reward, next_obs, terminal, step == length and not terminal))
            obs = next_obs
            if terminal:
                break
    return dict(zip(KEYS, map(np.array, zip(*transitions, strict=True)), strict=True))


def record_pendulum(lengths=EQUAL_LENGTHS):
    return record_episodes("Pendulum-v1", lengths)


def record_hopper():
    return record_episodes("hopper", (1000,) * 30)


def drop_keys(arrays, *keys):
    return {key: value for key, value in arrays.items() if key not in keys}


def select_steps(arrays, index):
    return {key: value[index] for key, value in arrays.items()}


def shuffle_steps(arrays):
    return select_steps(arrays, np.random.default_rng(0).permutation(len(arrays["rewards"])))


def map_observations(function, arrays):
    return arrays | {key: function(arrays[key]) for key in ("observations", "next_observations")}


def load_data(arrays, env="Pendulum-v1", **options):
    return datasets.load_dataset(env, arrays, **options)[1]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
@pytest.mark.parametrize(
    ("reorder", "message"),
    [
        (shuffle_steps, "independent of the preceding"),
        (lambda arrays: select_steps(arrays, np.arange(1200).reshape(6, 200).T.ravel()), "6 parallel"),
    ],
)
def test_unordered_transitions_need_next_observations_and_have_no_return(reorder, message, scale):
    arrays = reorder(map_observations(lambda obs: obs * scale, record_pendulum()))
    with pytest.raises(UserError, match=f"not in time order: .*{message}.*'next_observations'"):
        load_data(drop_keys(arrays, "next_observations"))
    data = load_data(arrays)
    np.testing.assert_array_equal(data.transitions.next_obs, arrays["next_observations"])
    assert data.has_next_obs.all() and data.describe()["behaviour"] == {}
    assert "no mean return" in data.summarize()
    assert load_data(drop_keys(arrays, KEYS[3]) | {"next_obs": arrays[KEYS[3]]}).sha256 == data.sha256


def test_breaks_in_the_sequence_end_episodes():
    arrays = record_pendulum(VARIED_LENGTHS)
    data = load_data(drop_keys(arrays, "timeouts"))
    assert data.sha256 == load_data(arrays).sha256
    assert data.episode_returns.mean() == pytest.approx(arrays["rewards"].sum() / 6)


def test_episodes_with_missing_steps_have_no_return():
    arrays = select_steps(record_pendulum(), np.arange(1200) % 7 > 0)
    assert not len(load_data(arrays).episode_returns)


@pytest.mark.parametrize("dropped", [(), ("timeouts",)])
@pytest.mark.parametrize(
    ("env", "recorded_in", "lengths"),
    [
        ("Pendulum-v1", "Pendulum-v1", EQUAL_LENGTHS),
        ("none", "Pendulum-v1", EQUAL_LENGTHS),
        ("halfcheetah", "halfcheetah", (1000,) * 3),
    ],
)
def test_resets_stored_as_next_observations_are_dropped(env, recorded_in, lengths, dropped):
    arrays = record_episodes(recorded_in, lengths)
    rolled = drop_keys(arrays, *dropped) | {"next_observations": np.roll(arrays["observations"], -1, 0)}
    expected = np.float32(arrays["next_observations"][~arrays["timeouts"]])
    np.testing.assert_array_equal(load_data(rolled, env).transitions.next_obs, expected)


def test_unflagged_resets_at_irregular_intervals_are_refused():
    with pytest.raises(UserError, match="jump as at a reset.*Add 'timeouts'"):
        load_data(drop_keys(record_pendulum(VARIED_LENGTHS), "timeouts", "next_observations"))


def test_a_single_episode_beyond_the_time_limit_keeps_every_transition():
    data = load_data(drop_keys(record_pendulum((1500,)), "timeouts"))
    assert (len(data.transitions.obs), data.episode_count) == (1500, 1)


@pytest.mark.parametrize("dropped", [(), ("next_observations",), ("timeouts",), KEYS[3::2]])
@pytest.mark.parametrize("persistence", [-0.9, 0, 0.5, 0.99])
@pytest.mark.parametrize("seed", range(3))
def test_stochastic_tasks_with_heavy_tailed_noise_are_accepted(seed, persistence, dropped):
    rng = np.random.default_rng(seed)
    actions, obs = rng.uniform(-1, 1, (3000, 1)), [np.zeros(3)]
    for action in actions:
        obs.append(persistence * obs[-1] + action + rng.standard_t(3, 3))
    flags = np.zeros(3000, bool)
    arrays = dict(zip(KEYS, (obs[:-1], actions, actions[:, 0], obs[1:], flags, flags), strict=True))
    data = load_data(drop_keys(arrays, *dropped), "none")
    assert len(data.transitions.obs) == 3000 - ("next_observations" in dropped)


def test_independent_observation_noise_keeps_the_episodes():
    rng = np.random.default_rng(0)
    noisy = map_observations(lambda obs: obs + rng.normal(0, 0.01, obs.shape), record_hopper())
    data = load_data(noisy, "hopper")
    np.testing.assert_array_equal(data.episode_returns, load_data(record_hopper(), "hopper").episode_returns)


@pytest.mark.parametrize("dropped", [(), ("next_observations",)])
def test_zero_padding_is_refused(dropped):
    arrays = drop_keys(record_pendulum(), *dropped)
    padded = {key: np.concatenate([value, np.zeros_like(value)]) for key, value in arrays.items()}
    with pytest.raises(UserError, match="all zeros from row 1200 to row 2399"):
        load_data(padded)


def test_a_system_that_comes_to_rest_at_the_origin_is_not_padding():
    obs, flags = np.maximum(np.arange(5.0, -6, -1), 0), np.zeros(10, bool)
    arrays = dict(zip(KEYS, (obs[:-1], np.diff(obs), -obs[:-1], obs[1:], flags, flags), strict=True))
    assert len(load_data(arrays, "none").transitions.obs) == 10


def test_discrete_actions_are_refused():
    indices = np.arange(1200) % 8
    for extra in (
        {"actions": np.float32(indices), "discrete_action": True},
        {"actions": indices},
        {"actions": np.eye(8)[indices]},
    ):
        with pytest.raises(UserError, match="has discrete actions"):
            load_data(record_pendulum() | extra, "none")
    task, _ = datasets.load_dataset("none", record_pendulum() | {"actions": indices, "discrete_action": False})
    assert task.action_high == (7,)


@pytest.mark.parametrize(
    ("env", "lengths", "key"),
    [
        ("halfcheetah", (30, 50, 40), "dones"),
        ("halfcheetah", (1000,) * 3, "terminals"),
        ("Pendulum-v1", EQUAL_LENGTHS, "dones"),
    ],
)
def test_time_limits_stored_as_terminals_become_timeouts(env, lengths, key):
    arrays = record_episodes(env, lengths)
    data = load_data(drop_keys(arrays, "terminals", "timeouts") | {key: arrays["timeouts"]}, env)
    assert (data.sha256, data.timeout_count) == (load_data(arrays, env).sha256, len(lengths))


def test_flags_that_contradict_the_termination_function_are_refused_with_both_rates():
    arrays = record_hopper()
    obs, terminals = arrays["observations"], arrays["terminals"]
    standardized = map_observations(lambda values: (values - obs.mean(0)) / obs.std(0), arrays)
    for changed, env, function_rate in [
        (standardized, "hopper", r"9\d\.\d\d%"),
        (arrays | {"terminals": ~terminals}, "hopper", f"{terminals.mean():.2%}"),
        (drop_keys(arrays, "timeouts") | {"terminals": terminals & False}, "hopper", f"{terminals.mean():.2%}"),
        (record_episodes("halfcheetah", (30, 50, 40)), "walker2d-medium", "100.00%"),
        (record_episodes("walker2d", (1000,) * 5), "halfcheetah", "0.00%"),
    ]:
        rates = f"It ends {function_rate} of the transitions, and the flags end {changed['terminals'].mean():.2%}"
        with pytest.raises(UserError, match=f"disagrees with the terminal flags. {rates}"):
            load_data(changed, env)
    assert load_data(standardized, "hopper", termination="never").transitions.terminal.sum() == 30


def test_an_inverted_termination_override_is_refused():
    Path("terminations.py").write_text("def is_healthy(obs):\n    return abs(obs[:, 1]) < 0.2\n")
    with pytest.raises(UserError, match="--termination disagrees"):
        load_data(record_hopper(), "hopper", termination="terminations.py:is_healthy")


def test_terminal_rewards_stay_in_the_data_without_a_next_observation():
    is_last = make_linear_data(200)["timeouts"]
    arrays = drop_keys(make_linear_data(200), *KEYS[3::2]) | {"rewards": is_last, "terminals": is_last}
    data = load_data(arrays, "none", termination="never")
    assert data.transitions.reward[~data.has_next_obs].tolist() == [1] * 20


def test_real_files_are_accepted_in_their_own_task_only(real_data):
    paths = sorted(real_data.glob("d4rl*/*.hdf5"))
    assert paths
    for path in paths:
        data = load_data(path, path.name.partition("-")[0])
        assert data.episode_count == data.transitions.terminal.sum() + data.timeout_count
    with pytest.raises(UserError, match="termination function of walker2d disagrees"):
        load_data(real_data / "d4rl/halfcheetah-medium-sample.hdf5", "walker2d-medium")
