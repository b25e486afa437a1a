"""DreamerV2's layers, action distribution and optimizer. Sizes are read from the parameters, so no config is needed."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.scipy.stats import norm

from edge_of_reach.common import Params


def make_layer(key: Array, *shape: int, output_size: int | None = None) -> Params:
    """Glorot uniform weights, and zero biases for the last axis unless `output_size` is given."""
    return {"kernel": jax.nn.initializers.glorot_uniform()(key, shape), "bias": jnp.zeros(output_size or shape[-1])}


def make_mlp(key: Array, sizes: Sequence[int]) -> Params:
    keys = jax.random.split(key, len(sizes) - 1)
    return {str(i): make_layer(key, *sizes[i : i + 2]) for i, key in enumerate(keys)}


@jax.custom_vjp
def elu(x: Array) -> Array:
    """Its derivative follows from its value, so the backward pass keeps no input and takes no exponential."""
    return jnp.where(x > 0, x, jnp.exp(x) - 1)


elu.defvjp(lambda x: (elu(x),) * 2, lambda y, cotangent: (cotangent * jnp.minimum(y + 1, 1),))


def apply_dense(layer: Params, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def compute_features(layers: Params, x: Array) -> Array:
    for i in range(len(layers) - 1):
        x = elu(apply_dense(layers[str(i)], x))
    return x


def apply_mlp(layers: Params, x: Array) -> Array:
    """ELU layers, then a linear one."""
    return apply_dense(layers[str(len(layers) - 1)], compute_features(layers, x))


# Inside a scan, the CPU compiler has a fast convolution for this layout alone, and autodiff's own gradients
# are in others. So both layers define their gradients, each through the other.
_convolve = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@jax.custom_vjp
def downsample(x: Array, kernel: Array) -> Array:
    """A convolution of stride 2 without padding. x [B, H, H, in], kernel [k, k, in, out]."""
    return _convolve(x, kernel, (2, 2), "VALID")


@jax.custom_vjp
def upsample(x: Array, kernel: Array) -> Array:
    """The transpose of `downsample`, with a kernel [k, k, out, in].

    Each pixel of a 2 × 2 output block is a plain convolution of x with a quarter of the kernel.
    """
    (batch_size, side, _, input_size), (k, _, output_size, _) = x.shape, kernel.shape
    if side == 1:
        return jnp.einsum("bi,hwoi->bhwo", x[:, 0, 0], kernel)
    half, size = (k + 1) // 2, 2 * side + k - 2
    quarters = jnp.pad(kernel, [(0, k % 2)] * 2 + [(0, 0)] * 2).reshape(half, 2, half, 2, output_size, input_size)
    quarters = quarters.transpose(0, 2, 5, 1, 3, 4).reshape(half, half, input_size, -1)[::-1, ::-1]
    y = _convolve(x, quarters, (1, 1), [(half - 1, half - 1)] * 2)
    y = y.reshape(*y.shape[:3], 2, 2, output_size).swapaxes(2, 3).reshape(batch_size, size + k % 2, -1, output_size)
    return y[:, :size, :size]


def _compute_kernel_grad(large: Array, small: Array, k: int) -> Array:
    """Of ⟨downsample(large, kernel), small⟩: a convolution that sums over the batch."""
    sums = _convolve(large.swapaxes(0, 3), jnp.moveaxis(small, 0, 2), (1, 1), "VALID", rhs_dilation=(2, 2))
    return jnp.moveaxis(sums, 0, 2)[:k, :k]


def _downsample_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    input_grad = upsample(cotangent, kernel)
    padding = [(0, full - read) for full, read in zip(x.shape, input_grad.shape, strict=True)]
    return jnp.pad(input_grad, padding), _compute_kernel_grad(x, cotangent, len(kernel))


def _upsample_bwd(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    return downsample(cotangent, kernel), _compute_kernel_grad(cotangent, x, len(kernel))


downsample.defvjp(lambda *inputs: (downsample(*inputs), inputs), _downsample_bwd)
upsample.defvjp(lambda *inputs: (upsample(*inputs), inputs), _upsample_bwd)


class TruncatedNormal(NamedTuple):
    """A normal distribution truncated to ±1."""

    mode: Array
    scale: Array

    @property
    def bounds(self) -> tuple[Array, Array]:
        """In standard deviations from the mode."""
        return (-1 - self.mode) / self.scale, (1 - self.mode) / self.scale

    def sample(self, key: Array) -> Array:
        """By inverting the distribution function, so gradients pass through the sample."""
        low, high = map(norm.cdf, self.bounds)
        quantile = jax.random.uniform(key, self.mode.shape, float, 1e-5, 1 - 1e-5)
        return jnp.clip(self.mode + self.scale * norm.ppf(low + quantile * (high - low)), -1, 1)

    def entropy(self) -> Array:
        """Summed over the action dimensions."""
        low, high = self.bounds
        mass = norm.cdf(high) - norm.cdf(low)
        tails = (low * norm.pdf(low) - high * norm.pdf(high)) / (2 * mass)
        return jnp.sum(jnp.log(math.sqrt(2 * math.pi * math.e) * self.scale * mass) + tails, axis=-1)


def apply_actor(params: Params, state: Array) -> TruncatedNormal:
    mode, scale = jnp.split(apply_mlp(params, state), 2, axis=-1)
    return TruncatedNormal(jnp.tanh(mode), 2 * jax.nn.sigmoid(scale / 2) + 0.1)


def make_optimizer(learning_rate: float) -> optax.GradientTransformation:
    """Adam on a clipped gradient. The weight decay is 1e-6 per step, whatever the learning rate."""
    return optax.chain(
        optax.clip_by_global_norm(100), optax.adam(learning_rate, eps=1e-5), optax.add_decayed_weights(-1e-6)
    )
