"""From `--env` and `--dataset` to a task and the transitions to train on."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_of_reach.envs import d4rl, data_checks, files, locomotion, minari_datasets, replicas, tasks
from edge_of_reach.envs.boundaries import find_boundaries
from edge_of_reach.envs.columns import Columns, read_columns
from edge_of_reach.envs.point2d import Point2D
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError

# A file, a Minari id or directory, a dict of arrays, or episodes: a list of them or a MinariDataset.
Source = str | os.PathLike | Mapping[str, Any] | Iterable[Any]


class Transitions(NamedTuple):
    obs: Any  # [N, O]
    action: Any  # [N, A], in ±1
    reward: Any  # [N]
    next_obs: Any  # [N, O]
    terminal: Any  # [N], bool


@dataclasses.dataclass(frozen=True)
class Dataset:
    transitions: Transitions
    has_next_obs: np.ndarray  # [N]: next_obs is the true next observation, so it may train a model
    episode_continues: np.ndarray  # [N]: the following transition is the next step of the same episode
    simulator_states: np.ndarray | None  # [N, 2 × joints]: the simulator's qpos and qvel
    kind: str  # d4rl, replica, minari, file or arrays. Only a file with D4RL's checksum is d4rl.
    name: str
    source: str
    sha256: str  # of the transitions, so it does not depend on how they are stored
    behavior_metrics: dict[str, float | None]  # the episodes' mean return and score, named as an evaluation's
    episode_returns: np.ndarray  # [complete episodes]
    path: Path | None = None  # the file or directory that was read
    episode_count: int | None = None  # with an unfinished last one; None if the transitions form no episodes
    timeout_count: int = 0

    def describe(self) -> dict[str, Any]:
        """The dataset's entry in a run's config.json."""
        identity = {name: getattr(self, name) for name in ("kind", "name", "source", "sha256")}
        return identity | {"behaviour": self.behavior_metrics, "rows": len(self.transitions.obs)}

    def summarize(self) -> str:
        """One line on how the data was interpreted."""
        mean_return, score = (self.behavior_metrics.get(key) for key in ("eval_return", "eval_score"))
        parts = [
            f"{len(self.transitions.obs):,} transitions",
            "no episode order" if self.episode_count is None else f"{self.episode_count:,} episodes",
            f"{np.count_nonzero(self.transitions.terminal):,} terminals",
            f"{self.timeout_count:,} timeouts",
            "no mean return" if mean_return is None else f"mean return {mean_return:,.5g}",
        ]
        return f"{self.name}: {', '.join(parts)}" + ("" if score is None else f" (score {score:.1f})")


class Identity(NamedTuple):
    kind: str
    name: str
    source: str
    path: Path | None


def load_dataset(
    env: str,
    source: Source | None = None,
    termination: str | None = None,
    point: Point2D = Point2D(),
    states: bool = False,
) -> tuple[Task, Dataset | None]:
    """The task and its data. Only the 2-D task may come without data. `states` also reads qpos and qvel."""
    env = d4rl.canonicalize_name(env)
    override = tasks.load_termination_fn(termination) if termination else None
    task, env_dataset = find_task(env, point)
    if source is None and task and task.point:
        return dataclasses.replace(task, termination_fn=override or task.termination_fn), None

    task, columns, identity = _read_source(env, source, task, env_dataset, states)
    data_checks.check_no_padding(columns, identity.source)
    if task is None:  # without a simulator, the policy stays within the range of the data's actions
        low, high = (tuple(bound(columns["actions"], axis=0).tolist()) for bound in (np.min, np.max))
        task = Task("none", columns["observations"].shape[1], low, high)
    columns = data_checks.separate_timeouts(columns, task)
    default_fn = None if columns["terminals"].any() else locomotion.is_never_terminal
    task = dataclasses.replace(task, termination_fn=override or task.termination_fn or default_fn)
    return task, _make_dataset(columns, task, identity, is_override=override is not None)


def find_task(env: str, point: Point2D = Point2D()) -> tuple[Task | None, Any]:
    """The task that `env` names (None for `none`) and, for a Minari id, the Minari dataset."""
    if env == "none":
        return None, None
    if task := tasks.get_builtin_task(env, point):
        return task, None
    if spec := tasks.find_gymnasium_spec(env):
        return tasks.make_gymnasium_task(spec), None
    if not minari_datasets.is_dataset_id(env):
        raise tasks.make_unknown_env_error(env)
    dataset = minari_datasets.open_dataset(env)
    return minari_datasets.make_task(dataset), dataset


def load_simulated_task(env: str, point: Point2D = Point2D(), source: Source | None = None) -> Task:
    """The task in which a run on `env` and `source` is evaluated. Only a local Minari `source` affects it."""
    task, env_dataset = find_task(d4rl.canonicalize_name(env), point)
    if directory := minari_datasets.find_local_directory(source):
        source = minari_datasets.open_dataset(directory)
    if task and minari_datasets.is_dataset(source):
        origin = minari_datasets.get_name(source)
        task = minari_datasets.select_task(source, task, origin, is_recorded=env_dataset is not None)
    if task is None or not task.has_simulator:
        raise UserError(f"{env} has no simulator to evaluate in. Name one with --env.")
    return task


def _read_source(
    env: str, source: Any, task: Task | None, env_dataset: Any, states: bool
) -> tuple[Task | None, Columns, Identity]:
    """Read `source`, or the data that `env` names. A Minari dataset also determines the task."""
    sizes = (task.obs_size, task.action_size) if task else None
    if source is None and env in d4rl.NAMES:
        file = d4rl.fetch(env)
        return task, files.read_file(file, sizes, states), Identity("d4rl", env, str(file), file)
    if source is None and env_dataset is None:
        is_locomotion = env in locomotion.LOCOMOTION_SPECS
        example = f", or name a dataset such as --env {env}-medium" if is_locomotion else ""
        raise UserError(f"--env {env} comes with no data. Pass --dataset PATH{example}.")

    path: Path | None
    if source is None:
        dataset, origin, path = env_dataset, env, minari_datasets.get_directory(env)
    elif minari_datasets.is_dataset(source):
        dataset, origin, path = source, minari_datasets.get_name(source), None
    elif not isinstance(source, str | os.PathLike):
        identity = Identity("arrays", "arrays", "the arrays given", None)
        return task, read_columns(source, identity.source, sizes, states), identity
    elif (path := Path(source).expanduser()).is_dir():
        dataset, origin = minari_datasets.open_dataset(path), str(path)
    elif not path.exists() and minari_datasets.is_dataset_id(origin := str(source)):
        dataset, path = minari_datasets.open_dataset(origin), minari_datasets.get_directory(origin)
    else:
        columns = files.read_file(path, sizes, states)
        return task, columns, Identity(*_identify_file(path, columns), str(path), path)

    if task is None or source is not None:
        task = minari_datasets.select_task(dataset, task, origin, is_recorded=env_dataset is not None)
    identity = Identity("minari", minari_datasets.get_name(dataset), origin, path)
    return task, minari_datasets.read_dataset(dataset, task, origin), identity


def _identify_file(path: Path, columns: Columns) -> tuple[str, str]:
    """The `kind` and `name` of the dataset in a file."""
    if name := d4rl.identify_file(path):
        return "d4rl", name
    label = files.read_text(path, replicas.LABEL_KEY)
    name = label.partition(" ")[0]
    if name in replicas.NAMES and label == replicas.make_label(name, columns):
        return "replica", name
    return "file", path.name


def _make_dataset(columns: Columns, task: Task, identity: Identity, is_override: bool) -> Dataset:
    terminals, origin = columns["terminals"], identity.source
    actions = data_checks.normalize_actions(columns["actions"], task, origin)
    boundaries = find_boundaries(columns, task.horizon, origin)
    data_checks.check_termination_fn(task, terminals, boundaries, is_override, origin)
    next_obs, has_next_obs, continues, timeouts, episode_ends = boundaries
    if "next_observations" in columns:  # a terminal's next observation is a reset unless it is terminal itself
        has_next_obs[terminals] &= data_checks.apply_termination_fn(task, next_obs[terminals])
    keep = has_next_obs | terminals
    if not keep.any():
        raise UserError(f"{origin} has no step with a next observation. Add 'next_observations'.")
    continues[:-1] &= keep[1:]

    kept = slice(None) if keep.all() else keep  # a view, if nothing is dropped
    arrays = columns["observations"], actions, columns["rewards"], next_obs, terminals
    # compress copies faster than boolean indexing
    transitions = Transitions(*(arrays if keep.all() else (array.compress(keep, axis=0) for array in arrays)))
    digest = hashlib.sha256()
    for array in (*transitions, has_next_obs[kept]):
        digest.update(np.ascontiguousarray(array).data)
    returns, episode_count, metrics = np.empty(0), None, {}
    if episode_ends is not None:
        returns = replicas.compute_episode_returns(columns["rewards"], episode_ends)
        episode_count = len(returns) + (not episode_ends[-1])
    if len(returns):
        mean_return = float(returns.mean())
        metrics = {"eval_return": mean_return, "eval_score": task.compute_score(mean_return)}
    return Dataset(
        transitions=transitions,
        has_next_obs=has_next_obs[kept],
        episode_continues=continues[kept],
        simulator_states=np.hstack([columns["qpos"], columns["qvel"]])[kept] if "qpos" in columns else None,
        sha256=digest.hexdigest(),
        behavior_metrics=metrics,
        episode_returns=returns,
        episode_count=episode_count,
        timeout_count=int(np.count_nonzero(timeouts & ~terminals)),
        **identity._asdict(),
    )
