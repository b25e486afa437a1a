"""MOPO: offline MBPO whose model rewards are lowered where the model is unsure.

    r̃ = r − λ max_m ‖σ_m(s, a)‖₂

The penalty of Yu et al. (2020) aims at model error. Sims, Lu and Teh (2024) argue that it helps
because it also happens to be large at the edge of reach. This is the "Learned" column of their Table 1.

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach.common import (
    OFFLINE_RL_KIT_MODEL,
    Actor,
    Agent,
    Batch,
    BatchIndices,
    Critics,
    EnsembleDynamics,
    EnsembleTrainer,
    Metrics,
    ModelConfig,
    ModelTrainer,
    Normalizer,
    Params,
    ReluTrunk,
    RolloutContext,
    RolloutState,
    StackedMetrics,
    State,
    StepOutput,
    add_rollouts,
    aggregate_metrics,
    compute_critic_diagnostics,
    gather_batch,
    get_scan_unroll,
    make_lr_schedule,
    make_rollout_buffer,
    sample_epoch_batches,
    stack_metrics,
    update_actor,
    update_critics,
    update_temperature,
)
from edge_of_reach.envs import Dataset, Point2D, Source, Task, load_dataset
from edge_of_reach.training import (
    POINT2D_PRESET,
    Discount,
    Fraction,
    LayerCount,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Preset,
    Result,
    RunConfig,
    Static,
    apply_stored_preset,
    fit_dynamics_models,
    get_dataset_preset,
    make_rollout_context,
    open_actor_critic_run,
    run_cli,
    with_presets,
)

Model = EnsembleDynamics | None  # None: rollouts use the true dynamics, or there are none

# The tuned MOPO that the paper compares with.
PRESETS: dict[str, Preset] = {
    "halfcheetah-medium": dict(rollout_length=5, penalty_weight=0.5),
    "halfcheetah-medium-replay": dict(rollout_length=5, penalty_weight=0.5),
    "halfcheetah-medium-expert": dict(rollout_length=5, penalty_weight=2.5),
    "hopper-medium": dict(rollout_length=5, penalty_weight=5.0),
    "hopper-medium-replay": dict(rollout_length=5, penalty_weight=2.5),
    "hopper-medium-expert": dict(rollout_length=5, penalty_weight=5.0),
    "walker2d-medium": dict(rollout_length=5, penalty_weight=0.5),
    "walker2d-medium-replay": dict(rollout_length=1, penalty_weight=2.5),
    "walker2d-medium-expert": dict(rollout_length=1, penalty_weight=2.5),
}


def get_preset(env: str) -> Preset:
    if env == "point2d":
        return POINT2D_PRESET | dict(actor_decay_epochs=None, max_alpha=None)
    return get_dataset_preset(env, PRESETS, locomotion=dict(obs_limit=100.0, model=OFFLINE_RL_KIT_MODEL))


@with_presets(get_preset)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env`, and otherwise from the defaults here."""

    epochs: PositiveInt = 3000  # Number of epochs. A larger value extends a finished run.
    dataset: str | None = None  # File or Minari directory to train on. --env still selects simulator and preset.
    termination: str | None = None  # Termination function of your own task: file.py:function, or never.
    normalize: bool = False  # Scale observations, rewards and model targets. Preset outside the paper's tasks.
    batch_size: PositiveInt = 256  # Transitions per update.

    rollouts_per_epoch: PositiveInt = 50_000  # Number of rollouts per epoch.
    rollout_length: PositiveInt = 5  # k: steps per rollout.
    retain_epochs: PositiveInt = 5  # Buffer capacity, in epochs of rollouts.
    real_ratio: Static[Fraction] = 0.05  # r: fraction of a batch from the dataset. At 1 there are no rollouts.
    obs_limit: Static[PositiveFloat] | None = None  # A rollout terminates where any |observation| reaches this value.
    penalty_weight: NonNegativeFloat = 2.5  # λ: weight of the uncertainty penalty on rewards.
    penalty: Literal["deviation", "disagreement"] = "deviation"  # The largest ‖σ_m‖, or ‖μ_m − mean μ‖.

    num_critics: PositiveInt = 2  # N: number of critics.
    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 2  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 1e-4  # Actor learning rate.
    actor_decay_epochs: PositiveInt | None = 3000  # Length of its cosine decay to 0, in epochs.
    critic_lr: NonNegativeFloat = 3e-4  # Critic learning rate.
    alpha_lr: NonNegativeFloat = 1e-4  # Learning rate of the temperature α.
    max_alpha: PositiveFloat | None = 1.0  # Upper limit on α.
    slow_from_epoch: PositiveInt | None = None  # Divide the actor and critic learning rates by 10 after this epoch.
    gamma: Discount = 0.99  # γ: discount factor.
    tau: Fraction = 0.005  # τ: Polyak averaging coefficient of the target critics.

    model: ModelConfig = ModelConfig()
    point2d: Point2D = Point2D()


def make_normalizer(config: Config, data: Dataset | None) -> Normalizer:
    """Everything in `epoch` sees observations and rewards through it. The paper uses the identity."""
    return Normalizer.fit(data.transitions) if data and config.normalize else Normalizer()


def make_model_trainer(config: Config, task: Task) -> ModelTrainer:
    return EnsembleTrainer(config.model, config.normalize, fit_terminal_rewards=not task.is_paper_task)


