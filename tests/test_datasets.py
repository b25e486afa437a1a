"""Files as people save them, files that must be refused, and transitions at the end of an episode."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import make_linear_data, save_dataset

from edge_of_reach.algorithms import ravl
from edge_of_reach.envs import d4rl, datasets
from edge_of_reach.errors import UserError


def make_arrays():
    arrays = make_linear_data(obs_size=2)
    arrays["terminals"][[19, 49]], arrays["timeouts"][[19, 49]] = True, False
    return arrays


def map_arrays(function, *keys):
    return lambda arrays: arrays | {key: function(arrays[key]) for key in keys or arrays}


def rename_keys(**names):
    return lambda arrays: {names.get(key, key): value for key, value in arrays.items()}


def set_value(key, index, value):
    def change(arrays):
        arrays[key] = arrays[key].astype(float)
        arrays[key][index] = value
        return arrays

    return change


VARIATIONS = {
    "float64": map_arrays(np.float64),
    "float16": map_arrays(np.float16),
    "big-endian": map_arrays(lambda x: x.astype(">f4")),
    "Fortran order": map_arrays(np.asfortranarray),
    "columns": map_arrays(lambda x: x[:, None], "rewards", "terminals", "timeouts"),
    "integer flags": map_arrays(np.int8, "terminals", "timeouts"),
    "dones": rename_keys(terminals="dones"),
    "dones with timeouts": lambda a: rename_keys(terminals="dones")(a | {"terminals": a["terminals"] | a["timeouts"]}),
    "gymnasium names": rename_keys(terminals="terminations", timeouts="truncations"),
    "extra keys": lambda a: a | {"metadata/name": np.bytes_("x"), "infos/qpos": np.zeros(3), "loss": np.nan},
    "rounding past a bound": map_arrays(lambda x: np.where(abs(x) == 1, x * 1.00001, x), "actions"),
}


@pytest.mark.parametrize("file", ["data.hdf5", "dätä 1,2 'x'.npz", None])
@pytest.mark.parametrize("name", VARIATIONS)
def test_ordinary_variations_give_the_clean_transitions(name, file):
    arrays = VARIATIONS[name](make_arrays())
    _, data = datasets.load_dataset("point2d", save_dataset(file, arrays) if file else arrays)
    for actual, key in zip(
        data.transitions, ("observations", "actions", "rewards", "next_observations", "terminals"), strict=True
    ):
        np.testing.assert_array_equal(actual, make_arrays()[key], strict=True)
    assert data.sha256 == datasets.load_dataset("point2d", make_arrays())[1].sha256


REFUSALS = {
    "no key 'rewards'": lambda a: {key: value for key, value in a.items() if key != "rewards"},
    "'actions' has length 299": map_arrays(lambda x: x[1:], "actions"),
    "'observations' has size 1 per step, expected 2": map_arrays(lambda x: x[:, :1], "observations"),
    r"'observations' has shape \(30, 10, 2\)": map_arrays(lambda x: x.reshape(30, 10, *x.shape[1:])),
    r"has shape \(0, 2\)": map_arrays(lambda x: x[:0]),
    "'next_observations' holds nan in row 7": set_value("next_observations", (7, 1), np.nan),
    "'rewards' holds inf in row 0": set_value("rewards", 0, 1e300),
    "'terminals' holds 0.5 in row 3": set_value("terminals", 3, 0.5),
    "'actions' holds 1.5 in row 11": set_value("actions", (11, 0), 1.5),
    "'rewards' holds type": map_arrays(lambda x: x.astype("S8"), "rewards"),
}


@pytest.mark.parametrize("file", ["data.hdf5", "data.npz"])
@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_file_key_and_row(message, file):
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        datasets.load_dataset("point2d", save_dataset(file, REFUSALS[message](make_arrays())))


@pytest.mark.parametrize("file", ["data.hdf5", "data.npz"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda _: b"", "is empty"),
        (lambda original: original[: len(original) // 2], "truncated"),
        (lambda _: b"observations,actions\n1,2\n", "neither HDF5 nor .npz"),
        (lambda _: pickle.dumps(make_arrays()), "is a pickle"),
    ],
)
def test_corrupt_files_are_refused_and_not_modified(file, corrupt, message):
    path = Path(save_dataset(file, make_arrays()))
    path.write_bytes(contents := corrupt(path.read_bytes()))
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        datasets.load_dataset("point2d", file)
    assert path.read_bytes() == contents


def test_pickled_arrays_and_missing_files_are_refused():
    with pytest.raises(UserError, match="'rewards' holds pickled objects"):
        datasets.load_dataset(
            "point2d", save_dataset("data.npz", map_arrays(lambda x: x.astype(object), "rewards")(make_arrays()))
        )
    with pytest.raises(UserError, match="nothing.npz: no such file"):
        datasets.load_dataset("point2d", "nothing.npz")


def test_a_dataset_or_buffer_too_large_is_refused_from_its_shapes():
    with h5py.File("huge.hdf5", "w") as file:
        for key, array in make_arrays().items():
            file.create_dataset(key, (10**13, *array.shape[1:]), "f4", chunks=True)
    with pytest.raises(UserError, match="Loading huge.hdf5 needs .* GiB"):
        datasets.load_dataset("point2d", "huge.hdf5")
    with pytest.raises(UserError, match="buffer.*needs .* GiB"):
        ravl.train(ravl.Config(rollouts_per_epoch=10**11))
    assert not Path("runs").exists()


def test_without_next_observations_a_timeout_has_no_successor_and_a_terminal_trains_only_the_critic():
    arrays = make_arrays()
    expected = arrays.pop("next_observations")
    _, data = datasets.load_dataset("point2d", arrays)
    kept = ~arrays["timeouts"]
    assert len(data.transitions.obs) == 272 and data.transitions.terminal.sum() == 2
    np.testing.assert_array_equal(data.has_next_obs, ~data.transitions.terminal)
    np.testing.assert_array_equal(data.transitions.next_obs[data.has_next_obs], expected[kept & ~arrays["terminals"]])


def test_without_timeouts_episodes_end_at_the_horizon():
    steps = np.arange(100.0)
    arrays = {
        "observations": np.c_[steps, steps],
        "actions": np.zeros((100, 2)),
        "rewards": steps,
        "terminals": steps == 4,
    }
    assert {*steps} - {*datasets.load_dataset("point2d", arrays)[1].transitions.reward} == {34, 64, 94, 99}


def test_a_timeout_is_not_a_terminal():
    _, data = datasets.load_dataset("point2d", make_linear_data(obs_size=2))
    assert len(data.transitions.obs) == 300 and data.has_next_obs.all() and not data.transitions.terminal.any()


def test_a_true_fall_trains_the_model_and_a_jump_to_the_next_episode_does_not():
    obs = np.zeros((4, 11))
    obs[:, 0] = [1.2, 1.21, 1.22, 1.23]
    next_obs = obs.copy()
    # A fall; a jump to a state that is not in the file; a jump next_obs a timeout; a step.
    next_obs[:, 0] = [0.5, 1.25, 1.23, 1.3]
    flags = {"terminals": [1, 1, 0, 0], "timeouts": [0, 0, 1, 0]}
    arrays = {"observations": obs, "next_observations": next_obs, "actions": np.zeros((4, 3)), "rewards": np.arange(4)}
    _, data = datasets.load_dataset("hopper", arrays | flags)
    assert (data.transitions.reward.tolist(), data.has_next_obs.tolist()) == ([0, 1, 3], [True, False, True])


def test_other_action_bounds_map_onto_unit_ones():
    arrays = make_linear_data(action_size=1)
    task, data = datasets.load_dataset("Pendulum-v1", arrays | {"actions": 2 * arrays["actions"][:, 0]})
    assert (task.action_low, task.action_high) == ((-2,), (2,))
    np.testing.assert_array_equal(data.transitions.action, arrays["actions"])
    task, data = datasets.load_dataset("none", arrays | {"actions": 3 + arrays["actions"]})
    assert (task.action_low, task.action_high) == ((2,), (4,))
    np.testing.assert_array_equal(data.transitions.action, arrays["actions"])


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Walker2d_MedExp-v2", "walker2d-medium-expert"),
        ("hopper-mixed", "hopper-medium-replay"),
        ("HalfCheetah_full_replay", "halfcheetah-full-replay"),
        ("Hopper-v4", "Hopper-v4"),
        ("hopper-medium-v0", "hopper-medium-v0"),
        ("mujoco/hopper/medium-v0", "mujoco/hopper/medium-v0"),
    ],
)
def test_env_names_are_canonicalized(written, expected):
    assert d4rl.canonicalize_name(written) == expected


def test_the_mean_return_covers_complete_episodes_only():
    arrays = make_linear_data(30, obs_size=17, action_size=6) | {"rewards": np.arange(30.0)}
    arrays["timeouts"][-1] = False
    _, data = datasets.load_dataset("halfcheetah", arrays)
    score = 100 * (95 + 280.18) / 12415.18
    assert data.describe()["behaviour"] == pytest.approx({"eval_return": 95, "eval_score": score}, rel=1e-4)
    assert data.summarize() == (
        "arrays: 30 transitions, 3 episodes, 0 terminals, 2 timeouts, mean return 95 (score 3.0)"
    )


def test_path_is_the_file_that_was_read():
    assert datasets.load_dataset("none", save_dataset("data.npz", make_linear_data()))[1].path == Path("data.npz")
    assert datasets.load_dataset("none", make_linear_data())[1].path is None
