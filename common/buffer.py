"""The on-device rollout buffer, and batches that mix it with real transitions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from edge_of_reach.envs import Task, Transitions


class Buffer(NamedTuple):
    """First in, first out. The first `size` transitions have been written."""

    transitions: Transitions
    insert_index: Array
    size: Array


class BatchIndices(NamedTuple):
    """The random inputs of one update."""

    real: Array  # indices into the dataset
    synthetic: Array  # indices into the buffer
    noise: Array  # [B, A], for the action at obs
    next_noise: Array  # [B, A], for the action at next_obs
    key: Array  # for any further sampling


class Batch(NamedTuple):
    """The real transitions come first."""

    obs: Array  # [B, O]
    action: Array  # [B, A]
    reward: Array  # [B]
    next_obs: Array  # [B, O]
    terminal: Array  # [B]
    noise: Array  # [B, A]
    next_noise: Array  # [B, A]


def allocate_buffer(capacity: int, example: Transitions) -> Buffer:
    """Allocate `capacity` transitions like `example`. Floats start as NaN, so an empty buffer fails visibly."""

    def allocate_column(value: Array) -> Array:
        fill_value = jnp.nan if jnp.issubdtype(value.dtype, jnp.floating) else 0
        return jnp.full((capacity, *value.shape), fill_value, value.dtype)

    transitions = jax.tree.map(lambda value: allocate_column(jnp.asarray(value)), example)
    return Buffer(transitions, jnp.zeros((), int), jnp.zeros((), int))


def make_rollout_buffer(task: Task, capacity: int) -> Buffer:
    obs = jnp.zeros(task.obs_size)
    return allocate_buffer(capacity, Transitions(obs, jnp.zeros(task.action_size), 0.0, obs, False))


def insert_transitions(buffer: Buffer, transitions: Transitions, mask: Array) -> Buffer:
    """Append the transitions selected by `mask`, of which there are at most the buffer's capacity."""
    capacity, count = len(buffer.transitions.obs), mask.sum()
    index = jnp.where(mask, (buffer.insert_index + jnp.cumsum(mask) - 1) % capacity, capacity)
    stored = jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), buffer.transitions, transitions)
    return Buffer(stored, (buffer.insert_index + count) % capacity, jnp.minimum(buffer.size + count, capacity))


def sample_transitions(key: Array, buffer: Buffer, batch_size: int) -> Transitions:
    index = jax.random.randint(key, (batch_size,), 0, buffer.size)
    return jax.tree.map(lambda column: column[index], buffer.transitions)


def sample_epoch_batches(
    key: Array, data: Transitions | None, buffer: Buffer | None, num_updates: int, batch_size: int, real_ratio: float
) -> BatchIndices:
    """Sample the random inputs of `num_updates` updates at once. A batch has `int(real_ratio × B)` real transitions."""
    real_key, synthetic_key, noise_key, update_key = jax.random.split(key, 4)
    source, real_count = buffer.transitions if buffer else data, int(real_ratio * batch_size)
    assert source
    noise, next_noise = jax.random.normal(noise_key, (2, num_updates, batch_size, source.action.shape[1]))
    return BatchIndices(
        jax.random.randint(real_key, (num_updates, real_count), 0, len(data.obs) if data else 0),
        jax.random.randint(synthetic_key, (num_updates, batch_size - real_count), 0, buffer.size if buffer else 0),
        noise,
        next_noise,
        jax.random.split(update_key, num_updates),
    )


def gather_batch(data: Transitions | None, buffer: Buffer | None, indices: BatchIndices) -> Batch:
    parts = [[column[indices.real] for column in data]] if data else []
    parts += [[column[indices.synthetic] for column in buffer.transitions]] if buffer else []
    return Batch._make([*map(jnp.concatenate, zip(*parts, strict=True)), indices.noise, indices.next_noise])
