"""Runs a policy on images. Its file holds the actor, and the model's components that infer the state."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

from edge_of_reach.dreamer.layers import apply_actor
from edge_of_reach.dreamer.world_model import WorldModel
from edge_of_reach.envs import pixel_tasks, workers
from edge_of_reach.envs.evaluation import Policy, make_episode_seeds, summarize_returns
from edge_of_reach.errors import UserError
from edge_of_reach.training import storage
from edge_of_reach.training.policies import CUSTOM_ACTOR_KEY

INFERENCE_COMPONENTS = ("encoder-", "cell-", "posterior-")


def read_policy(path: Path, task_name: str, allow_custom_actor: bool = False) -> Policy:
    policy = storage.read_arrays(path)
    if "cell-in-kernel" not in policy or not any(name.startswith("actor-") for name in policy):
        raise UserError(f"{path} is not a policy.npz that takes images, which {task_name} needs.")
    if CUSTOM_ACTOR_KEY in policy and not allow_custom_actor:
        raise UserError(
            f"{path} holds a custom actor. Only `evaluate` and `load_run` can run it, in its run directory."
        )
    action_size, expected_size = (WorldModel.from_arrays(policy).action_size, pixel_tasks.get_action_size(task_name))
    if action_size != expected_size:
        raise UserError(f"{path} outputs {action_size} actions, and {task_name} has {expected_size}.")
    return policy


@partial(jax.jit, static_argnums=0)
def _step(
    actor_fn: Callable, policy: dict[str, Array], is_sampled: bool, carry: tuple, image: Array
) -> tuple[Array, Array, Array]:
    model, (key, state, action) = WorldModel.from_arrays(policy), carry
    key, state_key, action_key = jax.random.split(key, 3)
    state, _ = model.observe_step(state_key, state, action, model.embed(image))
    distribution = actor_fn(unflatten_dict(policy, sep="-")["actor"], state)
    return key, state, jax.numpy.where(is_sampled, distribution.sample(action_key), distribution.mode)


def make_action_fn(
    policy: Policy, seed: int, noise_std: float | None = None, actor_fn: Callable = apply_actor
) -> pixel_tasks.Act:
    """For one episode: the mode, or with `noise_std` a sample plus Gaussian noise.

    It runs on the CPU, so that it never waits for an accelerator that is training.
    """
    model = WorldModel.from_arrays(policy)
    initial = (np.array([0, seed], np.uint32), np.zeros(model.state_size, "f"), np.zeros(model.action_size, "f"))
    arrays, carry = jax.device_put((dict(policy), initial), jax.devices("cpu")[0])
    rng = np.random.default_rng([seed, 1])

    def compute_action(image: np.ndarray) -> np.ndarray:
        nonlocal carry
        key, state, action = _step(actor_fn, arrays, noise_std is not None, carry, image)
        action = (np.asarray(action) + (noise_std or 0) * rng.standard_normal(len(action))).clip(-1, 1)
        carry = key, state, np.float32(action)
        return action

    return compute_action


def run_episode(task_name: str, policy: Policy, seed: int, actor_fn: Callable = apply_actor) -> pixel_tasks.Episode:
    return pixel_tasks.run_episode(task_name, make_action_fn(policy, seed, actor_fn=actor_fn), seed)


def _compute_return(task_name: str, policy: Policy, actor_fn: Callable, seed: int) -> float:
    return run_episode(task_name, policy, seed, actor_fn)["reward"].sum()


def compute_returns(
    task_name: str, policy: Policy, actor_fn: Callable, seeds: Sequence[int], local_map_fn: Callable = map
) -> np.ndarray:
    """The mode's returns, computed in worker processes, or else in this process through `local_map_fn`.

    A worker cannot import a custom `actor_fn`, and takes longer to start than the 2-D task takes to evaluate.
    """
    compute_return = partial(_compute_return, task_name, dict(policy), actor_fn)
    if actor_fn is not apply_actor or task_name == pixel_tasks.POINT:
        return np.array(list(local_map_fn(compute_return, seeds)))
    return np.array(list(workers.map_in_threads(partial(workers.call_in_worker, compute_return), seeds)))


def evaluate_policy(
    task_name: str, num_episodes: int, policy: Policy, actor_fn: Callable, seed: int, epoch: int
) -> dict[str, float]:
    """The mode's mean return, and its score where one is defined."""
    returns = compute_returns(task_name, policy, actor_fn, make_episode_seeds(num_episodes, seed, epoch))
    return summarize_returns(returns, partial(pixel_tasks.compute_score, task_name))
