"""RAMBO: offline MBPO whose dynamics model keeps training, adversarially, to lower the policy's value.

    L_model = L_likelihood + λ E[A(s, a, r, s′) log p(s′, r | s, a)],  A = r + γ Q(s′, π(s′)) − Q(s, a)

This is the method of Rigter, Lacerda and Hawes (2022). It needs a model to perturb, so it has no true dynamics.

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
import math
from functools import partial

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
    Normalizer,
    Params,
    ReluTrunk,
    RolloutContext,
    RolloutState,
    StackedMetrics,
    State,
    StepOutput,
    TrainState,
    add_rollouts,
    aggregate_metrics,
    compute_critic_diagnostics,
    gather_batch,
    get_scan_unroll,
    make_lr_schedule,
    make_rollout_buffer,
    pretrain_actor,
    sample_epoch_batches,
    stack_metrics,
    update_actor,
    update_alpha,
    update_critics,
)
from edge_of_reach.envs import Dataset, Source, Task, load_dataset
from edge_of_reach.training import (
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
    open_actor_critic_run,
    run_cli,
    with_presets,
)

Model = EnsembleDynamics

# OfflineRL-Kit's.
PRESETS: dict[str, Preset] = {
    "halfcheetah-medium": dict(rollout_length=5, adversarial_weight=3e-4),
    "halfcheetah-medium-replay": dict(rollout_length=5, adversarial_weight=3e-4),
    "halfcheetah-medium-expert": dict(rollout_length=5, adversarial_weight=0.0),
    "hopper-medium": dict(rollout_length=5, adversarial_weight=3e-4),
    "hopper-medium-replay": dict(rollout_length=5, adversarial_weight=3e-4),
    "hopper-medium-expert": dict(rollout_length=5, adversarial_weight=0.0),
    "walker2d-medium": dict(rollout_length=5, adversarial_weight=0.0),
    "walker2d-medium-replay": dict(rollout_length=5, adversarial_weight=0.0),
    "walker2d-medium-expert": dict(rollout_length=2, adversarial_weight=3e-4),
}


def get_preset(env: str) -> Preset:
    model = dataclasses.replace(OFFLINE_RL_KIT_MODEL, learning_rate=3e-4, holdout=0.1, patience=10, logvar_weight=0.001)
    return get_dataset_preset(env, PRESETS, locomotion=dict(obs_limit=100.0, model=model))


@with_presets(get_preset)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env`, and otherwise from the defaults here."""

    env: str = "hopper-medium"  # A D4RL name (walker2d-medium-expert), a Minari or Gymnasium id, or none.
    epochs: PositiveInt = 2000  # Number of epochs. A larger value extends a finished run.
    dataset: str | None = None  # File or Minari directory to train on. --env still selects simulator and preset.
    termination: str | None = None  # Termination function of your own task: file.py:function, or never.
    normalize: bool = False  # Scale observations, rewards and model targets. Preset outside the paper's tasks.
    batch_size: PositiveInt = 256  # Transitions per update.

    rollouts_per_epoch: PositiveInt = 200_000  # Number of rollouts per epoch.
    rollout_rounds: PositiveInt = 4  # An epoch alternates rollouts and updates this many times.
    rollout_length: PositiveInt = 5  # k: steps per rollout.
    retain_epochs: PositiveInt = 5  # Buffer capacity, in epochs of rollouts.
    real_ratio: Static[Fraction] = 0.5  # r: fraction of a batch from the dataset.
    obs_limit: Static[PositiveFloat] | None = None  # A rollout terminates where any |observation| reaches this value.
    adversarial_weight: Static[NonNegativeFloat] = 3e-4  # λ: weight of the model's adversarial loss.
    adversarial_lr: NonNegativeFloat = 3e-4  # The model's learning rate after its initial fit.
    model_updates_per_epoch: PositiveInt = 1000  # Gradient steps of the model at the end of each epoch.

    num_critics: PositiveInt = 2  # N: number of critics.
    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 2  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 1e-4  # Actor learning rate.
    pretrain_epochs: NonNegativeInt = (
        50  # Passes of behavior cloning over the dataset, at the start of the first epoch.
    )
    pretrain_lr: NonNegativeFloat = 1e-4  # Their learning rate.
    critic_lr: NonNegativeFloat = 3e-4  # Critic learning rate.
    alpha_lr: NonNegativeFloat = 1e-4  # Learning rate of the temperature α.
    max_alpha: PositiveFloat | None = 1.0  # Upper limit on α.
    slow_from_epoch: PositiveInt | None = None  # Divide the actor and critic learning rates by 10 after this epoch.
    gamma: Discount = 0.99  # γ: discount factor.
    tau: Fraction = 0.005  # τ: Polyak averaging coefficient of the target critics.

    model: ModelConfig = ModelConfig()

    def __post_init__(self) -> None:
        if self.env == "point2d" or self.real_ratio == 1:
            raise UserError(
                "RAMBO needs rollouts in a learned model, which --env=point2d and --real-ratio=1 do not have."
            )
        if self.updates_per_epoch % self.rollout_rounds or self.rollouts_per_epoch % self.rollout_rounds:
            raise UserError("--updates-per-epoch and --rollouts-per-epoch must be multiples of --rollout-rounds.")


