"""D4RL's behavior policies and simulator states, and datasets regenerated from them."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import TINY, make_context, make_linear_data, run_command, save_dataset

from edge_of_reach.algorithms import ravl
from edge_of_reach.envs import datasets, evaluation, replicas
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import check_physics, check_statistics, collect, replica, report
from edge_of_reach.training.policy_files import read_policy

TASKS = ("hopper", "walker2d", "halfcheetah")
STATISTICS = json.loads((replicas.DATA_DIRECTORY / "d4rl_statistics.json").read_text())


def get_excerpt(real_data, task_name):
    return real_data / f"d4rl-excerpts/{task_name}-medium-excerpt.hdf5"


@pytest.mark.parametrize("task_name", TASKS)
def test_real_d4rl_files_replay_from_their_known_states(real_data, task_name):
    path = get_excerpt(real_data, task_name)
    errors = check_physics.replay_dataset(check_physics.Options(task_name, path))
    assert errors["error_99"] < 1e-4 and errors["reward_error_99"] < 1e-4
    with h5py.File(path) as file:
        is_known = (np.abs(file["infos/qvel"][:]) < 10).all(axis=1) | (task_name == "halfcheetah")
    assert errors["known_states"] == is_known.sum() > 700
    context, _ = make_context(task_name, path, true_dynamics=True)
    np.testing.assert_array_equal(context.start_indices, np.flatnonzero(is_known))


def test_a_file_that_mixes_clipped_and_unclipped_velocities_replays():
    collect.collect_dataset(collect.Options("walker2d", "data.npz", steps=400))
    arrays = dict(np.load("data.npz"))
    clipped_count = (np.abs(arrays["infos/qvel"][:200]) > 10).any(axis=1).sum()
    arrays["infos/qvel"][:200] = arrays["infos/qvel"][:200].clip(-10, 10)
    errors = check_physics.replay_dataset(check_physics.Options("walker2d", save_dataset("mixed.npz", arrays)))
    assert errors["known_states"] == 400 - clipped_count < 380 and errors["error_99"] < 1e-5


@pytest.mark.parametrize("task_name", TASKS)
def test_the_behavior_policy_explains_the_recorded_actions(real_data, task_name):
    task, data = datasets.load_dataset(task_name, path := get_excerpt(real_data, task_name))
    policy, action = read_policy(path, task), data.transitions.action
    mean, shifted = (
        evaluation.compute_action(policy, data.transitions.obs, np.full_like(action, noise)) for noise in (0, 1)
    )
    is_unsaturated = np.abs([action, mean, shifted]).max(axis=0) < 0.999
    action, mean, shifted = (np.arctanh(x[is_unsaturated]) for x in (action, mean, shifted))
    assert np.std((action - mean) / (shifted - mean)) == pytest.approx(1, abs=0.05)


def test_a_dataset_without_a_behavior_policy_is_refused():
    with pytest.raises(UserError, match="no behavior policy under metadata/policy"):
        collect.collect_dataset(collect.Options("hopper", "out.npz", save_dataset("data.hdf5", make_linear_data())))


@pytest.mark.parametrize(
    ("change", "expected_mismatch"),
    [
        ({}, None),
        (dict(obs_shift=0.2), "largest shift"),
        (dict(obs_scale=1.4), "largest relative change"),
        (dict(return_shift=100), "mean return"),
        (dict(episode_count=2000), "episodes"),
    ],
)
def test_each_statistic_is_compared(change, expected_mismatch, monkeypatch):
    monkeypatch.setattr(replicas, "PART_SIZE", 1000)
    published, signs = STATISTICS["hopper-medium"], np.resize([-1.0, 1.0], 3000)
    standardized = signs[:1000, None] * change.get("obs_scale", 1) + change.get("obs_shift", 0)
    obs = published["obs_mean"] + standardized * published["obs_std"]
    returns = 1422 + change.get("return_shift", 0) + 379 * signs[: change.get("episode_count", 2186)]
    mismatches = [row.statistic for row in replicas.compare_with_d4rl("hopper-medium", obs, returns) if not row.matches]
    assert len(mismatches) == bool(expected_mismatch)
    assert all(name.startswith(expected_mismatch) for name in mismatches)


def test_only_full_episodes_of_the_expert_clone_are_kept():
    steps = np.arange(11)
    columns = {"rewards": steps, "terminals": steps == 4, "timeouts": np.isin(steps, [2, 7, 10])}
    assert replica.select_full_episodes(columns, 3, 6)["rewards"].tolist() == [0, 1, 2, 5, 6, 7]


def test_another_policy_writes_no_replica(monkeypatch):
    monkeypatch.setattr(replicas, "PART_SIZE", 1000)
    clone = str(replicas.EXPERT_CLONES["walker2d-medium-expert"])
    with pytest.raises(UserError, match="does not match walker2d-medium, so nothing was written"):
        replica.create_replica(replica.Options("walker2d-medium", clone, "replica.hdf5"))
    assert not Path("replica.hdf5").exists()
    collect.collect_dataset(collect.Options("walker2d", "other.hdf5", steps=100))
    process = run_command("check_statistics", "--env=walker2d-medium", "--dataset=other.hdf5")
    assert process.returncode == 1 and "| transitions | 100 | 1,000,000 | 10,000 | no |" in process.stdout


@pytest.mark.parametrize("suffix", [".hdf5", pytest.param(".npz", marks=pytest.mark.slow)])
def test_a_replica_is_labelled_in_reports_until_it_is_edited(real_data, suffix, monkeypatch):
    monkeypatch.setattr(replicas, "PART_SIZE", 40_000)
    name, path = "walker2d-medium-expert", f"replica{suffix}"
    replica.create_replica(replica.Options(name, str(get_excerpt(real_data, "walker2d")), path))
    assert all(row.matches for row in check_statistics.compare_dataset(check_statistics.Options(name, path)))
    ravl.train(ravl.Config(env=name, dataset=path, real_ratio=1.0, **TINY))
    [row] = report.write_report(report.Options(curves=False))
    assert row["data"].startswith(f"approximate replica of {name}") and "not D4RL" in row["data"]
    assert row["published"] == "115.5 ± 2.4 (on the original data)"

    if suffix == ".npz":
        arrays = dict(np.load(path))
        save_dataset(path, arrays | {"rewards": arrays["rewards"] + 1})
    else:
        with h5py.File(path, "r+") as file:
            file["rewards"][0] += 1
    assert datasets.load_dataset(name, path)[1].kind == "file"
