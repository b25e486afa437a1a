"""Regenerates a D4RL dataset from its behavior policy, and compares it with D4RL's published statistics.

The result is a replica, not D4RL. The expert half of walker2d-medium-expert comes from a cloned policy.
"""

import dataclasses
from pathlib import Path

import numpy as np
import tyro

from edge_of_reach.envs import d4rl, datasets, replicas
from edge_of_reach.envs.files import Columns
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import check_statistics, collect
from edge_of_reach.ranges import Seed
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import validate_fields
from edge_of_reach.training.policy_files import read_policy

EXPERT_OVERSAMPLING = 1.15  # the clone falls in about 6% of its episodes, and those are dropped


@dataclasses.dataclass(frozen=True)
class Options:
    env: str  # hopper-medium, walker2d-medium, halfcheetah-medium or walker2d-medium-expert.
    policy: str  # The task's medium file from D4RL. Only its metadata/policy is read, so an excerpt works.
    out: str  # A new .hdf5 or .npz file.
    seed: Seed = 0  # Seed of the initial states and the action noise.


def select_full_episodes(columns: Columns, horizon: int, transition_count: int) -> Columns:
    """The first `transition_count` transitions of the episodes that last `horizon` steps."""
    lengths = np.diff(np.flatnonzero(columns["terminals"] | columns["timeouts"]), prepend=-1)
    indices = np.flatnonzero(np.repeat(lengths == horizon, lengths))[:transition_count]
    return {key: column[indices] for key, column in columns.items()}


def collect_transitions(task: Task, policy_path: Path, transition_count: int, options: Options) -> Columns:
    settings = collect.Options(options.env, options.out, steps=transition_count, seed=options.seed)
    return collect.record_transitions(task, read_policy(policy_path, task), settings)[0]


def create_replica(options: Options) -> None:
    validate_fields(options)
    name = d4rl.canonicalize_name(options.env)
    if name not in replicas.NAMES:
        raise UserError(f"--env={options.env} has no replica. Choose from {', '.join(replicas.NAMES)}.")
    if not options.out.endswith(collect.FILE_SUFFIXES):
        raise UserError(f"--out={options.out} must end in .hdf5 or .npz.")
    task = datasets.load_simulated_task(name)
    path = collect.check_destination(options.out, task)
    assert path and task.horizon
    columns = collect_transitions(task, Path(options.policy).expanduser(), replicas.PART_SIZE, options)
    if clone := replicas.EXPERT_CLONES.get(name):
        expert = collect_transitions(task, clone, round(EXPERT_OVERSAMPLING * replicas.PART_SIZE), options)
        expert = select_full_episodes(expert, task.horizon, replicas.PART_SIZE)
        columns = {key: np.concatenate([columns[key], expert[key]]) for key in columns}
    returns = replicas.compute_episode_returns(columns["rewards"], columns["terminals"] | columns["timeouts"])
    comparisons = replicas.compare_with_d4rl(name, columns["observations"], returns)
    print(check_statistics.format_comparisons(comparisons))
    if not all(comparison.matches for comparison in comparisons):
        raise UserError(
            f"The data from --policy={options.policy} does not match {name}, so nothing was written. "
            f"Pass D4RL's {d4rl.file_name(f'{task.name}-medium')}, or use collect for any other policy."
        )
    collect.write_file(path, columns, dataclasses.asdict(options), replica_of=name)
    print(f"Wrote {path}, a replica of {name}.")


def main() -> None:
    with exit_on_user_error():
        create_replica(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    main()
