"""The interface through which any dynamics model is fitted and cached, and the ensemble's implementation."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from edge_of_reach.common.agent import Metrics
from edge_of_reach.common.dynamics import DynamicsNetwork, EnsembleDynamics, ModelConfig, Scaler, apply_member
from edge_of_reach.common.networks import Params
from edge_of_reach.common.normalization import compute_moments
from edge_of_reach.common.performance import broadcast_to_members, map_in_chunks
from edge_of_reach.envs import Transitions

ADAM = optax.scale_by_adam()


class ModelEpoch(NamedTuple):
    weights: dict[str, Any]  # the contents of model.npz, as a nested dict of arrays
    metrics: Metrics  # scalars for the progress bar. A fit that ends with a non-finite one is refused
    done: Array


@dataclasses.dataclass(frozen=True)
class ModelTrainer(abc.ABC):
    """Fits a model. Its fields and its code are part of the cache key, so all hyperparameters must be fields."""

    supports_vmap: ClassVar[bool] = True  # whether a device fits several seeds at once

    def prepare(self, data: Any, seed: int) -> Any:
        """Build the `inputs` on the host. For a dynamics model, `data` is (transitions, has_next_obs)."""
        transitions, has_next_obs = data
        return jax.tree.map(lambda column: column[np.asarray(has_next_obs)], transitions)

    @abc.abstractmethod
    def init(self, inputs: Any, key: Array) -> Any:
        """The initial training state. It must be a pure function."""

    @abc.abstractmethod
    def train_epoch(self, state: Any, inputs: Any) -> tuple[Any, ModelEpoch]:
        """One epoch. It must be a pure function."""

    @abc.abstractmethod
    def build_model(self, weights: dict[str, Any]) -> Any:
        """The pytree that `epoch` receives as its `model`."""

    def evaluate(self, weights: dict[str, Any], inputs: Any) -> Metrics:
        """Further scalars that describe the fitted model. It must be a pure function."""
        return {}

    @property
    def expected_epochs(self) -> int:
        """The initial length of the progress bar."""
        return 1


class DataSplit(NamedTuple):
    data: Transitions
    has_next_obs: Array | None  # None if it holds for all training and holdout transitions
    scaler: Scaler
    train_indices: Array  # [members, N]: a bootstrap resample for each member
    holdout_indices: Array

    def get_examples(self, index: Array) -> tuple[Array, Array, Array | None]:
        """Inputs [..., O + A], targets [..., O + 1], and the mask of known targets unless all are known."""
        obs, action, reward, next_obs, _ = (column[index] for column in self.data)
        target, mask = jnp.concatenate([next_obs - obs, reward[..., None]], axis=-1), None
        if self.scaler.target_scale is not None:
            target /= self.scaler.target_scale
        if self.has_next_obs is not None:
            mask = self.has_next_obs[index][..., None] | (jnp.arange(target.shape[-1]) == obs.shape[-1])
        return self.scaler.standardize_inputs(obs, action), target, mask

    def compute_baseline_errors(self) -> Array:
        """The holdout squared errors [O + 1] of predicting no change of state, and the mean reward."""
        _, target, mask = self.get_examples(self.holdout_indices)
        return jnp.mean(
            jnp.asarray(target).at[:, -1].add(-target[:, -1].mean()) ** 2 * (1 if mask is None else mask), axis=0
        )


def get_weight_decays(params: Params) -> dict[str, float]:
    """The coefficient of L2 decay on each dense layer's kernel."""
    layers = sorted((name for name in params if "kernel" in params[name]), key=lambda name: (len(name), name))
    return {name: 1e-4 if depth == len(layers) else 2.5e-5 * min(depth, 3) for depth, name in enumerate(layers, 1)}


class DynamicsTrainState(NamedTuple):
    weights: tuple[Params, Array]  # the members' parameters, and their shared log-variance bounds
    opt_state: optax.OptState
    best_params: Params
    best_error: Array  # [members]
    learning_rate: Array
    epochs_since_improvement: Array
    epoch: Array
    key: Array


