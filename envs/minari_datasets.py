"""Minari datasets: opening them, their episodes, and the task that they record."""

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.envs import d4rl, tasks
from edge_of_reach.envs.columns import Columns, read_columns, require_load_memory
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError


def is_dataset(source: Any) -> bool:
    return "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset)


def get_directory(dataset_id: str) -> Path:
    from minari.storage import get_dataset_path

    return Path(get_dataset_path(dataset_id))


def is_dataset_id(name: str) -> bool:
    """Whether `name` is in Minari's local store, or has a namespace, so that it may be downloadable."""
    return tasks.is_minari_id(name) and ("/" in name or get_directory(name).exists())


def find_local_directory(source: Any) -> Path | None:
    """The directory of the Minari dataset that a path or an id names, if it is on this machine."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if not path.exists() and tasks.is_minari_id(str(source)):
        path = get_directory(str(source))
    return path if any((path / name).is_file() for name in ("data/metadata.json", "metadata.json")) else None


def open_dataset(name: str | Path) -> Any:
    """The `MinariDataset` in a directory, or of an id, which is downloaded if necessary."""
    import minari

    try:
        if isinstance(name, Path):
            return minari.MinariDataset(name / "data" if (name / "data").is_dir() else name)
        return minari.load_dataset(name, download=d4rl.are_downloads_allowed())
    except Exception as error:  # Minari passes on the errors of whichever client or storage it uses
        directory = name if isinstance(name, Path) else get_directory(name)
        raise UserError(f"Cannot open the Minari dataset {name}: {error}\nMinari expects it in {directory}.") from error


def get_name(dataset: Any) -> str:
    count, total = dataset.total_episodes, dataset.storage.total_episodes
    return dataset.id if count == total else f"{dataset.id} ({count} of {total} episodes)"


def read_dataset(dataset: Any, task: Task, origin: str) -> Columns:
    require_load_memory(dataset.total_steps * (2 * task.obs_size + task.action_size + 3), origin)
    keys = ("observations", "actions", "rewards", "terminations")
    episodes = ({key: getattr(episode, key) for key in keys} for episode in dataset.iterate_episodes() if len(episode))
    return read_columns(episodes, origin, (task.obs_size, task.action_size), states=False)


def make_task_without_simulator(dataset: Any, name: str) -> Task:
    """A task with the recorded spaces and reference scores."""
    task = tasks.make_task_from_spaces(name, dataset.observation_space, dataset.action_space)
    low, high = (dataset.storage.metadata.get(key) for key in ("ref_min_score", "ref_max_score"))
    if low is None or high is None or low == high:
        return task
    return dataclasses.replace(task, score_range=(float(low), float(high)))


def make_task(dataset: Any) -> Task:
    """The task of the dataset's `eval_env_spec`, else of its `env_spec`, else one without a simulator."""
    recorded = make_task_without_simulator(dataset, dataset.id)
    if not _get_env_ids(dataset):
        return recorded
    try:
        with dataset.recover_environment(eval_env=True) as env:
            spec = env.spec
    except Exception as error:  # the constructors of the recorded environment and wrappers
        raise UserError(
            f"Cannot recover the environment of the Minari dataset {dataset.id}: {error}\n"
            f"{tasks.get_install_hint(error)}To use another, register it with the same wrappers and pass "
            f"--env module:Name-v0 --dataset {dataset.id}. With --env none, nothing is evaluated."
        ) from error
    task = tasks.make_gymnasium_task(spec)
    _check_spaces(recorded, task)
    return dataclasses.replace(task, score_range=recorded.score_range)


def select_task(dataset: Any, requested: Task | None, origin: str, is_recorded: bool) -> Task:
    """The task for `dataset`, given the one of --env, which another Minari id recorded if `is_recorded`."""
    if requested is None:
        return make_task_without_simulator(dataset, origin)
    env_ids = _get_env_ids(dataset)
    is_same_env = requested.spec is not None and requested.spec.id in env_ids
    if is_same_env and not is_recorded:
        return make_task(dataset)
    _check_spaces(make_task_without_simulator(dataset, dataset.id), requested)
    # A user's own environment may reproduce the recorded one under any id.
    is_stock = requested.has_simulator and (
        requested.spec is None or str(requested.spec.entry_point).startswith("gymnasium")
    )
    if env_ids and is_stock and not is_same_env:
        specs = [dataset.env_spec] if dataset.env_spec else []
        wrappers = [wrapper.name for spec in specs for wrapper in spec.additional_wrappers]
        wrappers = [name for name in wrappers if name != "RecordEpisodeStatistics"]
        if wrappers or tasks.get_base_name(requested.name) not in map(tasks.get_base_name, env_ids):
            raise UserError(
                f"{origin} was recorded in {' with '.join([env_ids[0], *wrappers])}, and --env is "
                f"{requested.name}. Pass --env {env_ids[0]}."
            )
    return requested


def _get_env_ids(dataset: Any) -> list[str]:
    metadata = dataset.storage.metadata
    return [json.loads(metadata[key])["id"] for key in ("env_spec", "eval_env_spec") if metadata.get(key)]


def _check_spaces(recorded: Task, task: Task) -> None:
    def describe_spaces(one: Task) -> str:
        keys = f" ({', '.join(one.obs_keys)})" if one.obs_keys else ""
        return f"{one.obs_size} observation values{keys} and actions from {one.action_low} to {one.action_high}"

    if (
        (recorded.obs_size, recorded.action_size) != (task.obs_size, task.action_size)
        or (recorded.obs_keys and task.obs_keys and recorded.obs_keys != task.obs_keys)
        or not np.allclose([recorded.action_low, recorded.action_high], [task.action_low, task.action_high])
    ):
        raise UserError(
            f"The Minari dataset {recorded.name} has {describe_spaces(recorded)}, and {task.name} has "
            f"{describe_spaces(task)}. Check that --env names the task that the data came from."
        )
