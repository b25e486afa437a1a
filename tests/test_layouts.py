"""Random episodes, written in every accepted layout, read back as the same transitions."""

import types

import gymnasium
import minari
import numpy as np
import pytest
from helpers import make_linear_data, save_dataset

from edge_of_reach.envs import datasets
from edge_of_reach.envs.layouts import flatten_mapping
from edge_of_reach.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_episodes(seed):
    """Noisy integrators in random units. There are over ten, so that alphabetical order is wrong."""
    rng = np.random.default_rng(seed)
    obs_size, action_size, scale = rng.integers(2, 6), rng.integers(1, 4), 10.0 ** rng.integers(-3, 5)
    episodes = []
    for index, length in enumerate(rng.integers(1, 60, rng.integers(11, 20))):
        actions = np.float32(rng.uniform(-1, 1, (length, action_size)))
        actions[0] = (-1) ** index  # the data's range is ±1
        steps = 0.1 * actions[:, :1] + rng.normal(0, 0.05, (length, obs_size))
        obs = np.float32(scale * np.cumsum(np.vstack([rng.normal(size=obs_size), steps]), axis=0))
        is_last, is_terminal = np.arange(length) == length - 1, index > 0 and rng.random() < 0.4
        episodes.append(
            {
                "observations": obs[:-1],
                "next_observations": obs[1:],
                "actions": actions,
                "rewards": np.float32(rng.normal(size=length)),
                "terminals": is_last & is_terminal,
                "timeouts": is_last & (not is_terminal),
            }
        )
    return episodes


def concatenate(episodes):
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def convert(arrays, *dropped, **names):
    return {names.get(key, key): value for key, value in arrays.items() if key not in dropped}


def get_ends(arrays):
    return arrays["terminals"] | arrays["timeouts"]


def split_observations(obs):
    return {"velocity": obs[:, 1:], "position": obs[:, :1]}  # not in sorted order


def to_gymnasium(arrays):
    names = dict(observations="obs", next_observations="next_obs", actions="action", rewards="reward")
    return convert(arrays, **names, terminals="terminated", timeouts="truncated")


def to_d3rlpy_1(arrays):
    flags = {"episode_terminals": np.float32(get_ends(arrays)), "discrete_action": False}
    return convert(arrays, "next_observations", "timeouts") | flags


def to_d3rlpy_episode(episode):
    extra = {"rewards": episode["rewards"][:, None], "terminated": bool(episode["terminals"][-1])}
    return convert(episode, "next_observations", "terminals", "timeouts") | extra


def to_d3rlpy_2(episodes):
    arrays = {"columns": [b"observations", b"actions"], "num_episodes": len(episodes), "version": b"2.1"}
    for index, episode in enumerate(episodes):
        arrays |= {f"{key}_{index}": value for key, value in to_d3rlpy_episode(episode).items()}
    return arrays


def to_minari_episode(episode):
    obs = np.vstack([episode["observations"], episode["next_observations"][-1:]])
    renamed = convert(episode, "next_observations", terminals="terminations", timeouts="truncations")
    return renamed | {"observations": obs}


def to_minari(episodes):
    obs_size, action_size = (episodes[0][key].shape[1] for key in ("observations", "actions"))
    return minari.create_dataset_from_buffers(
        "layouts/random-v0",
        [minari.data_collector.EpisodeBuffer(**to_minari_episode(episode)) for episode in episodes],
        observation_space=gymnasium.spaces.Box(-np.inf, np.inf, (obs_size,)),
        action_space=gymnasium.spaces.Box(-1, 1, (action_size,)),
    )


def to_robomimic(episodes):
    demos = {
        f"demo_{index}": {
            "obs": split_observations(episode["observations"]),
            "next_obs": split_observations(episode["next_observations"]),
            "states": np.zeros((len(episode["rewards"]), 9)),
            **convert(episode, "observations", "next_observations", "timeouts", terminals="dones"),
        }
        for index, episode in enumerate(episodes)
    }
    return flatten_mapping({"data": demos, "mask": {"train": [b"demo_0"]}})


def to_ogbench(arrays):
    return convert(arrays, "timeouts") | {"terminals": get_ends(arrays), "masks": 1.0 - arrays["terminals"]}


def to_ragged_lists(episodes):
    return {key: [episode[key] for episode in episodes] for key in episodes[0]}


def to_groups(episodes):
    return flatten_mapping({f"episode_{index}": episode for index, episode in enumerate(episodes)})


