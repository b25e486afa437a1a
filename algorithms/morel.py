"""MOReL: offline MBPO with long rollouts that halt, with a penalty, where the elites disagree.

    max_{i,j} ‖μ_i(s, a) − μ_j(s, a)‖₂ > threshold  ⇒  r = min reward − κ, and the step is terminal

This is the pessimistic MDP of Kidambi et al. (2020), solved with SAC as in OfflineRL-Kit. The threshold is calibrated
on the dataset. True dynamics never halt.

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach import UserError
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
    map_in_chunks,
    map_where,
    pretrain_actor,
    sample_epoch_batches,
    stack_metrics,
    update_actor,
    update_alpha,
    update_critics,
)
from edge_of_reach.envs import Dataset, Point2D, Source, Task, load_dataset
from edge_of_reach.training import (
    POINT2D_PRESET,
    Discount,
    Fraction,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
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
    map_seeds,
    open_actor_critic_run,
    run_cli,
    with_presets,
)


class CalibratedModel(NamedTuple):
    elites: EnsembleDynamics
    data_discrepancy: Array  # [N], of each of the dataset's transitions


Model = CalibratedModel | None  # None: rollouts use the true dynamics, or there are none

# OfflineRL-Kit's.
FIXED_ALPHA = dict(initial_alpha=0.2, alpha_lr=0.0)
PRESETS: dict[str, Preset] = {
    "halfcheetah-medium": dict(threshold_mode="std", threshold_coef=3.0, halt_penalty=10.0),
    "halfcheetah-medium-replay": dict(threshold_mode="max", threshold_coef=0.3, halt_penalty=50.0),
    "halfcheetah-medium-expert": dict(threshold_mode="max", threshold_coef=0.3, halt_penalty=50.0),
    "hopper-medium": dict(threshold_mode="quantile", threshold_coef=0.998, halt_penalty=50.0, **FIXED_ALPHA),
    "hopper-medium-replay": dict(threshold_mode="max", threshold_coef=0.25, halt_penalty=50.0),
    "hopper-medium-expert": dict(threshold_mode="quantile", threshold_coef=0.995, halt_penalty=50.0, **FIXED_ALPHA),
    "walker2d-medium": dict(threshold_mode="quantile", threshold_coef=0.99, halt_penalty=30.0),
    "walker2d-medium-replay": dict(threshold_mode="std", threshold_coef=4.0, halt_penalty=10.0, real_ratio=0.05),
    "walker2d-medium-expert": dict(threshold_mode="max", threshold_coef=0.3, halt_penalty=30.0),
}


def get_preset(env: str) -> Preset:
    if env == "point2d":
        return POINT2D_PRESET | dict(dynamics="true", actor_decay_epochs=None, max_alpha=None)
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

    rollouts_per_epoch: PositiveInt = 1000  # Number of rollouts per epoch.
    rollout_length: PositiveInt = 500  # k: steps per rollout.
    retain_epochs: PositiveInt = 5  # Buffer capacity, in epochs of rollouts.
    real_ratio: Static[Fraction] = 0.5  # r: fraction of a batch from the dataset. At 1 there are no rollouts.
    dynamics: Literal["model", "true"] = "model"  # Roll out in the learned model, or in the simulator.
    obs_limit: Static[PositiveFloat] | None = None  # A rollout terminates where any |observation| reaches this value.
    threshold_mode: Literal["quantile", "max", "std"] = "quantile"  # A statistic of the dataset's discrepancies.
    threshold_coef: NonNegativeFloat = 0.995  # c: the quantile, or the factor in c × max or in μ + c σ.
    halt_penalty: NonNegativeFloat = 50.0  # κ: a halt's reward is this far below the lowest normalized reward.

    num_critics: PositiveInt = 2  # N: number of critics.
    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 2  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 1e-4  # Actor learning rate.
    actor_decay_epochs: PositiveInt | None = 3000  # Length of its cosine decay to 0, in epochs.
    pretrain_epochs: NonNegativeInt = 5  # Passes of behavior cloning over the dataset, at the start of the first epoch.
    pretrain_lr: NonNegativeFloat = 1e-4  # Their learning rate.
    critic_lr: NonNegativeFloat = 3e-4  # Critic learning rate.
    alpha_lr: NonNegativeFloat = 1e-4  # Learning rate of the temperature α.
    initial_alpha: PositiveFloat = 1.0  # Initial α. With --alpha-lr 0, it is fixed.
    max_alpha: PositiveFloat | None = 1.0  # Upper limit on α.
    slow_from_epoch: PositiveInt | None = None  # Divide the actor and critic learning rates by 10 after this epoch.
    gamma: Discount = 0.99  # γ: discount factor.
    tau: Fraction = 0.005  # τ: Polyak averaging coefficient of the target critics.

    model: ModelConfig = ModelConfig()
    point2d: Point2D = Point2D()

    def __post_init__(self) -> None:
        if self.env == "point2d" and self.dynamics == "model":
            raise UserError("--dynamics=model is not available when --env=point2d.")
        if self.threshold_mode == "quantile" and self.threshold_coef > 1:
            raise UserError(f"--threshold-coef={self.threshold_coef} cannot exceed 1 when --threshold-mode=quantile.")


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
        initial_alpha=config.initial_alpha,
    )
    capacity = config.retain_epochs * config.rollouts_per_epoch * config.rollout_length
    buffer = make_rollout_buffer(task, capacity) if config.real_ratio < 1 else None
    return State(agent, buffer, jax.random.fold_in(key, 2))


def compute_discrepancy(mean: Array) -> Array:
    """The largest distance [B] between two elites' next states, from their predictions [elites, B, O + 1]."""
    return jnp.linalg.norm(mean[:, None, :, :-1] - mean[None, :, :, :-1], axis=-1).max(axis=(0, 1))


