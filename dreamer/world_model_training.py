"""Training of the world model on sequences of frames."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from edge_of_reach.common import Metrics, ModelEpoch, ModelTrainer, TrainState
from edge_of_reach.dreamer.layers import make_optimizer
from edge_of_reach.dreamer.world_model import WorldModel, WorldModelConfig, make_world_model, preprocess_image


class Frames(NamedTuple):
    """A dataset on the device. Index t holds image t, with the action and the reward that led to it."""

    image: Any  # uint8 [N, 64, 64, 3], or None for an agent, which uses their embeddings
    action: Array  # [N, A]
    reward: Array  # [N]
    sequence_starts: Array  # the indices at which a whole sequence begins

    def sample_indices(self, key: Array, batch_size: int, sequence_length: int) -> Array:
        """Indices [sequence_length, batch_size] of sequences that each stay within one episode."""
        return jax.random.choice(key, self.sequence_starts, (batch_size,)) + jnp.arange(sequence_length)[:, None]


class WorldModelTrainState(NamedTuple):
    model: TrainState
    epoch: Array
    key: Array


def balanced_kl(posterior: Array, prior: Array, kl_balance: float, free_nats: float) -> Array:
    """KL(posterior ‖ prior) from logits [..., categoricals, classes]. `kl_balance` of it trains the prior."""

    def compute_kl(p: Array, q: Array) -> Array:
        terms = jax.nn.softmax(p) * (jax.nn.log_softmax(p) - jax.nn.log_softmax(q))
        return jnp.maximum(terms.sum(axis=(-2, -1)).mean(), free_nats)

    prior_loss, posterior_loss = (
        compute_kl(lax.stop_gradient(posterior), prior),
        compute_kl(posterior, lax.stop_gradient(prior)),
    )
    return kl_balance * prior_loss + (1 - kl_balance) * posterior_loss


@dataclasses.dataclass(frozen=True)
class WorldModelTrainer(ModelTrainer):
    """Its inputs are the frames, and their means, which model.npz stores as a baseline."""

    config: WorldModelConfig
    supports_vmap = False  # one seed fills a device, and vmapped convolutions are slow

    @property
    def expected_epochs(self) -> int:
        return self.config.max_epochs

    def prepare(self, data: Frames, seed: int) -> tuple[Frames, dict[str, Any]]:
        image, reward = np.asarray(data.image), np.asarray(data.reward)
        return data, {"mean_image": np.float32(image.mean(axis=0)), "mean_reward": reward.mean()}

    def init(self, inputs: tuple[Frames, Any], key: Array) -> WorldModelTrainState:
        key, model_key = jax.random.split(jax.random.fold_in(key, 1))
        params = make_world_model(self.config, inputs[0].action.shape[1], model_key)
        model = TrainState.create(apply_fn=None, params=params, tx=make_optimizer(self.config.learning_rate))
        return WorldModelTrainState(model, jnp.zeros((), int), key)

    def loss(self, frames: Frames, key: Array, model: WorldModel) -> tuple[Array, Metrics]:
        """Unit-variance Gaussians for image and reward, and the KL loss against one prior head at each step."""
        config, (index_key, state_key, member_key) = self.config, jax.random.split(key, 3)
        index = frames.sample_indices(index_key, config.batch_size, config.sequence_length)
        states, posterior = model.observe(state_key, frames.action[index], model.embed(frames.image[index]))
        members = jax.random.randint(member_key, (len(index),), 0, model.num_members)
        prior = jax.vmap(model.compute_prior_logits)(members, model.get_recurrent_state(states))
        image_loss = 0.5 * jnp.sum((model.decode(states) - preprocess_image(frames.image[index])) ** 2) / index.size
        reward_loss = 0.5 * jnp.mean((model.predict_reward(states) - frames.reward[index]) ** 2)
        kl_loss = balanced_kl(posterior, prior, config.kl_balance, config.free_nats)
        return image_loss + reward_loss + kl_loss, {
            "image_loss": image_loss,
            "reward_loss": reward_loss,
            "kl_loss": kl_loss,
        }

    def train_epoch(
        self, state: WorldModelTrainState, inputs: tuple[Frames, Any]
    ) -> tuple[WorldModelTrainState, ModelEpoch]:
        (frames, means), (key, step_key) = inputs, jax.random.split(state.key)
        num_steps = -(-len(frames.image) // (self.config.batch_size * self.config.sequence_length))
        model, losses = lax.scan(
            lambda model, key: model.minimize(partial(self.loss, frames, key)),
            state.model,
            jax.random.split(step_key, num_steps),
        )
        losses = jax.tree.map(jnp.mean, losses)
        done = (state.epoch + 1 >= self.config.max_epochs) | ~jnp.isfinite(sum(losses.values()))
        return WorldModelTrainState(model, state.epoch + 1, key), ModelEpoch(
            model.params._asdict() | means | losses, losses, done
        )

    def build_model(self, weights: dict[str, Any]) -> WorldModel:
        return WorldModel._make(weights[name] for name in WorldModel._fields)
