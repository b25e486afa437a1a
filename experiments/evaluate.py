"""Evaluates a saved policy's mean action, and prints its return and score."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
import tyro

from edge_of_reach import dreamer
from edge_of_reach.dreamer import policy as pixel_policy
from edge_of_reach.envs import Point2D, Task, datasets, evaluation, pixel_tasks, workers
from edge_of_reach.envs.evaluation import ActionFn, Policy
from edge_of_reach.errors import UserError, make_render_error
from edge_of_reach.experiments.loading import RunDefinition, load_definition
from edge_of_reach.ranges import EpisodeCount, Seed
from edge_of_reach.system import count_cores
from edge_of_reach.training import formats, storage
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import validate_fields
from edge_of_reach.training.policies import CUSTOM_ACTOR_KEY, ActorRunner
from edge_of_reach.training.policy_files import read_policy
from edge_of_reach.training.run_directory import RunDirectory

Video = tuple[float, Iterable[np.ndarray]]  # the frame rate and the frames


@dataclasses.dataclass(frozen=True)
class Options:
    policy: tyro.conf.Positional[str]  # A policy.npz, a seed's directory, or a run directory for all its seeds.
    env: str | None = None  # By default, the task that the run trained on.
    episodes: EpisodeCount = 10  # Number of episodes.
    seed: Seed = 0  # Seed of their initial states.
    video: str | None = None  # Also record one episode of the first policy, as .mp4 or .gif.
    algorithm_file: str | None = None  # The file that defines a custom actor. By default, ./ALGORITHM.py.
    allow_code_change: bool = False  # Use that file although it has changed since training.


class Evaluator(NamedTuple):
    compute_returns: Callable[[list[Path], list[int]], Iterable[np.ndarray]]  # from policy files and episode seeds
    compute_score: Callable[[float], float | None]
    record_video: Callable[[Path, int], Video]


def find_policies(path: Path) -> list[Path]:
    paths = [path] if path.is_file() else [*path.glob("policy.npz"), *sorted(path.glob("seed_*/policy.npz"))]
    if not paths:
        raise UserError(f"There is no policy.npz at {path}. A run writes one at each checkpoint and at its end.")
    return paths


def find_run_directory(policy_path: Path) -> RunDirectory | None:
    seed_path = next((path for path in policy_path.resolve().parents[:2] if path.name.startswith("seed_")), None)
    return RunDirectory(seed_path.parent) if seed_path and (seed_path.parent / "config.json").exists() else None


def load_custom_definition(path: Path, options: Options) -> RunDefinition | None:
    """The definition of the policy's run, if it has a custom actor."""
    if path.suffix != ".npz" or CUSTOM_ACTOR_KEY not in storage.read_arrays(path, foreign_key="fc0/weight"):
        return None
    if (directory := find_run_directory(path)) is None:
        raise UserError(f"{path} holds a custom actor, which can be evaluated only in its run directory.")
    return load_definition(directory, options.algorithm_file, options.allow_code_change)