def init(config: Config, task: Task, key: Array) -> State:
    actor_lr = make_lr_schedule(
        config.actor_lr, config.updates_per_epoch, config.slow_from_epoch, config.actor_decay_epochs
    )
    critic_lr = make_lr_schedule(config.critic_lr, config.updates_per_epoch, config.slow_from_epoch)
    agent = Agent.create(
        key,
        task,
        actor=Actor(config.width, config.depth),
        critics=Critics(ReluTrunk(config.width, config.depth), config.num_critics),
        actor_optimizer=optax.adam(actor_lr),
        critic_optimizer=optax.adam(critic_lr),
        alpha_optimizer=optax.adam(config.alpha_lr),
        target_entropy=-task.action_size,
    )
    capacity = config.retain_epochs * config.rollouts_per_epoch * config.rollout_length
    buffer = make_rollout_buffer(task, capacity) if config.real_ratio < 1 else None
    return State(agent, buffer, jax.random.fold_in(key, 2))


def compute_uncertainty(config: Config, mean: Array, std: Array) -> Array:
    """[B], from every member's prediction [members, B, O + 1] of the state's change and the reward."""
    deviation = std if config.penalty == "deviation" else mean - mean.mean(axis=0)
    return jnp.linalg.norm(deviation, axis=-1).max(axis=0)


def rollout_step(
    config: Config, context: RolloutContext, model: Model, key: Array, state: RolloutState, action: Array
) -> StepOutput:
    """One step of a random elite, minus the penalty. True dynamics have no uncertainty."""
    if model is None:
        output, penalty = context.true_step(state, action), jnp.zeros(())
    else:
        prediction = model.predict(state.obs, action)
        output = model.sample(key, state.obs, action, prediction)
        penalty = config.penalty_weight * compute_uncertainty(config, *prediction)
    terminal = context.exceeds_limit(output.obs, config.obs_limit)
    return output._replace(reward=output.reward - penalty, terminal=terminal, metrics={"penalty": penalty})


def bellman_target(config: Config, agent: Agent, batch: Batch) -> Array:
    action, log_prob = agent.act(batch.next_obs, batch.next_noise)
    value = agent.critics.min_q(agent.target_params, batch.next_obs, action) - agent.alpha * log_prob
    return batch.reward + config.gamma * (1 - batch.terminal) * value


def critic_loss(
    config: Config, agent: Agent, model: Model, batch: Batch, key: Array, params: Params
) -> tuple[Array, Metrics]:
    q = agent.critics.q(params, batch.obs, batch.action)  # [N, B]
    td_loss = jnp.mean((q - bellman_target(config, agent, batch)) ** 2, axis=1).sum()
    loss = td_loss
    return loss, {"critic_loss": loss, "td_loss": td_loss, "q_mean": q.mean()}


def actor_loss(
    config: Config, agent: Agent, model: Model, batch: Batch, key: Array, params: Params
) -> tuple[Array, Metrics]:
    action, log_prob = agent.act(batch.obs, batch.noise, params)
    q_loss = -agent.critics.min_q(agent.critic.params, batch.obs, action).mean()
    entropy_loss = agent.alpha * log_prob.mean()
    loss = q_loss + entropy_loss
    return loss, {"actor_loss": loss, "actor_q_loss": q_loss, "actor_entropy_loss": entropy_loss}


def update(config: Config, agent: Agent, model: Model, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """Temperature, actor, critics and targets, each using the result of the previous step."""
    actor_key, critic_key = jax.random.split(key)
    agent, alpha_metrics = update_temperature(agent, batch.obs, batch.noise, config.max_alpha)
    agent, actor_metrics = update_actor(agent, partial(actor_loss, config, agent, model, batch, actor_key))
    loss_fn = partial(critic_loss, config, agent, model, batch, critic_key)
    agent, critic_metrics = update_critics(agent, loss_fn, config.tau)
    return agent, alpha_metrics | actor_metrics | critic_metrics


def epoch(config: Config, state: State, context: RolloutContext, model: Model) -> tuple[State, Metrics]:
    """Rollouts, then updates. It is pure, so it is jitted as a whole and vmapped over seeds and hyperparameters."""
    key, rollout_key, batch_key = jax.random.split(state.key, 3)
    step_fn = partial(rollout_step, config, context, model)
    buffer, metrics = add_rollouts(
        rollout_key, context, state, step_fn, config.rollouts_per_epoch, config.rollout_length
    )
    batches = sample_epoch_batches(
        batch_key, context.data, buffer, config.updates_per_epoch, config.batch_size, config.real_ratio
    )

    def step(agent: Agent, indices: BatchIndices) -> tuple[Agent, StackedMetrics]:
        agent, metrics = update(config, agent, model, gather_batch(context.data, buffer, indices), indices.key)
        return agent, stack_metrics(metrics)

    agent, update_metrics = lax.scan(step, state.agent, batches, unroll=get_scan_unroll(config.width))
    metrics |= aggregate_metrics(update_metrics, context.max_reward, config.gamma)
    if config.diagnostics:
        indices = jax.tree.map(lambda x: x[-1], batches)
        metrics |= compute_critic_diagnostics(agent, gather_batch(context.data, buffer, indices))
    return State(agent, buffer, key), metrics


def train(config: Config, dataset: Source | None = None) -> list[Result]:
    """Train, or resume, the run that `config` describes. `dataset` replaces `config.dataset`, and may be arrays."""
    config = apply_stored_preset(config, __file__)
    source = config.dataset if dataset is None else dataset
    task, data = load_dataset(config.env, source, config.termination, config.point2d)
    context = make_rollout_context(task, data, make_normalizer(config, data), config.real_ratio)
    with open_actor_critic_run(config, __file__, init, context, data) as run:
        models = fit_dynamics_models(run, make_model_trainer(config, task), context)
        return run.train(epoch, context, models)


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
