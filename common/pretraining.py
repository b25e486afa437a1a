"""Behavior cloning before an agent's first update."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach.common.agent import Agent, TrainState
from edge_of_reach.common.buffer import Batch, gather_batch, sample_epoch_batches
from edge_of_reach.common.networks import Params
from edge_of_reach.envs import Transitions


def pretrain_actor(
    key: Array,
    agent: Agent,
    data: Transitions | None,
    loss_fn: Callable[[Agent, Batch, Params], Array],
    optimizer: optax.GradientTransformation,
    num_epochs: int,
    batch_size: int,
) -> Agent:
    """Minimize `loss_fn` on `num_epochs` times as many transitions as `data` has, unless the actor has been updated."""
    if data is None or num_epochs == 0:
        return agent

    def step(index: Array, state: TrainState) -> TrainState:
        indices = sample_epoch_batches(jax.random.fold_in(key, index), data, None, 1, batch_size, 1.0)
        batch = gather_batch(data, None, jax.tree.map(lambda x: x[0], indices))
        return state.apply_gradients(grads=jax.grad(partial(loss_fn, agent, batch))(state.params))

    num_steps = jnp.where(agent.actor.step == 0, num_epochs * -(-len(data.obs) // batch_size), 0)
    state = TrainState.create(apply_fn=None, params=agent.actor.params, tx=optimizer)
    return agent.replace(actor=agent.actor.replace(params=lax.fori_loop(0, num_steps, step, state).params))