def make_state_evaluator(env: str, settings: dict[str, Any], custom: RunDefinition | None) -> Evaluator:
    point = Point2D(tuple(settings.get("point2d.goal", Point2D.goal)), settings.get("point2d.box"))
    task = datasets.load_simulated_task(env, point, settings.get("dataset") if env == settings.get("env") else None)

    def load_action_fn(path: Path, batch_size: int) -> ActionFn:
        if custom is None:
            return evaluation.make_mean_policy(read_policy(path, task))
        assert custom.task
        if (custom.task.obs_size, custom.task.action_size) != (task.obs_size, task.action_size):
            raise UserError(f"{path} was trained on other observation or action sizes than those of {task.name}.")
        agent = custom.state_shapes.agent
        params = formats.from_named_arrays({"params": agent.actor.params}, storage.read_arrays(path), path)["params"]
        return ActorRunner(agent, custom.task, custom.normalizer).make_action_fn(params, batch_size)

    def compute_returns(paths: list[Path], seeds: list[int]) -> Iterable[np.ndarray]:
        if custom or not evaluation.is_stock_task(task):
            return (
                evaluation.compute_returns(task, load_action_fn(path, len(seeds)), seeds, count_cores())
                for path in paths
            )
        threads = max(1, count_cores() // len(paths))
        return workers.map_in_threads(
            lambda path: evaluation.compute_policy_returns(task, read_policy(path, task), seeds, threads), paths
        )

    return Evaluator(
        compute_returns, task.compute_score, lambda path, seed: record_episode(task, load_action_fn(path, 1), seed)
    )


def make_pixel_evaluator(env: str, custom: RunDefinition | None) -> Evaluator:
    """Its video shows the policy's own input."""
    task_name = pixel_tasks.get_task_name(env)
    actor_fn = custom.state_shapes.actor.apply_fn if custom else dreamer.apply_actor

    def load_policy(path: Path) -> Policy:
        return pixel_policy.read_policy(path, task_name, allow_custom_actor=custom is not None)

    return Evaluator(
        lambda paths, seeds: (
            pixel_policy.compute_returns(task_name, load_policy(path), actor_fn, seeds, workers.map_in_threads)
            for path in paths
        ),
        functools.partial(pixel_tasks.compute_score, task_name),
        lambda path, seed: (20, pixel_policy.run_episode(task_name, load_policy(path), seed, actor_fn)["image"]),
    )


def record_episode(task: Task, action_fn: ActionFn, seed: int) -> Video:
    if task.point:
        raise UserError("--video needs a task that renders, and point2d does not.")
    env = task.make_env(render_mode="rgb_array")
    initial_obs, _ = env.reset(seed=seed)
    try:
        env.render()
    except Exception as error:  # each OpenGL backend raises its own errors
        raise make_render_error(task.name, error) from error
    frame_rate = env.metadata.get("render_fps", 30)
    frame_skip = max(1, round(frame_rate / 25))

    def render_frames(obs: np.ndarray) -> Iterable[np.ndarray]:
        with env:
            for step in range(task.horizon or evaluation.DEFAULT_HORIZON):
                if step % frame_skip == 0:
                    yield env.render()
                obs, _, terminal, timeout, _ = env.step(action_fn(obs[None], np.zeros(1, int))[0])
                if terminal or timeout:
                    break

    return frame_rate / frame_skip, render_frames(initial_obs)


def write_video(path: Path, frame_rate: float, frames: Iterable[np.ndarray]) -> None:
    import imageio.v2 as imageio

    timing: dict[str, Any] = {"fps": frame_rate} if path.suffix == ".mp4" else {"duration": 1000 / frame_rate}
    with storage.atomic_write(path) as temporary_path, imageio.get_writer(temporary_path, **timing) as writer:
        for frame in frames:
            writer.append_data(frame)


def evaluate_policies(options: Options) -> dict[Path, np.ndarray]:
    """Each policy's episode returns."""
    validate_fields(options)
    if options.video and not options.video.endswith((".mp4", ".gif")):
        raise UserError("--video must end in .mp4 or .gif.")
    paths, returns_by_path = find_policies(Path(options.policy).expanduser()), {}
    directory = find_run_directory(paths[0])
    settings = directory.read_record()["settings"] if directory else {}
    if not (env := options.env or settings.get("env")):
        raise UserError(f"{paths[0]} is outside a run directory. Name its task with --env.")
    custom, seeds = (
        load_custom_definition(paths[0], options),
        evaluation.make_episode_seeds(options.episodes, options.seed),
    )
    evaluator = (
        make_pixel_evaluator(env, custom)
        if pixel_tasks.is_pixel_task(env)
        else make_state_evaluator(env, settings, custom)
    )
    with threadpoolctl.threadpool_limits(1, "blas"):
        for path, returns in zip(paths, evaluator.compute_returns(paths, seeds), strict=True):
            returns_by_path[path], score = returns, evaluator.compute_score(returns.mean())
            summary = f"return {returns.mean():.1f} ± {returns.std():.1f} over {len(returns)} episodes"
            print(f"{path}: {summary}" + ("" if score is None else f", score {score:.1f}"))
    if options.video:
        write_video(Path(options.video), *evaluator.record_video(paths[0], seeds[0]))
    return returns_by_path


def main() -> None:
    with exit_on_user_error():
        evaluate_policies(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    main()
