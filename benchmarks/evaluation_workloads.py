"""Evaluation on all cores as training runs it, and its lower bound: MuJoCo's steps along the same trajectories."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from edge_of_reach.algorithms import mbpo_offline
from edge_of_reach.benchmarks.implementations import Implementation
from edge_of_reach.common import Normalizer, Params
from edge_of_reach.envs import Task, datasets, evaluation, replicas
from edge_of_reach.envs.locomotion import HORIZON
from edge_of_reach.system import count_cores
from edge_of_reach.training.policies import ActorRunner, arrays_to_layers
from edge_of_reach.training.policy_files import read_policy

NUM_EPISODES, WIDTH, DEPTH = 10, 256, 3


def make_feedback_gains(task: Task) -> np.ndarray:
    """A linear controller [O, A]. The hopper's holds its joints, so that it stands; the cheetah's is random."""
    if task.name != "hopper":
        return 0.3 * np.random.default_rng(0).standard_normal((task.obs_size, task.action_size))
    gains = np.zeros((task.obs_size, task.action_size))
    gains[2:5], gains[8:11] = -2 * np.eye(3), -0.05 * np.eye(3)  # on joint angles, and on their velocities
    return gains


def make_actor_params(task: Task) -> Params:
    """An actor whose episodes are long. A dense layer takes equally long for any weights, so most are identities."""
    arrays = {f"w{layer}": np.eye(WIDTH) for layer in range(DEPTH)}
    if task.name == "walker2d":
        arrays |= read_policy(replicas.EXPERT_CLONES["walker2d-medium-expert"], task)
    else:  # x = relu(x) - relu(-x)
        split = np.eye(task.action_size, WIDTH) - np.eye(task.action_size, WIDTH, task.action_size)
        arrays |= {"w0": make_feedback_gains(task) @ split, "w_mean": split.T, "w_log_std": split.T}
    biases = {f"b{key[1:]}": np.zeros(kernel.shape[1]) for key, kernel in arrays.items() if key.startswith("w")}
    layers = jax.tree.map(partial(np.ascontiguousarray, dtype=np.float32), arrays_to_layers(biases | arrays))
    return {"mean": layers.pop("_mean"), "log_std": layers.pop("_log_std"), "trunk": layers}


def make_evaluation(task_name: str, effort: float, variant: str) -> Implementation:
    """One evaluation per core, as `ours` or as `physics`. An `effort` below 1 shortens the episodes."""
    horizon = max(1, round(HORIZON * min(effort, 1)))
    task = dataclasses.replace(datasets.load_simulated_task(task_name), horizon=horizon)
    config = mbpo_offline.Config(env=task_name, width=WIDTH, depth=DEPTH)
    agent = jax.eval_shape(partial(mbpo_offline.init, config, task), jax.random.PRNGKey(0)).agent
    runner, params, seed, epoch = ActorRunner(agent, task, Normalizer()), make_actor_params(task), 0, 1
    policy = runner.export(params, seed)
    run_once: Callable[[], Any]
    if variant == "ours":
        run_once = partial(runner.evaluate, NUM_EPISODES, params, seed, epoch)
    else:
        run_once = make_replay_fn(task, policy, evaluation.make_episode_seeds(NUM_EPISODES, seed, epoch))

    def run() -> list:
        with concurrent.futures.ThreadPoolExecutor(count_cores()) as pool:
            return list(pool.map(lambda _: run_once(), range(count_cores())))

    return Implementation(run, count_cores())


def make_replay_fn(task: Task, policy: evaluation.Policy, seeds: list[int]) -> Callable[[], Any]:
    """Record an evaluation. The function repeats all its steps in one call of MuJoCo, which releases the GIL."""
    import mujoco
    import mujoco.rollout

    env, steps = (
        task.make_env().unwrapped,
        list(evaluation.run_episodes(task, evaluation.make_mean_policy(policy), seeds)),
    )
    states_with_time = np.pad(np.concatenate([step.state for step in steps]), [(0, 0), (1, 0)])
    controls = np.concatenate([step.action for step in steps], dtype=np.float64)[:, None].repeat(env.frame_skip, axis=1)
    return lambda: mujoco.rollout.Rollout().rollout(env.model, mujoco.MjData(env.model), states_with_time, controls)[0]
