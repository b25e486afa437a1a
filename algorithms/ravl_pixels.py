"""RAVL from pixels: Offline DreamerV2 that takes the minimum over several critics.

    y_t = r̂(z_t) − λ_p u(z_t) + γ ((1 − λ) min_n V̄_n(z_{t+1}) + λ y_{t+1}),    y_k = min_n V̄_n(z_k)

A world model is fitted and frozen, and the agent learns on k imagined steps from the data's latent
states. The value of z_k is used in y and never trained on. This is our reading of section 7.3 of Sims,
Lu and Teh (2024). With one critic it is the Offline DreamerV2 of Lu et al. (2023).

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach.common import (
    Metrics,
    ModelTrainer,
    Params,
    StackedMetrics,
    TrainState,
    aggregate_metrics,
    broadcast_to_members,
    compute_feature_metrics,
    stack_metrics,
)
from edge_of_reach.dreamer import (
    POINT2D_PIXELS,
    EpisodeSource,
    Frames,
    FrozenModel,
    WorldModel,
    WorldModelConfig,
    WorldModelTrainer,
    apply_actor,
    apply_mlp,
    canonicalize_pixel_env,
    compute_features,
    fit_world_models,
    get_pixel_task_name,
    load_frames,
    make_mlp,
    make_optimizer,
    open_pixel_run,
)
from edge_of_reach.envs import Task
from edge_of_reach.training import (
    Discount,
    Fraction,
    LayerCount,
    NonNegativeFloat,
    PositiveInt,
    Preset,
    Range,
    Result,
    RunConfig,
    apply_stored_preset,
    run_cli,
    with_presets,
)

# Table 8 gives the defaults. An epoch samples as many frames as a dataset has, and these have twice as many.
PRESETS: dict[str, Preset] = {
    "walker-walk-medium-expert": dict(updates_per_epoch=63),
    "cheetah-run-medium-replay": dict(updates_per_epoch=63),
    "cheetah-run-medium-expert": dict(updates_per_epoch=63),
}
SMALL_MODEL = WorldModelConfig(
    **dict(channels=4, memory=64, hidden=64, categoricals=8, classes=8, width=64, depth=2),
    **dict(batch_size=8, sequence_length=12, max_epochs=12),
    learning_rate=3e-3,
)
SMALL: Preset = {
    **dict(epochs=10, updates_per_epoch=100, batch_size=16, width=64, depth=2, actor_lr=3e-4, critic_lr=1e-3),
    **dict(penalty_weight=1.0, target_period=25, eval_every=5, model=SMALL_MODEL),
}


def get_preset(env: str, small: bool) -> Preset:
    return SMALL | dict(small=True) if small or env == POINT2D_PIXELS else PRESETS.get(env, {})


@with_presets(get_preset, canonicalize_pixel_env)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env` and `small`, and otherwise from the defaults here."""

    env: str = POINT2D_PIXELS  # A V-D4RL name (walker-walk-medium), a task (cartpole-balance), or none.
    dataset: str | None = None  # Directory of episodes to train on. --env still selects simulator and preset.
    small: bool = False  # Use sizes that a CPU can train. The 2-D task always does.
    epochs: PositiveInt = 2400  # Number of epochs. A larger value extends a finished run.
    updates_per_epoch: PositiveInt = 32  # Gradient steps per epoch.
    batch_size: PositiveInt = 64  # Sequences per update. A rollout starts from each of their frames.

    rollout_length: Annotated[int, Range(2)] = 5  # k: steps per rollout. The actor learns from y_1 onwards.
    penalty_weight: NonNegativeFloat = 10.0  # λ_p: weight of the uncertainty penalty on rewards.

    num_critics: PositiveInt = 5  # N: number of critics. 1 is Offline DreamerV2.
    width: PositiveInt = 400  # Hidden layer size.
    depth: LayerCount = 4  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 8e-5  # Actor learning rate.
    critic_lr: NonNegativeFloat = 8e-5  # Critic learning rate.
    entropy_weight: NonNegativeFloat = 1e-4  # Weight of the policy's entropy in the actor's objective.
    gamma: Discount = 0.99  # γ: discount factor.
    return_lambda: Fraction = 0.95  # λ: 0 gives one-step targets, and 1 sums the whole rollout.
    target_period: PositiveInt = 100  # Updates between copies into the target networks.

    eval_every: PositiveInt = 100  # Epochs between evaluations. The last epoch is always evaluated.
    model: WorldModelConfig = WorldModelConfig()

    def __post_init__(self) -> None:
        if self.env != "none":
            get_pixel_task_name(self.env)


