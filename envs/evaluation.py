"""Runs episodes as one batch on the host, so that evaluation can overlap with training."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edge_of_reach.envs import point2d, workers
from edge_of_reach.envs.tasks import Task

Policy = Mapping[str, np.ndarray]  # the arrays of a policy.npz
ActionFn = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (obs [B, O], episode indices [B]) to the task's actions
DEFAULT_HORIZON = 1000  # for a task without a time limit of its own
STOCK_PACKAGES = ("gymnasium.", "gymnasium_robotics.", "edge_of_reach.envs.")  # prefixes of entry points


def compute_action(policy: Policy, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
    """The mean action in the task's bounds, or a sampled one given unit `noise`."""
    x = obs.astype(np.float32)
    for layer in range(int(policy["depth"])):
        x = np.maximum(x @ policy[f"w{layer}"] + policy[f"b{layer}"], 0)
    mean = x @ policy["w_mean"] + policy["b_mean"]
    if noise is not None:
        mean = mean + np.exp((x @ policy["w_log_std"] + policy["b_log_std"]).clip(-5, 2)) * noise
    return scale_action(np.tanh(mean), policy["action_low"], policy["action_high"])


def scale_action(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map actions from ±1 onto the task's bounds."""
    return (high + low) / 2 + (high - low) / 2 * action


def make_mean_policy(policy: Policy) -> ActionFn:
    """`compute_action` without noise, with everything that does not depend on the observation done once."""
    kernels = [policy[f"w{layer}"] for layer in range(int(policy["depth"]))]
    kernel_mean, low, high = policy["w_mean"], policy["action_low"], policy["action_high"]

    @functools.lru_cache(maxsize=1)
    def tile_constants(batch_size: int) -> tuple[list, list]:
        """On small arrays, NumPy is several times as fast when it need not broadcast."""
        biases = [np.tile(policy[f"b{layer}"], (batch_size, 1)) for layer in range(len(kernels))]
        layers = [(kernel, bias, np.zeros_like(bias)) for kernel, bias in zip(kernels, biases, strict=True)]
        return layers, [np.tile(x, (batch_size, 1)) for x in (policy["b_mean"], (high + low) / 2, (high - low) / 2)]

    def compute_mean_action(obs: np.ndarray, _: np.ndarray) -> np.ndarray:
        layers, (bias_mean, center, half_range) = tile_constants(len(obs))
        x = obs.astype(np.float32)
        for kernel, bias, zeros in layers:
            x = np.dot(x, kernel)
            x += bias
            np.maximum(x, zeros, out=x)
        return center + half_range * np.tanh(np.dot(x, kernel_mean) + bias_mean)

    return compute_mean_action


class Step(NamedTuple):
    """One step of the episodes that are still running."""

    episode: np.ndarray
    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminal: np.ndarray
    timeout: np.ndarray
    state: Any  # the simulator's state at `obs`


def run_episodes(task: Task, policy: ActionFn, seeds: Sequence[int], threads: int = 1) -> Iterator[Step]:
    """One episode for each seed, all stepped together."""
    reset_fn = _reset_point2d if task.point else _reset_locomotion if task.locomotion_name else _reset_gymnasium
    state, obs, step_fn = reset_fn(task, seeds, threads)
    episode, horizon = np.arange(len(seeds)), task.horizon or DEFAULT_HORIZON
    for step_count in range(1, horizon + 1):
        action = policy(obs, episode)
        next_state, next_obs, reward, terminal, truncated = step_fn(state, action)
        timeout = ~terminal & (truncated | (step_count == horizon))
        yield Step(episode, obs, action, reward, next_obs, terminal, timeout, state)
        running = ~(terminal | timeout)
        if not running.any():
            return
        episode, state, obs = episode[running], next_state[running], next_obs[running]


def compute_returns(task: Task, policy: ActionFn, seeds: Sequence[int], threads: int = 1) -> np.ndarray:
    if task.locomotion_name:
        from edge_of_reach.envs.physics import Simulator

        return Simulator(task.locomotion_name, threads).compute_returns(policy, seeds, task.horizon or DEFAULT_HORIZON)
    returns = np.zeros(len(seeds))
    for step in run_episodes(task, policy, seeds, threads):
        returns[step.episode] += step.reward
    return returns


def is_stock_task(task: Task) -> bool:
    """Whether a worker process can create `task` without any code or object that the user defined."""
    if task.spec is None:
        return task.locomotion_name is not None
    specs = [task.spec, *task.spec.additional_wrappers]
    try:
        json.dumps([spec.kwargs for spec in specs])
    except (TypeError, ValueError):
        return False
    return all(isinstance(spec.entry_point, str) and spec.entry_point.startswith(STOCK_PACKAGES) for spec in specs)


def _compute_policy_returns(task: Task, policy: Policy, seeds: Sequence[int], threads: int) -> np.ndarray:
    return compute_returns(task, make_mean_policy(policy), seeds, threads)


def compute_policy_returns(task: Task, policy: Policy, seeds: Sequence[int], threads: int = 1) -> np.ndarray:
    """The returns of `policy`'s mean action, computed in a worker process if `task` is a stock task.

    The episodes stay one batch, because a matmul's rounding, and so the returns, depend on the batch size.
    """
    if not is_stock_task(task):
        return _compute_policy_returns(task, policy, seeds, threads)
    task = dataclasses.replace(task, termination_fn=None)  # it may be the user's, and only rollouts call it
    arrays = {name: np.asarray(array) for name, array in policy.items()}
    return workers.call_in_worker(_compute_policy_returns, task, arrays, seeds, threads)


def make_episode_seeds(count: int, *entropy: int) -> list[int]:
    return np.random.SeedSequence(entropy).generate_state(count).tolist()


def summarize_returns(returns: Any, score_fn: Callable[[float], float | None]) -> dict[str, float]:
    """Episodes' returns, as a run logs them."""
    mean = float(np.mean(returns))
    return {"eval_return": mean} | ({} if (value := score_fn(mean)) is None else {"eval_score": value})


def evaluate_policy(task: Task, num_episodes: int, action_fn: ActionFn, seed: int, epoch: int) -> dict[str, float]:
    """The mean return of `action_fn`, and its score where one is defined."""
    returns = compute_returns(task, action_fn, make_episode_seeds(num_episodes, seed, epoch))
    return summarize_returns(returns, task.compute_score)


# Each of these returns the initial states, their observations, and a function from states and actions to
# (states, observations, rewards, terminal flags, whether the task itself truncated the episode).


def _reset_point2d(task: Any, seeds: Sequence[int], threads: int) -> tuple[Any, np.ndarray, Callable]:
    def step_fn(state: np.ndarray, action: np.ndarray) -> tuple:
        next_state, reward = task.point.step(state, action)
        return next_state, next_state, reward, np.zeros(len(state), bool), False

    state = np.random.default_rng(seeds).uniform(-point2d.START, point2d.START, (len(seeds), 2))
    return state, state, step_fn


def _reset_locomotion(task: Any, seeds: Sequence[int], threads: int) -> tuple[Any, np.ndarray, Callable]:
    from edge_of_reach.envs.physics import Simulator

    simulator = Simulator(task.locomotion_name, threads)

    def step_fn(state: np.ndarray, action: np.ndarray) -> tuple:
        next_state, reward = simulator.step(state, action)
        obs = simulator.observe(next_state)
        return next_state, obs, reward, simulator.body.termination_fn(obs), False

    state = simulator.reset(seeds)
    return state, simulator.observe(state), step_fn


def _reset_gymnasium(task: Any, seeds: Sequence[int], threads: int) -> tuple[Any, np.ndarray, Callable]:
    envs = [task.make_env() for _ in seeds]

    def step_fn(index: np.ndarray, action: np.ndarray) -> tuple:
        steps = [envs[i].step(env_action.astype(np.float32))[:4] for i, env_action in zip(index, action, strict=True)]
        obs, reward, terminal, truncated = map(np.array, zip(*steps, strict=True))
        for i in index[terminal | truncated]:
            envs[i].close()
        return index, obs, reward, terminal, truncated

    obs = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)])
    return np.arange(len(seeds)), obs, step_fn
