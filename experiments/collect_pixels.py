"""The part of `collect` that records images: a directory with one file for each episode, as V-D4RL has."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.dreamer import policy as pixel_policy
from edge_of_reach.envs import pixel_tasks, workers
from edge_of_reach.envs.evaluation import Policy, make_episode_seeds
from edge_of_reach.errors import UserError
from edge_of_reach.training import storage
from edge_of_reach.training.logs import make_progress_bar


def record_episode(
    task_name: str, policy: Policy | None, action_size: int, path: Path, seed: int, noise_std: float
) -> float:
    """Write one episode to `path`, and return its return. Without a `policy`, actions are uniform."""
    action_fn = (
        pixel_policy.make_action_fn(policy, seed, noise_std)
        if policy
        else pixel_tasks.make_random_policy(action_size, seed)
    )
    episode = pixel_tasks.run_episode(task_name, action_fn, seed)
    np.savez_compressed(path, allow_pickle=False, **episode)
    return float(episode["reward"].sum())


def record_episodes(task_name: str, options: Any) -> np.ndarray:
    """Write whole episodes of at least `options.steps` steps in total, and return their returns."""
    output_directory = Path(options.out).expanduser().absolute()
    if output_directory.suffix in (".hdf5", ".h5", ".npz"):
        raise UserError(
            f"{task_name} is recorded as a directory of episodes. Give --out without {output_directory.suffix}."
        )
    if output_directory.exists() and not (output_directory.is_dir() and not any(output_directory.iterdir())):
        raise UserError(f"{output_directory} exists already. Choose another --out, or delete it.")
    policy = pixel_policy.read_policy(Path(options.policy), task_name) if options.policy else None
    action_size, num_episodes = (
        pixel_tasks.get_action_size(task_name),
        -(-options.steps // pixel_tasks.get_horizon(task_name)),
    )
    min_noise, max_noise = options.noise
    noise_stds = [min_noise + (max_noise - min_noise) * (index + 0.5) / num_episodes for index in range(num_episodes)]
    record_fn = functools.partial(record_episode, task_name, policy, action_size)
    if task_name != pixel_tasks.POINT:
        record_fn = functools.partial(workers.call_in_worker, record_fn)
    seeds, returns = make_episode_seeds(num_episodes, options.seed), []
    with storage.atomic_write(output_directory) as temporary_path:
        temporary_path.mkdir()
        paths = [temporary_path / f"{options.seed}-{index:06}.npz" for index in range(num_episodes)]
        with (
            make_progress_bar("collect", 0, num_episodes, "episode") as bar,
            contextlib.closing(workers.map_in_threads(record_fn, paths, seeds, noise_stds)) as episode_returns,
        ):
            for episode_return in episode_returns:
                returns.append(episode_return)
                bar.update()
    return np.array(returns)