@dataclasses.dataclass(frozen=True)
class EnsembleTrainer(ModelTrainer):
    """Maximum-likelihood training of `EnsembleDynamics`. Override `make_network` or `member_loss` to vary it."""

    config: ModelConfig
    scale_targets: bool = False  # divide each output by its root mean square
    fit_terminal_rewards: bool = False  # train the reward output on terminal transitions with no next state

    @property
    def expected_epochs(self) -> int:
        return min(self.config.min_epochs + 1, self.config.max_epochs)

    def make_network(self, output_size: int) -> nn.Module:
        return DynamicsNetwork(self.config.width, self.config.depth, output_size)

    def member_loss(self, mean: Array, variance: Array, target: Array) -> Array:
        """Twice the Gaussian negative log-likelihood of each output, up to a constant."""
        logvar = jnp.log(variance)  # a quotient's gradient would square the variance, which can underflow
        return logvar + (mean - target) ** 2 * jnp.exp(-logvar)

    def prepare(self, data: tuple[Transitions, Array], seed: int) -> DataSplit:
        config, rng, (transitions, has_next_obs) = self.config, np.random.default_rng(seed), data
        obs, action, reward, next_obs, terminal = map(np.asarray, transitions)
        if config.fit_resets:  # as D4RL's qlearning_dataset pairs them
            next_obs, has_next_obs = (
                np.where(terminal[:, None], np.roll(obs, -1, axis=0), next_obs),
                has_next_obs | terminal,
            )
            transitions = transitions._replace(next_obs=next_obs)
        is_known = np.asarray(has_next_obs)
        is_usable = is_known | (terminal & self.fit_terminal_rewards)
        indices = rng.permutation(np.flatnonzero(is_usable).astype(np.int32))
        holdout_size = min(int(config.holdout * len(indices)), config.max_holdout or len(indices))
        holdout_indices, train_indices = np.split(indices, [max(1, holdout_size)])
        resamples = np.stack([rng.choice(train_indices, len(train_indices)) for _ in range(config.members)])

        mean, std = np.concatenate([compute_moments(obs), compute_moments(action)], axis=1)
        target_scale = None
        if self.scale_targets:
            root_mean_squares = [np.hypot(*compute_moments(x)) for x in ((next_obs - obs)[is_known], reward[:, None])]
            target_scale = np.maximum(np.concatenate(root_mean_squares), np.float32(1e-3))
        scaler = Scaler(
            *jax.device_put((mean, np.where(std < 1e-6, np.float32(1), std), target_scale)), config.input_clip
        )  # type: ignore[call-arg]
        mask = has_next_obs if (is_usable & ~is_known).any() else None
        return DataSplit(transitions, mask, scaler, *jax.device_put((resamples, holdout_indices)))

    def init(self, inputs: DataSplit, key: Array) -> DynamicsTrainState:
        key, member_key = jax.random.split(key)
        output_size, member_keys = (inputs.data.obs.shape[1] + 1, jax.random.split(member_key, self.config.members))
        network = self.make_network(output_size)
        params = jax.vmap(lambda key: network.init(key, inputs.scaler.input_mean)["params"])(member_keys)
        weights = params, jnp.stack([jnp.full(output_size, -10.0, float), jnp.full(output_size, 0.5, float)])
        error, zero = jnp.full(self.config.members, jnp.inf, float), jnp.zeros((), int)
        learning_rate = jnp.asarray(self.config.learning_rate, float)
        return DynamicsTrainState(weights, ADAM.init(weights), params, error, learning_rate, zero, zero, key)

    def loss(self, weights: tuple[Params, Array], x: Array, target: Array, mask: Array | None = None) -> Array:
        """x [members, B, O + A]. `target` and `mask` [members, B, O + 1]."""
        (member_params, bounds), network = weights, self.make_network(target.shape[-1])

        def compute_member_loss(params: Params, x: Array, target: Array, mask: Array | None) -> Array:
            losses = self.member_loss(*apply_member(network, params, bounds, x), target)
            return jnp.mean(losses if mask is None else losses * mask)

        def compute_group_loss(group: slice) -> Array:
            group_inputs = jax.tree.map(lambda y: y[group], (member_params, x, target, mask))
            return jax.vmap(compute_member_loss)(*group_inputs).sum()

        # A CPU overlaps two independent halves of the ensemble, which hides the latency of small products.
        half = len(x) // 2 if jax.default_backend() == "cpu" else 0
        groups = [slice(half), slice(half, None)] if half else [slice(None)]
        return sum(map(compute_group_loss, groups)) + self.config.logvar_weight * jnp.sum(bounds[1] - bounds[0])

    def make_zero_weights(self, obs_size: int, action_size: int) -> Params:
        """Zeros like a model's trainable weights, for an algorithm that goes on training it."""
        shapes = jax.eval_shape(
            self.make_network(obs_size + 1).init, jax.random.key(0), jnp.zeros(obs_size + action_size)
        )
        members = jax.tree.map(lambda x: jnp.zeros((self.config.members, *x.shape)), shapes["params"])
        return {"members": members, "bounds": jnp.zeros((2, obs_size + 1))}

    def compute_model_loss(self, model: EnsembleDynamics, data: Any, has_next_obs: Array | None, index: Array) -> Array:
        """A fitted model's loss, with weight decay, on the transitions `index` [B] of `data`."""
        examples = DataSplit(data, has_next_obs, model.scaler, index, index).get_examples(index)
        params, examples = (
            model.member_params,
            jax.tree.map(lambda x: broadcast_to_members(x, self.config.members), examples),
        )
        decay_loss = sum(
            decay / 2 * jnp.sum(params[name]["kernel"] ** 2) for name, decay in get_weight_decays(params).items()
        )
        return self.loss((params, model.logvar_bounds), *examples) + decay_loss

    def train_step(self, state: DynamicsTrainState, split: DataSplit, index: Array) -> DynamicsTrainState:
        """One Adam step on the transitions `index` [members, B], with L2 decay added to the gradient."""
        grads, params = jax.grad(self.loss)(state.weights, *split.get_examples(index)), state.weights[0]
        for name, decay in get_weight_decays(params).items():
            grads[0][name]["kernel"] += decay * params[name]["kernel"]
        updates, opt_state = ADAM.update(grads, state.opt_state)
        weights = optax.tree.add_scale(state.weights, -state.learning_rate, updates)
        return state._replace(weights=weights, opt_state=opt_state)

    def compute_holdout_errors(self, split: DataSplit, member_params: Params, bounds: Array) -> Array:
        """The mean squared error of each member and output, [members, O + 1]."""
        network = self.make_network(bounds.shape[1])

        def compute_errors(params: Params) -> Array:
            def compute_chunk(index: Array) -> Array:
                x, target, mask = split.get_examples(index)
                errors = (apply_member(network, params, bounds, x)[0] - target) ** 2
                return errors if mask is None else errors * mask

            return map_in_chunks(compute_chunk, split.holdout_indices).mean(axis=0)

        return lax.map(compute_errors, member_params)

    def update_early_stopping(self, state: DynamicsTrainState, error: Array) -> tuple[DynamicsTrainState, Array]:
        """Keep improved members and follow the plateau schedule. Also return whether training is done."""
        config, improved, epoch = self.config, error < 0.99 * state.best_error, state.epoch + 1
        epochs_since_improvement = jnp.where(improved.any(), 0, state.epochs_since_improvement + 1)
        is_plateau, is_early = epochs_since_improvement >= config.patience, epoch <= config.min_epochs
        is_first_plateau = is_plateau & is_early & (state.learning_rate == config.learning_rate)
        state = state._replace(
            best_params=jax.vmap(optax.tree.where)(improved, state.weights[0], state.best_params),
            best_error=jnp.where(improved, error, state.best_error),
            learning_rate=jnp.where(is_first_plateau, 0.3 * config.learning_rate, state.learning_rate),
            epochs_since_improvement=jnp.where(is_first_plateau, 0, epochs_since_improvement),
            epoch=epoch,
        )
        return state, (is_plateau & ~is_early) | (epoch >= config.max_epochs)

    def train_epoch(self, state: DynamicsTrainState, inputs: DataSplit) -> tuple[DynamicsTrainState, ModelEpoch]:
        """Pass each member over one resample. As in the authors' code, members swap resamples in each epoch."""
        key, order_key, resample_key = jax.random.split(state.key, 3)
        resample, size = (
            jax.random.permutation(resample_key, self.config.members)[:, None],
            inputs.train_indices.shape[1],
        )
        batch_size = min(self.config.batch_size, size)
        order = jax.random.permutation(order_key, size)[: size // batch_size * batch_size].reshape(-1, batch_size)
        state, _ = lax.scan(
            lambda state, index: (self.train_step(state, inputs, inputs.train_indices[resample, index]), None),
            state._replace(key=key),
            order,
        )
        state, done = self.update_early_stopping(
            state, self.compute_holdout_errors(inputs, *state.weights).mean(axis=1)
        )
        params, errors = jax.tree.map(lambda x: x[jnp.argsort(state.best_error)], (state.best_params, state.best_error))
        scaler, num_elites = inputs.scaler, self.config.elites
        weights = {"members": params, "bounds": state.weights[1], "errors": errors, "elites": jnp.array(num_elites)}
        weights |= {
            "centre": scaler.input_mean,
            "scale": scaler.input_std,
            "input_clip": jnp.array(scaler.input_clip or jnp.inf),
        }
        weights |= {"no_change_error": inputs.compute_baseline_errors().mean()}
        weights |= {} if scaler.target_scale is None else {"target_scale": scaler.target_scale}
        return state, ModelEpoch(weights, {"holdout_error": errors[:num_elites].mean()}, done)

    def evaluate(self, weights: dict[str, Any], inputs: DataSplit) -> Metrics:
        """The elites' errors relative to the baseline's, so that no output's scale hides another's error."""
        elite_params, baseline = (
            jax.tree.map(lambda x: x[: self.config.elites], weights["members"]),
            inputs.compute_baseline_errors(),
        )
        errors = self.compute_holdout_errors(inputs, elite_params, weights["bounds"]).mean(axis=0)
        relative_errors = jnp.where(baseline > 1e-12, errors / baseline, 0)
        return {"worst_relative_state_error": relative_errors[:-1].max(), "relative_reward_error": relative_errors[-1]}

    def build_model(self, weights: dict[str, Any]) -> EnsembleDynamics:
        scaler = Scaler(weights["centre"], weights["scale"], weights.get("target_scale"), self.config.input_clip)
        network = self.make_network(weights["bounds"].shape[1])
        return EnsembleDynamics(weights["members"], weights["bounds"], scaler, network, self.config.elites)
