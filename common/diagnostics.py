"""An epoch's metrics: value diagnostics, and those of a network's last hidden layer φ (Kumar et al. 2022)."""

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from edge_of_reach.common.agent import Agent, Metrics
from edge_of_reach.common.buffer import Batch
from edge_of_reach.common.networks import l2_normalize
from edge_of_reach.envs import Transitions


def compute_value_bound(max_reward: Array, gamma: float) -> Array:
    """The largest value that rewards of at most `max_reward` allow."""
    return jnp.maximum(max_reward / (1 - gamma), max_reward)


class StackedMetrics(struct.PyTreeNode):
    values: Array  # [..., metrics]
    names: tuple[str, ...] = struct.field(pytree_node=False)


def stack_metrics(metrics: Metrics) -> StackedMetrics:
    """One update's metrics as one vector, which a scan on a GPU stores with one kernel instead of one for each."""
    return StackedMetrics(jnp.stack([jnp.mean(value) for value in metrics.values()]), tuple(metrics))


def aggregate_metrics(update_metrics: StackedMetrics, max_reward: Array, gamma: float) -> Metrics:
    """The mean of each metric over an epoch's updates, and the bound on values."""
    means = dict(zip(update_metrics.names, update_metrics.values.mean(axis=0), strict=True))
    return means | {"q_bound": compute_value_bound(max_reward, gamma)}


def compute_critic_std(agent: Agent, steps: Transitions, mask: Array) -> Metrics:
    """The critics' standard deviation at s_k, whose value is used and never trained, and at s_0 to s_{k−1}."""

    def compute_std(obs: Array) -> Array:
        action, _ = agent.act(obs, jnp.zeros_like(steps.action[0]))
        return agent.critics.q(agent.critic.params, obs, action).std(axis=0)

    std = lax.map(compute_std, jnp.concatenate([steps.obs, steps.next_obs[-1:]]))
    return {
        "spread_last": std[-1].mean(where=mask[-1] & ~steps.terminal[-1]),
        "spread_earlier": std[:-1].mean(where=mask),
    }


def compute_effective_rank(features: Array) -> Array:
    """The fewest singular values of [..., B, H] that make up 99% of their sum."""
    values = jnp.linalg.svd(jnp.nan_to_num(features, posinf=0, neginf=0), compute_uv=False)
    return jnp.sum(jnp.cumsum(values, axis=-1) - values < 0.99 * values.sum(axis=-1, keepdims=True), axis=-1)


def compute_feature_dot(features: Array, next_features: Array, terminal: Array) -> Array:
    """The mean of φ(s, a) · φ(s′, a′), each [..., B, H], over members and non-terminal transitions."""
    dot = jnp.sum(features * next_features, axis=-1)
    return jnp.mean(dot * (1 - terminal)) / jnp.maximum(jnp.mean(1.0 - terminal), 1e-9)


def compute_feature_metrics(features: Array, next_features: Array, terminal: Array) -> Metrics:
    return {
        "feature_dot": compute_feature_dot(features, next_features, terminal),
        "feature_cosine": compute_feature_dot(l2_normalize(features), l2_normalize(next_features), terminal),
        "feature_norm": jnp.linalg.norm(features, axis=-1).mean(),
        "effective_rank": compute_effective_rank(features).mean(),
    }


def compute_critic_diagnostics(agent: Agent, batch: Batch, next_action: Array | None = None) -> Metrics:
    """The critics' feature metrics on `batch`. By default, a′ is sampled from the actor."""
    next_action = agent.act(batch.next_obs, batch.next_noise)[0] if next_action is None else next_action
    _, features = agent.critics.q_and_features(agent.critic.params, batch.obs, batch.action)
    _, next_features = agent.critics.q_and_features(agent.critic.params, batch.next_obs, next_action)
    return compute_feature_metrics(features, next_features, batch.terminal)
