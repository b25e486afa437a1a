"""A soft actor-critic's parameters and optimizers, and the steps that all algorithms share."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from flax.training import train_state
from jax import Array

from edge_of_reach.common.networks import Critics, Params
from edge_of_reach.envs import Task

Metrics = dict[str, Array]
LossFn = Callable[[Params], tuple[Array, Metrics]]
Aux = TypeVar("Aux")
AnyAgent = TypeVar("AnyAgent", bound="ActorAgent")


class TrainState(train_state.TrainState):
    params: Params

    def minimize(self, loss_fn: Callable[[Params], tuple[Array, Aux]]) -> tuple[Self, Aux]:
        """Take one gradient step on `loss_fn(params)`, which returns the loss and its metrics."""
        grads, aux = jax.grad(loss_fn, has_aux=True)(self.params)
        return self.apply_gradients(grads=grads), aux


def make_lr_schedule(
    learning_rate: float, updates_per_epoch: int, slow_from_epoch: int | None, decay_epochs: int | None = None
) -> optax.ScalarOrSchedule:
    """A learning rate divided by 10 after `slow_from_epoch`, with a per-epoch cosine decay over `decay_epochs`."""

    def get_learning_rate(step: Any) -> Any:
        epoch = step // updates_per_epoch
        decayed = optax.cosine_decay_schedule(learning_rate, decay_epochs)(epoch) if decay_epochs else learning_rate
        return decayed * jnp.where(epoch < (slow_from_epoch or jnp.inf), 1, 0.1)

    return get_learning_rate if decay_epochs or slow_from_epoch else learning_rate


class ActorAgent(struct.PyTreeNode):
    """An agent that has only an actor."""

    actor: TrainState

    def act(self, obs: Array, noise: Array, params: Params = None) -> tuple[Array, Array]:
        """An action in ±1 and its log-probability, from the current actor unless `params` is given."""
        action, log_prob = self.actor.apply_fn({"params": self.actor.params if params is None else params}, obs, noise)
        chex.assert_shape(action, noise.shape)
        chex.assert_shape(log_prob, noise.shape[:-1])  # [B, 1] would broadcast a loss to [B, B]
        return action, log_prob


class Agent(ActorAgent):
    critic: TrainState
    target_params: Params
    log_alpha: TrainState
    alpha: Array
    extra: dict[str, Any]  # further networks or statistics, checkpointed with the rest
    critics: Critics = struct.field(pytree_node=False)
    target_entropy: float = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        key: Array,
        task: Task,
        *,
        actor: nn.Module,
        critics: Critics,
        actor_optimizer: optax.GradientTransformation,
        critic_optimizer: optax.GradientTransformation,
        alpha_optimizer: optax.GradientTransformation,
        target_entropy: float,
        initial_alpha: float = 1.0,
        extra: dict[str, Any] | None = None,
    ) -> Self:
        """`actor` maps obs [B, O] and unit noise [B, A] to actions in ±1 [B, A] and log-probabilities [B]."""
        actor_key, critic_key = jax.random.split(key)
        obs, action = jnp.zeros((1, task.obs_size)), jnp.zeros((1, task.action_size))
        actor_params, critic_params = (
            actor.init(actor_key, obs, action)["params"],
            critics.init(critic_key, obs, action),
        )
        alpha = jnp.asarray(initial_alpha, float)
        return cls(
            actor=TrainState.create(apply_fn=actor.apply, params=actor_params, tx=actor_optimizer),
            critic=TrainState.create(apply_fn=critics.q, params=critic_params, tx=critic_optimizer),
            target_params=jax.tree.map(jnp.copy, critic_params),
            log_alpha=TrainState.create(apply_fn=None, params={"value": jnp.log(alpha)}, tx=alpha_optimizer),
            alpha=alpha,
            extra=extra or {},
            critics=critics,
            target_entropy=target_entropy,
        )


def update_temperature(agent: Agent, obs: Array, noise: Array, max_alpha: float | None = None) -> tuple[Agent, Metrics]:
    """`update_alpha` at the policy's entropy on `obs`. The compiler reuses this forward pass for the actor loss."""
    return update_alpha(agent, -agent.act(obs, noise)[1].mean(), max_alpha)


def update_alpha(agent: Agent, entropy: Array, max_alpha: float | None = None) -> tuple[Agent, Metrics]:
    """Take a gradient step on α that moves `entropy` towards `agent.target_entropy`."""

    def alpha_loss(params: Params) -> tuple[Array, Metrics]:
        loss = params["value"] * (entropy - agent.target_entropy)
        return loss, {"alpha_loss": loss}

    log_alpha, metrics = agent.log_alpha.minimize(alpha_loss)
    alpha = jnp.clip(jnp.exp(log_alpha.params["value"]), max=max_alpha)
    return agent.replace(log_alpha=log_alpha, alpha=alpha), metrics | {"alpha": alpha, "entropy": entropy}


def update_actor(agent: AnyAgent, loss_fn: LossFn) -> tuple[AnyAgent, Metrics]:
    actor, metrics = agent.actor.minimize(loss_fn)
    return agent.replace(actor=actor), metrics


def update_critics(agent: Agent, loss_fn: LossFn, tau: float) -> tuple[Agent, Metrics]:
    """Take a gradient step, then move the target parameters by `tau`."""
    critic, metrics = agent.critic.minimize(loss_fn)
    target_params = optax.incremental_update(critic.params, agent.target_params, tau)
    return agent.replace(critic=critic, target_params=target_params), metrics
