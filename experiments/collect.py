"""Records a dataset from a saved or a random policy: a D4RL-style file, a Minari dataset, or images."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import tyro

from edge_of_reach.envs import datasets, evaluation, pixel_tasks, replicas, tasks
from edge_of_reach.envs.evaluation import Policy
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import collect_pixels
from edge_of_reach.ranges import NonNegativeFloat, PositiveInt, Seed
from edge_of_reach.system import count_cores, require_memory
from edge_of_reach.training import storage
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import validate_fields
from edge_of_reach.training.logs import make_progress_bar
from edge_of_reach.training.policy_files import read_policy

Columns = dict[str, np.ndarray]
FILE_SUFFIXES = (".hdf5", ".h5", ".npz")


@dataclasses.dataclass(frozen=True)
class Options:
    env: str  # hopper, walker2d or halfcheetah with D4RL's physics, point2d, a Gymnasium id, or a pixel task.
    out: str  # A new .hdf5 or .npz file, a Minari id such as mine/pendulum-v0, or for images a directory.
    policy: str | None = None  # A policy.npz or a D4RL file with metadata/policy. By default, uniform actions.
    steps: PositiveInt = 100_000  # Number of transitions.
    noise: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0)  # Range of the added noise's standard deviation.
    seed: Seed = 0  # Seed of the initial states and all noise.


def generate_episode_batches(task: Task, policy: Policy | None, options: Options) -> Iterator[Columns]:
    """An infinite stream of batches of whole episodes, each in time order."""
    rng, (min_noise, max_noise) = np.random.default_rng(options.seed), options.noise
    low, high = np.array(task.action_low, np.float32), np.array(task.action_high, np.float32)
    num_episodes = int(np.clip(options.steps // (task.horizon or evaluation.DEFAULT_HORIZON), 1, 100))

    def compute_action(obs: np.ndarray, episode: np.ndarray) -> np.ndarray:
        policy_noise, added_noise = rng.standard_normal((2, len(obs), task.action_size))
        action = (
            evaluation.compute_action(policy, obs, policy_noise)
            if policy
            else rng.uniform(low, high, policy_noise.shape)
        )
        return (action + added_noise * noise_std[episode, None] * (high - low) / 2).astype(np.float32).clip(low, high)

    while True:
        noise_std = min_noise + (max_noise - min_noise) * (rng.permutation(num_episodes) + rng.random()) / num_episodes
        episode_steps = evaluation.run_episodes(
            task, compute_action, rng.integers(2**31, size=num_episodes).tolist(), count_cores()
        )
        steps = evaluation.Step(*map(np.concatenate, zip(*episode_steps, strict=True)))
        columns = {
            "observations": steps.obs.astype(np.float32),
            "actions": steps.action,
            "rewards": steps.reward.astype(np.float32),
            "next_observations": steps.next_obs.astype(np.float32),
            "terminals": steps.terminal,
            "timeouts": steps.timeout,
        }
        if task.locomotion_name:
            columns["infos/qpos"], columns["infos/qvel"] = np.split(steps.state, 2, axis=1)
        order = np.argsort(steps.episode, kind="stable")
        yield {key: column[order] for key, column in columns.items()}


def record_transitions(task: Task, policy: Policy | None, options: Options) -> tuple[Columns, np.ndarray]:
    """`options.steps` transitions, and the returns of the episodes that they come from."""
    require_memory(options.steps * (24 * task.obs_size + 8 * task.action_size), "The dataset", "Use fewer --steps.")
    parts, transition_count = [], 0
    with threadpoolctl.threadpool_limits(1, "blas"), make_progress_bar("collect", 0, options.steps, "step") as bar:
        for part in generate_episode_batches(task, policy, options):
            parts.append(part)
            bar.update(min(len(part["rewards"]), options.steps - transition_count))
            if (transition_count := transition_count + len(part["rewards"])) >= options.steps:
                break
    columns = {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}
    starts = np.append(0, np.flatnonzero(columns["terminals"] | columns["timeouts"])[:-1] + 1)
    returns = np.add.reduceat(columns["rewards"], starts, dtype=np.float64)[starts < options.steps]
    columns["timeouts"][options.steps - 1] = not columns["terminals"][options.steps - 1]
    return {key: column[: options.steps] for key, column in columns.items()}, returns


def write_file(path: Path, columns: Columns, metadata: dict[str, Any], replica_of: str | None = None) -> None:
    import h5py

    if replica_of:
        columns = columns | {replicas.LABEL_KEY: np.array(replicas.make_label(replica_of, columns).encode())}
    with storage.atomic_write(path) as temporary_path:
        if path.suffix == ".npz":
            np.savez(temporary_path, allow_pickle=False, **columns)
            return
        with h5py.File(temporary_path, "w") as file:
            file.update(columns)
            file.attrs["collected"] = storage.to_json(metadata)


def write_minari(name: str, task: Task, columns: Columns, metadata: dict[str, Any]) -> None:
    import minari

    ends = np.flatnonzero(columns["terminals"] | columns["timeouts"]) + 1
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=np.vstack([columns["observations"][start:end], columns["next_observations"][end - 1]]),
            actions=columns["actions"][start:end],
            rewards=columns["rewards"][start:end],  # type: ignore[arg-type]
            terminations=columns["terminals"][start:end],  # type: ignore[arg-type]
            truncations=columns["timeouts"][start:end],  # type: ignore[arg-type]
        )
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    # Minari warns that there is no author and no link.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        minari.create_dataset_from_buffers(name, episodes, env=task.make_env(), description=storage.to_json(metadata))


def check_destination(out: str, task: Task) -> Path | None:
    """The file to write, or None for a Minari id."""
    path = Path(out).expanduser()
    is_file = path.suffix in FILE_SUFFIXES
    if not is_file:
        import minari

        if not tasks.is_minari_id(out) or task.point:
            raise UserError(f"--out {out} must end in .hdf5 or .npz, or be a Minari id (not for point2d).")
        path = minari.storage.get_dataset_path(out)
    if path.exists():
        raise UserError(f"{path} exists already. Choose another --out, or delete it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path if is_file else None


def collect_dataset(options: Options) -> dict[str, Any]:
    """Write the dataset, and return its options with its mean return and score."""
    validate_fields(options)

    def summarize(returns: np.ndarray, score: Callable[[float], float | None]) -> dict[str, Any]:
        mean = float(returns.mean())
        return dataclasses.asdict(options) | {"episodes": len(returns), "return": mean, "score": score(mean)}

    if pixel_tasks.is_pixel_task(options.env):
        name = pixel_tasks.get_task_name(options.env)
        return summarize(
            collect_pixels.record_episodes(name, options), functools.partial(pixel_tasks.compute_score, name)
        )
    task = datasets.load_simulated_task(options.env)
    policy = read_policy(Path(options.policy).expanduser(), task) if options.policy else None
    path = check_destination(options.out, task)
    columns, returns = record_transitions(task, policy, options)
    metadata = summarize(returns, task.compute_score)
    if path:
        metadata["replica_of"] = None if any(options.noise) else replicas.identify_replica(task.name, columns)
        write_file(path, columns, metadata, metadata["replica_of"])
    else:
        write_minari(options.out, task, columns, metadata)
    return metadata


def main() -> None:
    with exit_on_user_error():
        metadata = collect_dataset(tyro.cli(Options, description=__doc__))
        score = "" if metadata["score"] is None else f", score {metadata['score']:.1f}"
        print(
            f"Wrote {metadata['out']}: {metadata['episodes']:,} episodes, mean return {metadata['return']:.1f}{score}."
        )
        if metadata.get("replica_of"):
            print(f"It matches the published statistics of {metadata['replica_of']}, and is labelled a replica.")


if __name__ == "__main__":
    main()