def calibrate(context: RolloutContext, model: EnsembleDynamics) -> CalibratedModel:
    assert context.data
    elites, obs, action = model.select_elites(), context.data.obs, context.data.action
    discrepancy = map_in_chunks(lambda *x: compute_discrepancy(elites.predict(*x)[0]), obs, action, max_size=2**16)
    return CalibratedModel(elites, discrepancy)


def compute_halt_values(config: Config, context: RolloutContext, model: Model) -> tuple[Array, Array]:
    """The threshold on the discrepancy, and the reward of a halt."""
    if model is None or context.data is None:
        return jnp.array(jnp.inf), jnp.zeros(())
    discrepancy, coef = model.data_discrepancy, config.threshold_coef
    thresholds = {
        "quantile": jnp.quantile(discrepancy, coef),
        "max": coef * discrepancy.max(),
        "std": discrepancy.mean() + coef * discrepancy.std(),
    }
    return thresholds[config.threshold_mode], jnp.min(context.data.reward) - config.halt_penalty


def rollout_step(
    config: Config,
    context: RolloutContext,
    model: Model,
    threshold: Array,
    halt_reward: Array,
    key: Array,
    state: RolloutState,
    action: Array,
) -> StepOutput:
    """One step of a random elite, or a halt. The elites predict only for the rollouts that are running."""
    if model is None:
        output, is_halted = context.true_step(state, action), jnp.zeros_like(state.running)
    else:
        mean, std = map_where(state.running, model.elites.predict, state.obs, action, out_axis=1)
        output = model.elites.sample(key, state.obs, action, (mean, std))
        is_halted = ~(compute_discrepancy(mean) <= threshold)  # NaN halts too
    return output._replace(
        obs=jnp.where(is_halted[:, None], state.obs, output.obs),
        reward=jnp.where(is_halted, halt_reward, output.reward),
        terminal=is_halted | context.exceeds_limit(output.obs, config.obs_limit),
        metrics={"halt_fraction": is_halted},
    )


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
    metrics = {"actor_loss": loss, "actor_q_loss": q_loss, "actor_entropy_loss": entropy_loss}
    return loss, metrics | {"entropy": -log_prob.mean()}


def bc_loss(agent: Agent, batch: Batch, params: Params) -> Array:
    """Regress the mean action, which leaves the policy's standard deviation large."""
    return jnp.mean((agent.act(batch.obs, jnp.zeros_like(batch.noise), params)[0] - batch.action) ** 2)


def update(config: Config, agent: Agent, model: Model, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """Critics and targets, the actor, then the temperature, as in OfflineRL-Kit."""
    actor_key, critic_key = jax.random.split(key)
    loss_fn = partial(critic_loss, config, agent, model, batch, critic_key)
    agent, critic_metrics = update_critics(agent, loss_fn, config.tau)
    agent, actor_metrics = update_actor(agent, partial(actor_loss, config, agent, model, batch, actor_key))
    agent, alpha_metrics = update_alpha(agent, actor_metrics["entropy"], config.max_alpha)
    return agent, alpha_metrics | actor_metrics | critic_metrics


def epoch(config: Config, state: State, context: RolloutContext, model: Model) -> tuple[State, Metrics]:
    """Rollouts, then updates. It is pure, so it is jitted as a whole and vmapped over seeds and hyperparameters."""
    key, pretrain_key, rollout_key, batch_key = jax.random.split(state.key, 4)
    optimizer = optax.adam(config.pretrain_lr)
    agent = pretrain_actor(
        pretrain_key, state.agent, context.data, bc_loss, optimizer, config.pretrain_epochs, config.batch_size
    )
    state = state._replace(agent=agent)
    step_fn = partial(rollout_step, config, context, model, *compute_halt_values(config, context, model))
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
    true_dynamics = config.dynamics == "true"
    task, data = load_dataset(config.env, source, config.termination, config.point2d, states=true_dynamics)
    context = make_rollout_context(task, data, make_normalizer(config, data), config.real_ratio, true_dynamics)
    with open_actor_critic_run(config, __file__, init, context, data) as run:
        models = fit_dynamics_models(run, make_model_trainer(config, task), context)
        return run.train(epoch, context, map_seeds(calibrate, context, models))


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