def make_normalizer(config: Config, data: Dataset | None) -> Normalizer:
    """Everything in `epoch` sees observations and rewards through it. Observations are always standardized."""
    assert data
    normalizer = Normalizer.fit(data.transitions)
    return normalizer if config.normalize else normalizer._replace(obs_std=normalizer.obs_std + 1e-3, reward_scale=1.0)


def make_model_trainer(config: Config, task: Task) -> EnsembleTrainer:
    return EnsembleTrainer(config.model, config.normalize, fit_terminal_rewards=not task.is_paper_task)


def init(config: Config, task: Task, key: Array) -> State:
    actor_lr = make_lr_schedule(config.actor_lr, config.updates_per_epoch, config.slow_from_epoch)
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
    # The state holds the change of the fitted model's weights, which starts at zero.
    change = make_model_trainer(config, task).make_zero_weights(task.obs_size, task.action_size)
    agent = agent.replace(
        extra={"model": TrainState.create(apply_fn=None, params=change, tx=optax.adam(config.adversarial_lr))}
    )
    capacity = config.retain_epochs * config.rollouts_per_epoch * config.rollout_length
    return State(agent, make_rollout_buffer(task, capacity), jax.random.fold_in(key, 2))


def get_current_model(agent: Agent, fitted_model: Model, change: Params = None) -> Model:
    """The fitted model after the adversarial updates so far. `load_run` calls this too."""
    return fitted_model.add_to_weights(agent.extra["model"].params if change is None else change)


def rollout_step(
    config: Config, context: RolloutContext, model: Model, key: Array, state: RolloutState, action: Array
) -> StepOutput:
    """One step of a random elite, with no penalty."""
    output = model.sample(key, state.obs, action)
    return output._replace(terminal=context.exceeds_limit(output.obs, config.obs_limit))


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
    """Regress sampled actions."""
    return jnp.mean((agent.act(batch.obs, batch.noise, params)[0] - batch.action) ** 2)


def update(config: Config, agent: Agent, model: Model, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """Critics and targets, the actor, then the temperature, as in OfflineRL-Kit."""
    actor_key, critic_key = jax.random.split(key)
    loss_fn = partial(critic_loss, config, agent, model, batch, critic_key)
    agent, critic_metrics = update_critics(agent, loss_fn, config.tau)
    agent, actor_metrics = update_actor(agent, partial(actor_loss, config, agent, model, batch, actor_key))
    agent, alpha_metrics = update_alpha(agent, actor_metrics["entropy"], config.max_alpha)
    return agent, alpha_metrics | actor_metrics | critic_metrics


def adversarial_loss(
    config: Config, context: RolloutContext, agent: Agent, model: Model, key: Array, obs: Array
) -> tuple[Array, Array]:
    """The score-function loss whose gradient lowers the value of one step from `obs`, and the next observations."""
    action_key, step_key = jax.random.split(key)
    action, _ = agent.act(obs, jax.random.normal(action_key, (len(obs), context.task.action_size)))
    mean, std = model.select_elites().predict(obs, action)
    next_obs, reward, *_ = lax.stop_gradient(model.sample(step_key, obs, action, (mean, std)))
    sample = jnp.concatenate([next_obs - obs, reward[:, None]], axis=1)
    log_probs = jax.scipy.stats.norm.logpdf(sample, mean, std).sum(axis=-1)
    log_prob = jax.nn.logsumexp(log_probs, axis=0) - math.log(model.num_elites)  # of the elites' mixture

    terminal = context.is_terminal(next_obs) | context.exceeds_limit(next_obs, config.obs_limit)
    next_q = agent.critics.min_q(agent.critic.params, next_obs, agent.act(next_obs, jnp.zeros_like(action))[0])
    advantage = reward + config.gamma * (1 - terminal) * next_q - agent.critics.min_q(agent.critic.params, obs, action)
    advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-6)
    return config.adversarial_weight * jnp.mean(log_prob * advantage), next_obs