class State(NamedTuple):
    actor: TrainState
    critic: TrainState  # its parameters have a leading member axis
    target_params: Params
    num_updates: Array
    key: Array


class ImaginedTrajectory(NamedTuple):
    states: Array  # [k + 1, B, S]
    targets: Array  # [k, B]
    metrics: Metrics


def make_model_trainer(config: Config, task: Task) -> ModelTrainer:
    return WorldModelTrainer(config.model)


def init(config: Config, task: Task, key: Array) -> State:
    key, actor_key, critic_key = jax.random.split(key, 3)
    sizes = config.model.state_size, *[config.width] * config.depth
    actor_params = make_mlp(actor_key, (*sizes, 2 * task.action_size))
    critic_params = jax.vmap(lambda key: make_mlp(key, (*sizes, 1)))(jax.random.split(critic_key, config.num_critics))
    actor = TrainState.create(apply_fn=apply_actor, params=actor_params, tx=make_optimizer(config.actor_lr))
    critic = TrainState.create(apply_fn=compute_values, params=critic_params, tx=make_optimizer(config.critic_lr))
    return State(actor, critic, critic_params, jnp.zeros((), int), key)


def compute_values(params: Params, states: Array) -> Array:
    """V [N, ...] of states [..., S]."""
    inputs = broadcast_to_members(states.reshape(-1, states.shape[-1]), len(params["0"]["bias"]))
    return jax.vmap(apply_mlp)(params, inputs).reshape(-1, *states.shape[:-1])


def imagine(
    config: Config, model: WorldModel, actor: TrainState, key: Array, initial_states: Array
) -> tuple[Array, Array]:
    """States z_0 to z_k [k + 1, B, S] under sampled actions, and the policy's entropy [k, B]."""

    def step(state: Array, key: Array) -> tuple[Array, tuple[Array, Array]]:
        action_key, state_key = jax.random.split(key)
        policy = actor.apply_fn(actor.params, lax.stop_gradient(state))
        state = model.imagine_step(state_key, state, policy.sample(action_key))
        return state, (state, policy.entropy())

    states, entropy = lax.scan(step, initial_states, jax.random.split(key, config.rollout_length), unroll=5)[1]
    return jnp.concatenate([initial_states[None], states]), entropy


def compute_uncertainty(model: WorldModel, states: Array) -> Array:
    """u [...]: the mean distance of the prior heads' class probabilities from their average."""
    members, recurrent_state = jnp.arange(model.num_members), model.get_recurrent_state(states)
    probs = jax.nn.softmax(jax.vmap(model.compute_prior_logits, (0, None))(members, recurrent_state))
    return optax.safe_norm((probs - probs.mean(axis=0)).reshape(*probs.shape[:-2], -1), 0.0, axis=-1).mean(axis=0)


