"""Datasets from Minari's own collector: their episodes, environments and reference scores."""

import json
import sys

import gymnasium
import minari
import numpy as np
import pytest

from edge_of_reach.envs import datasets, evaluation
from edge_of_reach.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATASET_ID = "tests/random-v0"


@pytest.fixture(autouse=True)
def directory(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path / DATASET_ID


def record_dataset(env, **metadata):
    """The dataset of three random episodes, and the observation of each step."""
    collector, observations = minari.DataCollector(env), []
    collector.action_space.seed(0)
    for seed in range(3):
        (obs, _), is_done = collector.reset(seed=seed), False
        while not is_done:
            observations.append(obs)
            obs, _, terminal, timeout, _ = collector.step(collector.action_space.sample())
            is_done = terminal or timeout
    return collector.create_dataset(DATASET_ID, **metadata), observations


def make_pendulum(**options):
    return gymnasium.make("Pendulum-v1", **{"max_episode_steps": 20} | options)


def count_evaluation_steps(task):
    steps = evaluation.run_episodes(task, lambda obs, _: np.zeros((len(obs), task.action_size)), [0])
    return len(list(steps))


def edit_env_spec(directory, **fields):
    path = directory / "data/metadata.json"
    metadata = json.loads(path.read_text())
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(json.loads(metadata["env_spec"]) | fields)}))


def test_a_dataset_gives_its_transitions_and_the_task_that_it_records(directory):
    _, observations = record_dataset(gymnasium.make("Hopper-v5"))
    task, data = datasets.load_dataset(DATASET_ID)
    np.testing.assert_array_equal(data.transitions.obs, np.float32(observations))
    assert (task.spec.id, data.kind, data.path) == ("Hopper-v5", "minari", directory)
    assert data.transitions.terminal.sum() == 3 and data.has_next_obs.all()
    assert task.compute_score(1.0) is None
    for env in ("Hopper-v5", "hopper"):
        assert datasets.load_dataset(env, directory)[1].sha256 == data.sha256
    with pytest.raises(UserError, match="Minari expects it in"):
        datasets.load_dataset("mujoco/hopper/medium-v0")


def test_reference_scores_and_the_evaluation_environment_apply_to_every_source(directory):
    dataset, _ = record_dataset(
        make_pendulum(), eval_env=make_pendulum(max_episode_steps=10), ref_min_score=-200.0, ref_max_score=-50.0
    )
    expected = 100 * np.mean([minari.get_normalized_score(dataset, one.rewards.sum()) for one in dataset])
    for env, source in [(DATASET_ID, None), *(("Pendulum-v1", one) for one in (directory, DATASET_ID, dataset))]:
        task, data = datasets.load_dataset(env, source)
        assert data.describe()["behaviour"]["eval_score"] == pytest.approx(expected, rel=1e-5)
        assert count_evaluation_steps(task) == 10
        simulated = datasets.load_simulated_task(env, source=source)
        assert (count_evaluation_steps(simulated), simulated.compute_score(-50)) == (10, 100)


@pytest.mark.parametrize("source", ["absent.npz", "absent/data-v0", ".", {"observations": []}])
def test_other_sources_do_not_change_the_simulated_task(source):
    assert datasets.load_simulated_task("Pendulum-v1", source=source).horizon == 200


def test_a_filtered_dataset_gives_only_its_episodes():
    dataset, observations = record_dataset(make_pendulum())
    _, data = datasets.load_dataset(DATASET_ID, dataset.filter_episodes(lambda episode: episode.id > 0))
    np.testing.assert_array_equal(data.transitions.obs, observations[20:])
    assert (data.name, data.path) == (f"{DATASET_ID} (2 of 3 episodes)", None)


def test_recorded_options_apply_to_the_named_environment(directory):
    record_dataset(make_pendulum(g=3.0))
    assert datasets.load_dataset("Pendulum-v1", directory)[0].make_env().unwrapped.g == 3


@pytest.mark.parametrize(
    ("env", "message"),
    [("HalfCheetah-v5", "recorded in Walker2d-v5, and --env is"), ("hopper", "17 observation values.* has 11")],
)
def test_a_mismatch_with_env_is_refused(directory, env, message):
    record_dataset(gymnasium.make("Walker2d-v5"))
    with pytest.raises(UserError, match=message):
        datasets.load_dataset(env, directory)


def test_a_wrapper_that_cannot_be_recovered_is_refused_unless_nothing_is_evaluated(directory):
    record_dataset(make_pendulum())
    edit_env_spec(directory, additional_wrappers=[{"name": "Scale", "entry_point": "os:Scale", "kwargs": None}])
    for arguments in ([DATASET_ID], ["Pendulum-v1", directory]):
        with pytest.raises(UserError, match="(?s)Cannot recover the environment.*Scale.*--env none"):
            datasets.load_dataset(*arguments)
    assert len(datasets.load_dataset("none", DATASET_ID)[1].transitions.obs) == 60


def test_a_missing_gymnasium_robotics_names_the_extra(directory, monkeypatch):
    record_dataset(make_pendulum())
    edit_env_spec(directory, entry_point="gymnasium_robotics:PointMazeEnv")
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(UserError, match=r"\.\[robotics\]"):
        datasets.load_dataset(DATASET_ID)


def test_dict_observations_are_flattened_alike_in_the_data_and_the_environment():
    gymnasium.register_envs(pytest.importorskip("gymnasium_robotics"))
    _, observations = record_dataset(gymnasium.make("PointMaze_UMaze-v3", max_episode_steps=20))
    task, data = datasets.load_dataset(DATASET_ID)
    keys = ("achieved_goal", "desired_goal", "observation")
    expected = [np.concatenate([obs[key] for key in keys]) for obs in observations]
    np.testing.assert_array_equal(data.transitions.obs, np.float32(expected))
    env = task.make_env()
    np.testing.assert_array_equal(env.reset(seed=1)[0], expected[20])
    assert env.observation_space.shape == (task.obs_size,) == (8,) and count_evaluation_steps(task) == 20