WITH_NEXT_OBS = {
    "D4RL arrays": concatenate,
    "D4RL HDF5": lambda e: save_dataset("data.hdf5", concatenate(e)),
    "Gymnasium npz": lambda e: save_dataset("data.npz", to_gymnasium(concatenate(e))),
    "no timeouts": lambda e: convert(concatenate(e), "timeouts"),
    "dones": lambda e: convert(concatenate(e), "terminals") | {"dones": get_ends(concatenate(e))},
    "OGBench": lambda e: to_ogbench(concatenate(e)),
    "list": list,
    "iterator of Gymnasium dicts": lambda e: map(to_gymnasium, e),
    "list with final observations": lambda e: [*map(to_minari_episode, e)],
    "ragged lists": to_ragged_lists,
    "ragged lists with final observations": lambda e: to_ragged_lists([*map(to_minari_episode, e)]),
    "HDF5 groups": lambda e: save_dataset("data.hdf5", to_groups(e)),
    "npz groups": lambda e: save_dataset("data.npz", to_groups(e)),
    "robomimic": lambda e: save_dataset("data.hdf5", to_robomimic(e)),
    "Minari object": to_minari,
    "Minari id": lambda e: to_minari(e).id,
    "Minari directory": lambda e: to_minari(e).storage.data_path.parent,
    "Minari HDF5": lambda e: to_minari(e).storage.data_path / "main_data.hdf5",
    "Minari episodes": lambda e: list(to_minari(e)),
}
WITHOUT_NEXT_OBS = {
    "D4RL without next": lambda e: convert(concatenate(e), "next_observations"),
    "truncated without next": lambda e: convert(concatenate(e), "next_observations", timeouts="truncated"),
    "terminals and dones": lambda e: (
        convert(concatenate(e), "next_observations", "timeouts") | {"dones": get_ends(concatenate(e))}
    ),
    "episode starts": lambda e: (
        convert(concatenate(e), "next_observations", "timeouts")
        | {"episode_starts": np.roll(get_ends(concatenate(e)), 1)}
    ),
    "list without next": lambda e: [convert(episode, "next_observations", "timeouts") for episode in e],
    "d3rlpy 1": lambda e: save_dataset("data.h5", to_d3rlpy_1(concatenate(e))),
    "d3rlpy 2": lambda e: save_dataset("data.h5", to_d3rlpy_2(e)),
    "d3rlpy buffer": lambda e: types.SimpleNamespace(
        episodes=[types.SimpleNamespace(**to_d3rlpy_episode(episode)) for episode in e]
    ),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("layout", WITH_NEXT_OBS | WITHOUT_NEXT_OBS)
def test_every_layout_gives_the_written_transitions(layout, seed, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    episodes = make_episodes(seed)
    _, data = datasets.load_dataset("none", (WITH_NEXT_OBS | WITHOUT_NEXT_OBS)[layout](episodes))

    arrays = concatenate(episodes)
    kept = ~arrays["timeouts"] | (layout in WITH_NEXT_OBS)
    expected = {key: value[kept] for key, value in arrays.items()}
    obs, action, reward, next_obs, terminal = data.transitions
    for key, actual in dict(observations=obs, actions=action, rewards=reward, terminals=terminal).items():
        np.testing.assert_array_equal(actual, expected[key], strict=True)
    np.testing.assert_array_equal(data.has_next_obs, ~terminal)
    np.testing.assert_array_equal(next_obs[~terminal], expected["next_observations"][~terminal])
    episode_index = (np.cumsum(get_ends(arrays)) - get_ends(arrays))[kept]
    np.testing.assert_array_equal(data.episode_continues, np.diff(episode_index, append=-1) == 0)
    returns = [episode["rewards"].sum(dtype=float) for episode in episodes]
    np.testing.assert_allclose(data.episode_returns, returns, atol=1e-6)


def test_a_list_of_episodes_replaces_the_dataset_that_env_names():
    episodes = [make_linear_data(10, 17, 6, seed) for seed in range(2)]
    _, data = datasets.load_dataset("halfcheetah-medium", episodes)
    assert (data.kind, len(data.transitions.obs)) == ("arrays", 20)


def test_an_ogbench_success_stops_bootstrapping_within_its_episode():
    arrays = to_ogbench(make_linear_data())
    arrays["masks"][[3, 4]] = 0
    _, data = datasets.load_dataset("none", arrays)
    assert np.flatnonzero(data.transitions.terminal).tolist() == [3, 4]
    assert (data.episode_count, data.timeout_count) == (30, 30)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (type("DataFrame", (), {})(), "dataset of type DataFrame"),
        (np.zeros((5, 3)), "dataset of type ndarray"),
        ([], "has no episodes"),
        ([(1, 2, 3)], "episode 0 has type tuple"),
        ([make_linear_data(), make_linear_data(obs_size=4)], "episode 1: 'observations' has size 4"),
        ([make_linear_data(), convert(make_linear_data(), "next_observations")], "episode 1 and episode 0 differ"),
        (to_ragged_lists([make_linear_data()] * 2) | {"actions": [0]}, "'actions' must list 2 episodes"),
        (make_linear_data() | {"valids": np.ones(300)}, "compact_dataset=False"),
        (make_linear_data() | {"truncated": np.zeros(300)}, "all mean 'timeouts', and differ"),
        *(
            (convert(make_linear_data(), **{column: key}), f"unknown key '{key}', and no '{column}'")
            for column, key in [
                ("timeouts", "time_outs"),
                ("timeouts", "infos/TimeLimit.truncated"),
                ("timeouts", "episode_id"),
                ("next_observations", "next_observatons"),
                ("next_observations", "obs2"),
            ]
        ),
    ],
)
def test_unreadable_sources_are_refused(source, message):
    with pytest.raises(UserError, match=message):
        datasets.load_dataset("none", source)


def test_unrelated_keys_are_ignored():
    arrays = convert(make_linear_data(), "next_observations")
    extra = dict.fromkeys(["next_actions", "log_probs", "reward_ctrl", "infos/goal"], np.zeros(300))
    with_extra = datasets.load_dataset("none", arrays | extra | {"discount": 0.99, "infos": [{}] * 300})
    assert with_extra[1].sha256 == datasets.load_dataset("none", arrays)[1].sha256