def update_model(
    config: Config, context: RolloutContext, agent: Agent, fitted_model: Model, key: Array, obs: Array, index: Array
) -> tuple[Agent, Array, Metrics]:
    """One gradient step on a rollout step from `obs` and the real transitions `index`. It also returns s′."""

    def model_loss(change: Params) -> tuple[Array, tuple[Array, Metrics]]:
        model, trainer = get_current_model(agent, fitted_model, change), make_model_trainer(config, context.task)
        likelihood_loss = trainer.compute_model_loss(model, context.data, context.has_next_obs, index)
        value_loss, next_obs = jnp.zeros(()), obs
        if config.adversarial_weight:
            value_loss, next_obs = adversarial_loss(config, context, agent, model, key, obs)
        metrics = {"model_likelihood_loss": likelihood_loss, "model_adversarial_loss": value_loss}
        return likelihood_loss + value_loss, (next_obs, metrics)

    train_state, (next_obs, metrics) = agent.extra["model"].minimize(model_loss)
    return agent.replace(extra=agent.extra | {"model": train_state}), next_obs, metrics


def run_round(config: Config, context: RolloutContext, model: Model, state: State, key: Array) -> tuple[State, Metrics]:
    """One round's share of an epoch's rollouts, then of its updates."""
    rollout_key, batch_key = jax.random.split(key)
    num_rollouts, num_updates = (
        count // config.rollout_rounds for count in (config.rollouts_per_epoch, config.updates_per_epoch)
    )
    step_fn = partial(rollout_step, config, context, model)
    buffer, metrics = add_rollouts(rollout_key, context, state, step_fn, num_rollouts, config.rollout_length)
    batches = sample_epoch_batches(batch_key, context.data, buffer, num_updates, config.batch_size, config.real_ratio)

    def step(agent: Agent, indices: BatchIndices) -> tuple[Agent, StackedMetrics]:
        agent, metrics = update(config, agent, model, gather_batch(context.data, buffer, indices), indices.key)
        return agent, stack_metrics(metrics)

    agent, update_metrics = lax.scan(step, state.agent, batches, unroll=get_scan_unroll(config.width))
    metrics |= aggregate_metrics(update_metrics, context.max_reward, config.gamma)
    if config.diagnostics:
        indices = jax.tree.map(lambda x: x[-1], batches)
        metrics |= compute_critic_diagnostics(agent, gather_batch(context.data, buffer, indices))
    return State(agent, buffer, state.key), metrics


def train_model(
    config: Config, context: RolloutContext, agent: Agent, fitted_model: Model, key: Array
) -> tuple[Agent, Metrics]:
    """Update the model along rollouts that restart from the dataset every k steps, and run on past terminal states."""
    assert context.data
    index_key, step_key = jax.random.split(key)
    num_updates, data_obs = config.model_updates_per_epoch, context.data.obs
    indices = jax.random.randint(index_key, (2, num_updates, config.model.batch_size), 0, len(data_obs))

    def step(carry: tuple[Agent, Array], inputs: tuple) -> tuple[tuple[Agent, Array], Metrics]:
        (agent, obs), (is_start, key, start_index, index) = carry, inputs
        obs = jnp.where(is_start, data_obs[start_index], obs)
        agent, obs, metrics = update_model(config, context, agent, fitted_model, key, obs, index)
        return (agent, obs), metrics

    inputs = jnp.arange(num_updates) % config.rollout_length == 0, jax.random.split(step_key, num_updates), *indices
    (agent, _), metrics = lax.scan(step, (agent, data_obs[indices[0, 0]]), inputs)
    return agent, jax.tree.map(jnp.mean, metrics)


def epoch(config: Config, state: State, context: RolloutContext, fitted_model: Model) -> tuple[State, Metrics]:
    """Rounds of rollouts and updates, then the model's updates. It is pure, so it is jitted as a whole and vmapped."""
    key, pretrain_key, round_key, model_key = jax.random.split(state.key, 4)
    optimizer = optax.adam(config.pretrain_lr)
    agent = pretrain_actor(
        pretrain_key, state.agent, context.data, bc_loss, optimizer, config.pretrain_epochs, config.batch_size
    )
    round_fn = partial(run_round, config, context, get_current_model(agent, fitted_model))
    state, rounds = lax.scan(
        round_fn, State(agent, state.buffer, key), jax.random.split(round_key, config.rollout_rounds)
    )
    metrics = {name: values.sum() if name.endswith("_rows") else values.mean() for name, values in rounds.items()}
    agent, model_metrics = train_model(config, context, state.agent, fitted_model, model_key)
    return state._replace(agent=agent), metrics | model_metrics


def train(config: Config, dataset: Source | None = None) -> list[Result]:
    """Train, or resume, the run that `config` describes. `dataset` replaces `config.dataset`, and may be arrays."""
    config = apply_stored_preset(config, __file__)
    source = config.dataset if dataset is None else dataset
    task, data = load_dataset(config.env, source, config.termination)
    context = make_rollout_context(task, data, make_normalizer(config, data), config.real_ratio)
    with open_actor_critic_run(config, __file__, init, context, data) as run:
        models = fit_dynamics_models(run, make_model_trainer(config, task), context)
        return run.train(epoch, context, models)


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