def lambda_return(config: Config, reward: Array, next_values: Array) -> Array:
    """y_0 to y_{k−1} [k, B], from their rewards [k, B] and the critics' values [N, k, B] of z_1 to z_k."""
    value = next_values.min(axis=0)

    def step(next_target: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, value = inputs
        target = reward + config.gamma * ((1 - config.return_lambda) * value + config.return_lambda * next_target)
        return target, target

    return lax.scan(step, value[-1], (reward, value), reverse=True)[1]


def discounted_mean(config: Config, terms: Array) -> Array:
    """Over steps and rollouts, for terms [..., steps, B]."""
    return jnp.mean(config.gamma ** jnp.arange(terms.shape[-2])[:, None] * terms, axis=(-2, -1))


def critic_loss(config: Config, trajectory: ImaginedTrajectory, params: Params) -> tuple[Array, Metrics]:
    value = compute_values(params, trajectory.states[:-1])  # [N, k, B]
    loss = discounted_mean(config, 0.5 * (value - trajectory.targets) ** 2).sum()
    return loss, {"critic_loss": loss, "q_mean": value.mean()}


def actor_loss(
    config: Config, state: State, model: WorldModel, key: Array, initial_states: Array, params: Params
) -> tuple[Array, ImaginedTrajectory]:
    """Gradients reach the actions through the model. The action at z_t maximizes y_{t+1}."""
    states, entropy = imagine(config, model, state.actor.replace(params=params), key, initial_states)
    penalty = config.penalty_weight * compute_uncertainty(model, states[:-1])
    reward, next_values = (model.predict_reward(states[:-1]) - penalty, compute_values(state.target_params, states[1:]))
    targets = lambda_return(config, reward, next_values)
    return_loss = -discounted_mean(config, targets[1:])
    entropy_loss = -config.entropy_weight * discounted_mean(config, entropy[:-1])
    loss, value_std = return_loss + entropy_loss, next_values.std(axis=0)
    metrics = {"actor_loss": loss, "actor_return_loss": return_loss, "actor_entropy_loss": entropy_loss}
    metrics |= {"entropy": entropy, "rollout_reward": reward, "penalty": penalty}
    metrics |= {"spread_last": value_std[-1], "spread_earlier": value_std[:-1]}
    return loss, ImaginedTrajectory(states, targets, metrics)


def update(
    config: Config, state: State, model: WorldModel, key: Array, initial_states: Array
) -> tuple[State, StackedMetrics]:
    """Actor and critics learn from the same rollouts."""
    actor, trajectory = state.actor.minimize(partial(actor_loss, config, state, model, key, initial_states))
    critic, critic_metrics = state.critic.minimize(partial(critic_loss, config, trajectory))
    is_due = state.num_updates % config.target_period == 0
    target_params = optax.tree.where(is_due, critic.params, state.target_params)
    metrics = stack_metrics(trajectory.metrics | critic_metrics)
    return State(actor, critic, target_params, state.num_updates + 1, state.key), metrics


def epoch(config: Config, state: State, frames: Frames, frozen: FrozenModel) -> tuple[State, Metrics]:
    """A scan of updates. It is pure, so it is jitted as a whole and vmapped over seeds and hyperparameters."""
    key, scan_key, start_key, diagnostics_key = jax.random.split(state.key, 4)

    def sample_states(key: Array) -> Array:
        return frozen.sample_initial_states(key, frames, config.batch_size, config.model.sequence_length)

    state, update_metrics = lax.scan(
        lambda state, keys: update(config, state, frozen.model, keys[0], sample_states(keys[1])),
        state._replace(key=key),
        jax.random.split(scan_key, (config.updates_per_epoch, 2)),
    )
    metrics = aggregate_metrics(update_metrics, frames.reward.max(), config.gamma)
    if config.diagnostics:
        states, _ = imagine(config, frozen.model, state.actor, diagnostics_key, sample_states(start_key))
        features, next_features = (jax.vmap(compute_features, (0, None))(state.critic.params, z) for z in states[:2])
        metrics |= compute_feature_metrics(features, next_features, jnp.zeros(features.shape[1], bool))
    return state, metrics


def train(config: Config, dataset: EpisodeSource | None = None) -> list[Result]:
    """Train, or resume, the run that `config` describes. `dataset` may be a list of episodes' arrays."""
    config = apply_stored_preset(config, __file__)
    source = config.dataset if dataset is None else dataset
    task, frames, data = load_frames(config.env, source, config.model.sequence_length)
    with open_pixel_run(config, __file__, init, task, data) as run:
        models = fit_world_models(run, make_model_trainer(config, task), frames)
        return run.train(epoch, frames._replace(image=None), models)


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
