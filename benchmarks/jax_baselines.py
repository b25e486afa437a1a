"""Critics as a direct JAX translation has them. Put in an `Agent`, they turn `ravl.update` into a baseline."""

import jax
import jax.numpy as jnp
from jax import Array

from edge_of_reach.common import Critics, Params
from edge_of_reach.common.networks import Critic


class Autodiff(Critics):
    """One action gradient for each member, and `jax.grad` through that."""

    has_fast_gradients = False


class Jacrev(Autodiff):
    """`jacrev` through the whole ensemble for each input, which takes a backward pass of all for each member."""

    def q_and_action_grad(self, params: Params, obs: Array, action: Array) -> tuple[Array, Array]:
        def compute_q(action: Array, obs: Array) -> tuple[Array, Array]:
            x = jnp.concatenate([obs, action])
            q = jax.vmap(lambda params: Critic(self.trunk).apply({"params": params}, x)[0])(params)
            return q, q

        action_grad, q = jax.vmap(jax.jacrev(compute_q, has_aux=True), out_axes=1)(action, obs)
        return q, action_grad
