"""DreamerV2's world model, with an ensemble of prior heads.

A state [..., S] is the categoricals' one-hot samples, followed by the GRU's recurrent state.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax import Array, lax

from edge_of_reach.common import Params
from edge_of_reach.dreamer.layers import apply_dense, apply_mlp, downsample, elu, make_layer, make_mlp, upsample
from edge_of_reach.ranges import Fraction, LayerCount, NonNegativeFloat, PositiveInt


@dataclasses.dataclass(frozen=True)
class WorldModelConfig:
    """The world model. A fitted one is cached, and shared by all agents."""

    channels: PositiveInt = 48  # Channels of the first convolution. Each later one has twice as many.
    memory: PositiveInt = 200  # Size of the GRU's recurrent state.
    hidden: PositiveInt = 200  # Size of the layers before and after the GRU.
    categoricals: PositiveInt = 32  # Number of categorical variables in a state.
    classes: PositiveInt = 32  # Number of classes of each variable.
    members: PositiveInt = 7  # Number of prior heads in the ensemble.
    width: PositiveInt = 400  # Hidden layer size of the reward head.
    depth: LayerCount = 4  # Number of hidden layers of the reward head.
    batch_size: PositiveInt = 64  # Sequences per gradient step.
    sequence_length: PositiveInt = 50  # Frames per sequence, also for the agent.
    learning_rate: NonNegativeFloat = 3e-4  # Learning rate.
    kl_balance: Fraction = 0.8  # Fraction of the KL loss that trains the prior.
    free_nats: NonNegativeFloat = 1.0  # The mean KL divergence of a batch is clipped below at this value.
    max_epochs: PositiveInt = 800  # Number of epochs. Each samples as many frames as the dataset has.

    @property
    def state_size(self) -> int:
        return self.categoricals * self.classes + self.memory


def preprocess_image(image: Any) -> Array:
    return image / 255 - 0.5


def sample_state(key: Array, logits: Array, memory: Array) -> Array:
    """Sample a state. Gradients pass straight through the one-hot samples to their probabilities."""
    one_hot = jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1])
    probs = jax.nn.softmax(logits)
    sample = one_hot + (probs - lax.stop_gradient(probs))
    return jnp.concatenate([sample.reshape(*memory.shape[:-1], -1), memory], axis=-1)


class WorldModel(NamedTuple):
    """Parameters by component. A component that is not needed may be None."""

    encoder: Params
    cell: Params
    posterior: Params
    priors: Params  # with a leading member axis
    decoder: Params
    reward_head: Params

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        parts = unflatten_dict(dict(arrays), sep="-")
        return cls._make(map(parts.get, cls._fields))

    def embed(self, image: Array) -> Array:
        """uint8 [..., 64, 64, 3] to its contribution [..., hidden] to the posterior's first layer."""
        x = preprocess_image(image).reshape(-1, *image.shape[-3:])
        for layer in (self.encoder[str(i)] for i in range(4)):
            x = elu(downsample(x, layer["kernel"]) + layer["bias"])
        return apply_dense(self.encoder["out"], x.reshape(*image.shape[:-3], -1))

    def decode(self, state: Array) -> Array:
        """The mean image [..., 64, 64, 3], in ±0.5."""
        x = apply_dense(self.decoder["in"], state.reshape(-1, state.shape[-1]))[:, None, None]
        for i in range(4):
            x = upsample(elu(x) if i else x, self.decoder[str(i)]["kernel"]) + self.decoder[str(i)]["bias"]
        return x.reshape(*state.shape[:-1], *x.shape[1:])

    def predict_reward(self, state: Array) -> Array:
        """Of the step that led to a state."""
        return apply_mlp(self.reward_head, state)[..., 0]

    @property
    def state_size(self) -> int:
        return self.posterior["bias"].size + len(self.posterior["memory"])

    def get_recurrent_state(self, state: Array) -> Array:
        return state[..., self.posterior["bias"].size :]

    def gru_step(self, state: Array, action: Array) -> Array:
        """The next recurrent state: one step of a layer-normalized GRU."""
        sample, memory = state[..., : self.posterior["bias"].size], self.get_recurrent_state(state)
        x = elu(apply_dense(self.cell["in"], jnp.concatenate([sample, action], axis=-1)))
        gates = apply_dense(self.cell["gates"], jnp.concatenate([x, memory], axis=-1))
        gates = jax.nn.standardize(gates, epsilon=1e-3) * self.cell["scale"] + self.cell["shift"]
        reset, candidate, update = jnp.split(gates, 3, axis=-1)
        update_gate = jax.nn.sigmoid(update - 1)
        return update_gate * jnp.tanh(jax.nn.sigmoid(reset) * candidate) + (1 - update_gate) * memory

    @property
    def action_size(self) -> int:
        return len(self.cell["in"]["kernel"]) - self.posterior["bias"].size

    @property
    def num_members(self) -> int:
        return len(self.priors["0"]["bias"])

    def compute_prior_logits(self, member: Array, memory: Array) -> Array:
        """One head's logits [..., categoricals, classes]."""
        logits = apply_mlp(jax.tree.map(lambda weights: weights[member], self.priors), memory)
        return logits.reshape(*memory.shape[:-1], *self.posterior["bias"].shape)

    def imagine_step(self, key: Array, state: Array, action: Array) -> Array:
        """Sample the next states from the prior. One head is sampled for the whole batch."""
        member_key, key = jax.random.split(key)
        memory = self.gru_step(state, action)
        return sample_state(
            key, self.compute_prior_logits(jax.random.randint(member_key, (), 0, self.num_members), memory), memory
        )

    def observe_step(self, key: Array, state: Array, action: Array, embedding: Array) -> tuple[Array, Array]:
        """The next state and its logits, given the image that `action` led to."""
        memory, bias = self.gru_step(state, action), self.posterior["bias"]
        hidden = elu(memory @ self.posterior["memory"] + embedding)
        logits = (hidden @ self.posterior["kernel"]).reshape(*memory.shape[:-1], *bias.shape) + bias
        return sample_state(key, logits, memory), logits

    def observe(self, key: Array, action: Array, embedding: Array) -> tuple[Array, Array]:
        """States [T, B, S] and logits for sequences [T, B, ...]. The action before each is unknown, and is 0."""

        def step(state: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
            state, logits = self.observe_step(inputs[0], state, *inputs[1:])
            return state, (state, logits)

        inputs = jax.random.split(key, len(action)), action.at[0].set(0), embedding
        return lax.scan(step, jnp.zeros((action.shape[1], self.state_size)), inputs)[1]


def make_world_model(config: WorldModelConfig, action_size: int, key: Array) -> WorldModel:
    keys = iter(jax.random.split(key, 16))
    c, memory, hidden = config.channels, config.memory, config.hidden
    sample = config.categoricals * config.classes
    down, up = (3, c, 2 * c, 4 * c, 8 * c), (32 * c, 4 * c, 2 * c, c, 3)
    # The posterior's first layer reads the recurrent state and the image. The image's half goes with the encoder.
    joint = make_layer(next(keys), memory + 32 * c, hidden)
    return WorldModel(
        encoder={str(i): make_layer(next(keys), 4, 4, *down[i : i + 2]) for i in range(4)}
        | {"out": joint | {"kernel": joint["kernel"][memory:]}},
        cell={
            "in": make_layer(next(keys), sample + action_size, hidden),
            "gates": make_layer(next(keys), hidden + memory, 3 * memory),
            "scale": jnp.ones(3 * memory),
            "shift": jnp.zeros(3 * memory),
        },
        posterior={
            "memory": joint["kernel"][:memory],
            "kernel": make_layer(next(keys), hidden, sample)["kernel"],
            "bias": jnp.zeros((config.categoricals, config.classes)),
        },
        priors=jax.vmap(lambda key: make_mlp(key, (memory, hidden, sample)))(
            jax.random.split(next(keys), config.members)
        ),
        decoder={"in": make_layer(next(keys), config.state_size, up[0])}
        | {
            str(i): make_layer(next(keys), k, k, up[i + 1], up[i], output_size=up[i + 1])
            for i, k in enumerate((5, 5, 6, 6))
        },
        reward_head=make_mlp(next(keys), (config.state_size, *[config.width] * config.depth, 1)),
    )
