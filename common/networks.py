"""The actor and the critic ensemble, initialized as in the authors' code."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from edge_of_reach.common import relu_gradients
from edge_of_reach.common.performance import broadcast_to_members

Params = Any


def make_uniform_init(bound: float) -> nn.initializers.Initializer:
    def init(key: Array, shape: Any, dtype: Any = float, out_sharding: Any = None) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return init


def make_output_layer(size: int, bound: float, name: str) -> nn.Dense:
    return nn.Dense(size, kernel_init=make_uniform_init(bound), bias_init=make_uniform_init(bound), name=name)


class ReluTrunk(nn.Module):
    """`depth` ReLU layers of `width`, with weights uniform in ±1/√width and biases at 0.1."""

    width: int
    depth: int
    scale_by_fan_in: bool = False  # ±1/√fan_in instead, which changes only the first layer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer in range(self.depth):
            kernel_init = make_uniform_init((x.shape[-1] if self.scale_by_fan_in else self.width) ** -0.5)
            bias_init = nn.initializers.constant(0.1)
            x = nn.relu(nn.Dense(self.width, kernel_init=kernel_init, bias_init=bias_init, name=str(layer))(x))
        return x


class Actor(nn.Module):
    """A tanh Gaussian policy. Maps obs [..., O] and unit noise [..., A] to an action and its log-probability."""

    width: int
    depth: int
    trunk_class: Callable[..., nn.Module] = partial(ReluTrunk, scale_by_fan_in=True)  # takes (width, depth)

    @nn.compact
    def __call__(self, obs: Array, noise: Array) -> tuple[Array, Array]:
        hidden = self.trunk_class(self.width, self.depth, name="trunk")(obs)
        mean = make_output_layer(noise.shape[-1], 1e-3, "mean")(hidden)
        log_std = jnp.clip(make_output_layer(noise.shape[-1], 1e-3, "log_std")(hidden), -5.0, 2.0)
        action = jnp.tanh(mean + jnp.exp(log_std) * noise)
        gaussian_log_prob = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
        # The maximum keeps the compiler from adding 1 and 1e-6 first, which float32 rounds by 5%.
        log_det_jacobian = jnp.log(jnp.maximum(1 - action**2, 0) + 1e-6)
        return action, jnp.sum(gaussian_log_prob - log_det_jacobian, axis=-1)


class Critic(nn.Module):
    """A linear head on any trunk. Maps (s, a) [..., O + A] to Q [...] and the trunk's features."""

    trunk: nn.Module

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        features = self.trunk(x)
        return make_output_layer(1, 3e-3, "head")(features)[..., 0], features


@dataclasses.dataclass(frozen=True)
class Critics:
    """N critics whose parameters have a leading member axis. Inputs are obs [B, O] and action [B, A].

    On a `ReluTrunk`, `min_q` and `q_and_action_grad` use the fast paths of `relu_gradients`. Any other
    trunk goes through ordinary autodiff behind the same calls.
    """

    trunk: nn.Module
    size: int

    @property
    def has_fast_gradients(self) -> bool:
        return type(self.trunk) is ReluTrunk

    def init(self, key: Array, obs: Array, action: Array) -> Params:
        x = jnp.concatenate([obs, action], axis=-1)
        return jax.vmap(lambda key: Critic(self.trunk).init(key, x)["params"])(jax.random.split(key, self.size))

    def q_and_features(self, params: Params, obs: Array, action: Array) -> tuple[Array, Array]:
        """Q [N, B] and the last hidden layer [N, B, H]."""
        return jax.vmap(self._apply_member)(params, *(broadcast_to_members(x, self.size) for x in (obs, action)))

    def q(self, params: Params, obs: Array, action: Array) -> Array:
        """Q [N, B]."""
        return self.q_and_features(params, obs, action)[0]

    def min_q(self, params: Params, obs: Array, action: Array) -> Array:
        """min_n Q_n [B]."""
        if self.has_fast_gradients and relu_gradients.should_use_sparse_backward(self.size, self.trunk.width):
            return relu_gradients.min_q(self._get_layers(params), jnp.concatenate([obs, action], axis=-1))
        return self.q(params, obs, action).min(axis=0)

    def q_and_action_grad(self, params: Params, obs: Array, action: Array) -> tuple[Array, Array]:
        """Q [N, B] and ∇_a Q [N, B, A]. A loss may use both."""
        if self.has_fast_gradients:
            q, input_grad = relu_gradients.q_and_input_grad(
                self._get_layers(params), jnp.concatenate([obs, action], axis=-1)
            )
            return q, input_grad[..., obs.shape[-1] :]

        def differentiate_member(params: Params) -> tuple[Array, Array]:
            q, vjp_fn = jax.vjp(lambda action: self._apply_member(params, obs, action)[0], action)
            return q, vjp_fn(jnp.ones_like(q))[0]

        return jax.vmap(differentiate_member)(params)

    def _apply_member(self, params: Params, obs: Array, action: Array) -> Any:
        chex.assert_equal_shape_prefix([obs, action], obs.ndim - 1)
        return Critic(self.trunk).apply({"params": params}, jnp.concatenate([obs, action], axis=-1))

    @staticmethod
    def _get_layers(params: Params) -> relu_gradients.Layers:
        dense = [params["trunk"][str(layer)] for layer in range(len(params["trunk"]))] + [params["head"]]
        return [(layer["kernel"], layer["bias"]) for layer in dense]


class QNetwork(nn.Module):
    """A ReLU network for discrete actions. Maps obs [..., O] to Q [..., num_actions] and its last hidden layer."""

    width: int
    depth: int
    num_actions: int

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        x = x.astype(float)
        for layer in range(self.depth):
            x = nn.relu(nn.Dense(self.width, name=str(layer))(x))
        return nn.Dense(self.num_actions, name=str(self.depth))(x), x


def l2_normalize(x: Array) -> Array:
    """x / (‖x‖ + 1e-10) along the last axis. The norm's gradient at zero is 0, as in PyTorch."""
    return x / (optax.safe_norm(x, 0.0, axis=-1, keepdims=True) + 1e-10)
