"""How a policy is evaluated and saved during training."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from edge_of_reach.common import Actor, Agent, Normalizer, Params
from edge_of_reach.envs import Task, evaluation
from edge_of_reach.envs.evaluation import ActionFn
from edge_of_reach.training import formats

LAYER_KEYS = {"w": "kernel", "b": "bias"}
CUSTOM_ACTOR_KEY = "custom_actor"  # marks a policy.npz that only its algorithm file can run


class PolicyAdapter(NamedTuple):
    """Tells a `Run` how to extract, save and evaluate an algorithm's policy."""

    get_params: Callable[[Any], Params]  # from one seed's state, inside the jitted epoch
    export: Callable[[Params, int], dict[str, Any]]  # (params, seed) to the arrays of policy.npz
    evaluate: Callable[[Params, int, int], dict[str, Any]] | None  # (params, seed, epoch) to metrics


def layers_to_arrays(layers: Params, prefix: str = "") -> dict[str, Any]:
    """Dense layers as policy.npz names them: layer `0` becomes `w0` and `b0`."""
    return {f"{prefix}{short}{name}": layer[key] for name, layer in layers.items() for short, key in LAYER_KEYS.items()}


def arrays_to_layers(arrays: dict[str, Any], prefix: str = "") -> Params:
    names = [key.removeprefix(f"{prefix}w") for key in arrays if key.startswith(f"{prefix}w")]
    return {name: {key: arrays[f"{prefix}{short}{name}"] for short, key in LAYER_KEYS.items()} for name in names}


class ActorRunner:
    """Runs an agent's own actor on raw observations, and exports it. `agent` may hold shapes instead of arrays."""

    def __init__(self, agent: Agent, task: Task, normalizer: Normalizer) -> None:
        self.agent, self.task, self.normalizer = agent, task, normalizer
        self.bounds = {
            "action_low": np.array(task.action_low, np.float32),
            "action_high": np.array(task.action_high, np.float32),
        }
        self._act = jax.jit(self._compute_mean_action)

    def _compute_mean_action(self, params: Params, obs: jax.Array) -> jax.Array:
        agent = self.agent.replace(actor=self.agent.actor.replace(params=params))
        return agent.act(obs, jax.numpy.zeros((len(obs), self.task.action_size)))[0]

    def make_action_fn(self, params: Params, batch_size: int) -> ActionFn:
        """The mean action for up to `batch_size` observations. It runs on the CPU, not on a busy accelerator."""
        params = jax.device_put(params, jax.devices("cpu")[0])

        def compute_action(obs: np.ndarray, _: Any) -> np.ndarray:
            padded = np.zeros((batch_size, self.task.obs_size), np.float32)  # one shape, so one compilation
            padded[: len(obs)] = self.normalizer.normalize_obs(obs)
            return evaluation.scale_action(np.asarray(self._act(params, padded))[: len(obs)], *self.bounds.values())

        return compute_action

    @functools.cached_property
    def is_relu_actor(self) -> bool:
        """Whether the documented NumPy code computes this actor: by its type, and on random parameters and inputs."""
        module = getattr(self.agent.actor.apply_fn, "__self__", None)
        if (
            type(module) is not Actor
            or module != Actor(module.width, module.depth)
            or type(self.agent).act is not Agent.act
        ):
            return False
        rng, shapes = np.random.default_rng(0), self.agent.actor.params
        params = jax.tree.map(lambda x: np.float32(rng.standard_normal(x.shape) / np.sqrt(len(x))), shapes)
        obs = 3 * rng.standard_normal((64, self.task.obs_size), np.float32)
        try:
            arrays = self._to_layer_arrays(params) | {"action_low": np.array(-1), "action_high": np.array(1)}
        except KeyError:  # `Actor` itself has been edited
            return False
        actual = self._act(jax.device_put(params, jax.devices("cpu")[0]), obs)
        return np.allclose(evaluation.compute_action(arrays, obs), actual, atol=1e-4)

    @staticmethod
    def _to_layer_arrays(params: Params) -> dict[str, np.ndarray]:
        trunk = {str(index): params["trunk"][str(index)] for index in range(len(params["trunk"]))}
        layers = trunk | {"_mean": params["mean"], "_log_std": params["log_std"]}
        return layers_to_arrays(layers) | {"depth": np.array(len(trunk), np.int32)}

    def export(self, params: Params, _: int) -> dict[str, np.ndarray]:
        """The arrays of policy.npz. Any other actor than ours lacks the keys that the NumPy code reads."""
        if not self.is_relu_actor:
            return formats.to_named_arrays({"params": params}) | self.bounds | {CUSTOM_ACTOR_KEY: np.array(True)}
        arrays = self._to_layer_arrays(params) | self.bounds
        mean, std = (np.broadcast_to(np.float64(x), self.task.obs_size) for x in self.normalizer[:2])
        kernel = arrays["w0"] / std[:, None]  # the first layer absorbs the normalization
        return arrays | {"w0": kernel.astype(np.float32), "b0": (arrays["b0"] - mean @ kernel).astype(np.float32)}

    def evaluate(self, num_episodes: int, params: Params, seed: int, epoch: int) -> dict[str, float]:
        if not self.is_relu_actor:
            action_fn = self.make_action_fn(params, num_episodes)
            return evaluation.evaluate_policy(self.task, num_episodes, action_fn, seed, epoch)
        # NumPy is faster than a jitted call per step, and a worker process runs it without importing JAX.
        episode_seeds = evaluation.make_episode_seeds(num_episodes, seed, epoch)
        returns = evaluation.compute_policy_returns(self.task, self.export(params, seed), episode_seeds)
        return evaluation.summarize_returns(returns, self.task.compute_score)
