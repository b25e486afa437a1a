"""Exact gradients of a ReLU critic ensemble in fewer passes than autodiff takes.

Per member, z_l = h_{l-1} W_l + b_l with h_0 = x, masks m_l = [z_l > 0], and a scalar head (w, b).
Such a network is linear in x wherever its masks stay fixed, and both fast paths follow from that.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from edge_of_reach.common.performance import broadcast_to_members

Layers = list[tuple[Array, Array]]  # (W [N, in, out], b [N, out]) for each hidden layer, then the head


def _forward(layers: Layers, x: Array) -> tuple[Array, list[Array]]:
    """One member's Q [B] and hidden activations, whose signs are the masks."""
    hidden = []
    for w, b in layers[:-1]:
        x = jax.nn.relu(x @ w + b)
        hidden.append(x)
    w, b = layers[-1]
    return x @ w[:, 0] + b, hidden


def _forward_all(layers: Layers, x: Array) -> tuple[Array, list[Array]]:
    return jax.vmap(_forward)(layers, broadcast_to_members(x, len(layers[0][0])))


def _backward(layers: Layers, hidden: list[Array]) -> tuple[Array, list[Array]]:
    """One member's ∇_x Q [B, X], and g_l = ∂Q/∂z_l for each hidden layer."""
    input_grad, gs = layers[-1][0][:, 0], []
    for (w, _), h in zip(layers[-2::-1], hidden[::-1], strict=True):
        gs.append(jnp.where(h > 0, input_grad, 0))
        input_grad = gs[-1] @ w.T
    return input_grad, gs[::-1]


def _compute_weight_grads(layers: Layers, x: Array, hidden: list[Array], gs: list[Array], c: Array, v: Array) -> Layers:
    """One member's ∂L/∂W and ∂L/∂b, given c = ∂L/∂Q [B] and v = ∂L/∂(∇_x Q) [B, X].

    u_0 = c x + v goes through the masked network, u_l = m_l (u_{l-1} W_l + c b_l), and then
    ∂L/∂W_l = u_{l-1}ᵀ g_l and ∂L/∂b_l = cᵀ g_l.
    """
    u, grads = c[:, None] * x + v, []
    for (w, b), h, g in zip(layers[:-2], hidden, gs, strict=False):
        grads.append((u.T @ g, c @ g))
        u = jnp.where(h > 0, u @ w + c[:, None] * b, 0)
    # The last g is the mask times the head, so one product with the mask serves this layer and the
    # head, and u never has to pass through this layer.
    (w, b), head = layers[-2], layers[-1][0][:, 0]
    mask = (hidden[-1] > 0).astype(u.dtype)
    dw, db = u.T @ mask, c @ mask
    return [*grads, (dw * head, db * head), ((jnp.sum(w * dw, axis=0) + b * db)[:, None], c.sum()[None])]


@jax.custom_vjp
def q_and_input_grad(layers: Layers, x: Array) -> tuple[Array, Array]:
    """Q [N, B] and ∇_x Q [N, B, X]. With the gradient of any loss on both, 3.5 forward passes."""
    return _q_and_input_grad_fwd(layers, x)[0]


def _q_and_input_grad_fwd(layers: Layers, x: Array) -> tuple[tuple[Array, Array], tuple]:
    q, hidden = _forward_all(layers, x)
    input_grad, gs = jax.vmap(_backward)(layers, hidden)
    return (q, input_grad), (layers, x, hidden, gs, input_grad)


def _q_and_input_grad_bwd(residuals: tuple, cotangents: tuple[Array, Array]) -> tuple[Layers, Array]:
    layers, x, hidden, gs, input_grad = residuals
    c, v = cotangents
    grads = jax.vmap(_compute_weight_grads)(layers, broadcast_to_members(x, len(c)), hidden, gs, c, v)
    return grads, jnp.sum(c[..., None] * input_grad, axis=0)  # ∇_x Q itself is locally constant in x


q_and_input_grad.defvjp(_q_and_input_grad_fwd, _q_and_input_grad_bwd)


def should_use_sparse_backward(num_members: int, width: int) -> bool:
    """Whether `min_q` is faster than one dense backward pass. On an accelerator, its loop launches too many kernels."""
    return jax.default_backend() == "cpu" and num_members * width**2 >= 4 * 256**2


@jax.custom_vjp
def min_q(layers: Layers, x: Array) -> Array:
    """min_n Q_n [B]. The gradient in x is computed only through each input's lowest member."""
    return _min_q_fwd(layers, x)[0]


def _min_q_fwd(layers: Layers, x: Array) -> tuple[Array, tuple]:
    q, hidden = _forward_all(layers, x)
    return q.min(axis=0), (layers, x, hidden, q.argmin(axis=0))


def _min_q_bwd(residuals: tuple, c: Array) -> tuple[Layers, Array]:
    layers, x, hidden, lowest = residuals
    num_members, batch_size = hidden[0].shape[:2]
    is_lowest = jax.nn.one_hot(lowest, num_members, axis=0, dtype=int)

    # Group the inputs into blocks that each belong to one member. Padding has the index `batch_size`.
    block_size = min(64, max(8, 2 ** (batch_size // num_members).bit_length()))
    block_counts = -(-is_lowest.sum(axis=1) // block_size)
    block_ends = jnp.cumsum(block_counts)
    position = (block_ends - block_counts)[lowest] * block_size + jnp.sum(
        is_lowest * (jnp.cumsum(is_lowest, axis=1) - 1), axis=0
    )
    layout = (
        jnp.full((batch_size // block_size + num_members) * block_size, batch_size)
        .at[position]
        .set(jnp.arange(batch_size))
        .reshape(-1, block_size)
    )

    def add_block(block: Array, input_grads: Array) -> Array:
        # `_backward` with a column for each input. On so few inputs, g Wᵀ would mostly transpose W.
        member, index = jnp.sum(block_ends <= block), layout[block]
        input_grad = layers[-1][0][member]
        for (w, _), h in zip(layers[-2::-1], hidden[::-1], strict=True):
            input_grad = w[member] @ jnp.where(h[member, index].T > 0, input_grad, 0)
        return input_grads.at[index].set(input_grad.T, mode="drop")

    input_grad = lax.fori_loop(0, block_ends[-1], add_block, jnp.zeros_like(x))
    # An actor loss never reads the weights' gradient, and the compiler then drops it.
    _, vjp_fn = jax.vjp(lambda layers: _forward_all(layers, x)[0], layers)
    return vjp_fn(is_lowest * c)[0], c[:, None] * input_grad


min_q.defvjp(_min_q_fwd, _min_q_bwd)
