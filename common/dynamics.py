"""The dynamics ensemble: Gaussian networks that predict (s′ − s, reward)."""

import dataclasses
from typing import Annotated, Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from edge_of_reach.common.networks import Params
from edge_of_reach.common.performance import broadcast_to_members, map_in_chunks
from edge_of_reach.common.rollouts import StepOutput
from edge_of_reach.errors import UserError
from edge_of_reach.ranges import LayerCount, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Range


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The dynamics model. A fitted model is cached, and shared by all algorithms."""

    members: PositiveInt = 7  # Number of networks in the ensemble.
    elites: PositiveInt = 5  # Number of members that rollouts use, those with the lowest holdout error.
    width: PositiveInt = 200  # Hidden layer size.
    depth: LayerCount = 4  # Number of hidden layers.
    batch_size: PositiveInt = 256  # Batch size of each member.
    learning_rate: NonNegativeFloat = 1e-3  # Initial learning rate.
    logvar_weight: NonNegativeFloat = 0.01  # Weight of the loss that narrows the bounds of the log-variance.
    holdout: Annotated[float, Range(0, 1, True, True)] = 0.2  # Fraction of transitions held out for validation.
    max_holdout: PositiveInt | None = None  # Upper limit on the number of held-out transitions.
    input_clip: PositiveFloat | None = 10.0  # Standardized inputs are clipped to ± this value.
    fit_resets: bool = False  # Also train on jumps from terminal transitions to the next episode, as the authors do.
    patience: PositiveInt = 5  # A plateau is this many epochs in which no member improves by 1%.
    min_epochs: NonNegativeInt = 350  # Earlier, the first plateau scales the learning rate by 0.3. Later, one stops.
    max_epochs: PositiveInt = 2000  # Maximum number of epochs.

    def __post_init__(self) -> None:
        if self.elites > self.members:
            raise UserError(f"--model.elites={self.elites} cannot exceed --model.members={self.members}.")


# OfflineRL-Kit's model, to which MOPO's penalty weights were tuned.
OFFLINE_RL_KIT_MODEL = ModelConfig(min_epochs=0, max_holdout=1000, input_clip=None)


class DynamicsNetwork(nn.Module):
    """One member. Maps standardized (s, a) [..., O + A] to a mean and a raw log-variance, each [..., O + 1]."""

    width: int
    depth: int
    output_size: int

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        for index, size in enumerate([self.width] * self.depth + [2 * self.output_size]):
            kernel_init = nn.initializers.truncated_normal(0.5 * x.shape[-1] ** -0.5)
            x = nn.Dense(size, kernel_init=kernel_init, name=str(index))(nn.silu(x) if index else x)
        return jnp.split(x, 2, axis=-1)


def apply_member(network: nn.Module, params: Params, logvar_bounds: Array, x: Array) -> tuple[Array, Array]:
    """One member's mean and variance, whose logarithm is softly clipped to `logvar_bounds` [2, O + 1]."""
    outputs: Any = network.apply({"params": params}, x)
    (mean, logvar), (lower, upper) = outputs, logvar_bounds
    # The authors' two softplus clamps of the log-variance, exponentiated.
    return mean, jnp.exp(lower) + jnp.exp(upper) * nn.sigmoid(logvar - upper)


class Scaler(struct.PyTreeNode):
    """Standardizes a dynamics model's inputs, and scales its targets."""

    input_mean: Array  # [O + A]
    input_std: Array  # [O + A]
    target_scale: Array | None  # [O + 1], or None for raw targets
    input_clip: float | None = struct.field(pytree_node=False)

    def standardize_inputs(self, obs: Array, action: Array) -> Array:
        x = (jnp.concatenate([obs, action], axis=-1) - self.input_mean) / self.input_std
        return x if self.input_clip is None else jnp.clip(x, -self.input_clip, self.input_clip)


class EnsembleDynamics(struct.PyTreeNode):
    member_params: Params  # with a leading member axis, sorted by holdout error
    logvar_bounds: Array  # [2, O + 1]
    scaler: Scaler
    network: nn.Module = struct.field(pytree_node=False)
    num_elites: int = struct.field(pytree_node=False)

    def select_elites(self) -> Self:
        """The ensemble of the elites alone."""
        return self.replace(member_params=jax.tree.map(lambda params: params[: self.num_elites], self.member_params))

    def add_to_weights(self, change: Params) -> Self:
        """`change` has the structure of `EnsembleTrainer.make_zero_weights`."""
        member_params = jax.tree.map(jnp.add, self.member_params, change["members"])
        return self.replace(member_params=member_params, logvar_bounds=self.logvar_bounds + change["bounds"])

    def predict(self, obs: Array, action: Array) -> tuple[Array, Array]:
        """Every member's mean and standard deviation of (s′ − s, reward), each [members, B, O + 1]."""
        x = self.scaler.standardize_inputs(obs, action)
        if len(x) <= 1024:  # all members' activations fit in cache, so one batched product is faster
            num_members = len(jax.tree.leaves(self.member_params)[0])
            return jax.vmap(self._predict_member)(self.member_params, broadcast_to_members(x, num_members))
        return lax.map(lambda params: self._predict_member(params, x), self.member_params)

    def sample(
        self, key: Array, obs: Array, action: Array, prediction: tuple[Array, Array] | None = None
    ) -> StepOutput:
        """Sample each transition from a uniformly chosen elite. `prediction` reuses the result of `predict`.

        Each group of `num_elites` inputs is assigned to the elites with a random rotation. Every elite then
        has equally many inputs, and computes only those.
        """
        rotation_key, noise_key = jax.random.split(key)
        index, num_groups = jnp.arange(len(obs)), -(-len(obs) // self.num_elites)
        group, rotation = (
            index // self.num_elites,
            jax.random.randint(rotation_key, (num_groups,), 0, self.num_elites),
        )
        elite = (index + rotation[group]) % self.num_elites
        if prediction is None:
            x = self.scaler.standardize_inputs(obs, action)
            assignment = jnp.zeros((self.num_elites, num_groups), int).at[elite, group].set(index)
            elite_params = self.select_elites().member_params
            by_elite = lax.map(lambda inputs: self._predict_member(*inputs), (elite_params, x[assignment]))
            mean, std = (y[elite, group] for y in by_elite)
        else:
            mean, std = (y[elite, index] for y in prediction)
        sample = mean + std * jax.random.normal(noise_key, mean.shape)
        return StepOutput(obs + sample[:, :-1], sample[:, -1])

    def _predict_member(self, params: Params, x: Array) -> tuple[Array, Array]:
        mean, variance = map_in_chunks(lambda x: apply_member(self.network, params, self.logvar_bounds, x), x)
        scale = 1 if self.scaler.target_scale is None else self.scaler.target_scale
        return mean * scale, jnp.sqrt(variance) * scale
