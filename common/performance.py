"""Ways of arranging a computation that change its speed and not its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax


def broadcast_to_members(x: Array, num_members: int) -> Array:
    """A copy of x for each member. Sharing one makes the CPU compiler transpose the first layer's output."""
    return jnp.broadcast_to(x, (num_members, *x.shape))


def map_in_chunks(function: Callable, *arrays: Array, max_size: int | None = None) -> Any:
    """Apply `function` to arrays with a leading batch axis, to at most `max_size` inputs at a time.

    A CPU uses chunks whose activations stay in cache.
    """
    batch_size, max_size = len(arrays[0]), 1024 if jax.default_backend() == "cpu" else max_size
    if max_size is None or batch_size <= max_size:
        return function(*arrays)
    num_chunks = -(-batch_size // max_size)
    chunk_size = -(-batch_size // num_chunks)

    def split_chunks(x: Array) -> Array:
        padding = [(0, num_chunks * chunk_size - batch_size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(num_chunks, chunk_size, *x.shape[1:])

    outputs = lax.map(lambda chunk: function(*chunk), [split_chunks(x) for x in arrays])
    return jax.tree.map(lambda y: y.reshape(num_chunks * chunk_size, *y.shape[2:])[:batch_size], outputs)


@jax.custom_batching.custom_vmap
def reduce_max(x: Array) -> Array:
    """The maximum, over any vmapped axes too. A loop or a branch on it then stays one, instead of becoming a select."""
    return x.max()


reduce_max.def_vmap(lambda size, is_batched, x: (reduce_max(x), False))


def map_where(mask: Array, function: Callable, *arrays: Array, out_axis: int = 0) -> Any:
    """`function(*arrays)` for the inputs that `mask` [B] selects. Other outputs, along `out_axis`, are arbitrary."""
    if jax.default_backend() != "cpu":
        return function(*arrays)
    chunk_size, order = min(128, len(mask)), jnp.argsort(~mask)

    def add_chunk(chunk: Array, outputs: Any) -> Any:
        index = lax.dynamic_slice_in_dim(order, chunk * chunk_size, chunk_size)
        position = (*[slice(None)] * out_axis, index)
        return jax.tree.map(lambda y, part: y.at[position].set(part), outputs, function(*(x[index] for x in arrays)))

    outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return lax.fori_loop(0, -(-reduce_max(mask.sum()) // chunk_size), add_chunk, outputs)


def average_terms(function: Callable[..., Array], params: Any, *arrays: Array) -> Array:
    """The mean of the scalars `function(params, *slices)` over the leading axis of `arrays`.

    A CPU takes each term's gradient in `params` right after its forward pass, while the activations are in cache.
    """
    if jax.default_backend() != "cpu":
        return jax.vmap(partial(function, params))(*arrays).mean()
    constants = lax.stop_gradient(params)

    def add_term(total: Any, slices: tuple) -> tuple[Any, Array]:
        value, grads = jax.value_and_grad(function)(constants, *slices)
        return optax.tree.add(total, grads), value

    grads, values = lax.scan(add_term, optax.tree.zeros_like(constants), arrays)
    # The second term is zero, and has the gradient `grads`.
    return values.mean() + optax.tree.vdot(grads, optax.tree.sub(params, constants)) / len(values)


def get_scan_unroll(width: int) -> int:
    """Updates per iteration of a scan. With two, parameters are not copied in between, and compilation is slower."""
    return 2 if width >= 128 else 1
