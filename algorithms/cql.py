"""CQL: SAC on the dataset alone, with a penalty that lowers Q on sampled actions and raises it on the dataset's.

    L = (Q − y)² + β (log ∫ exp Q(s, a′) da′ − Q(s, a))

This is Conservative Q-Learning, by Kumar et al. (2020).

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach.common import (
    Actor,
    Agent,
    Batch,
    BatchIndices,
    Critics,
    Metrics,
    Normalizer,
    Params,
    ReluTrunk,
    RolloutContext,
    StackedMetrics,
    State,
    aggregate_metrics,
    average_terms,
    compute_critic_diagnostics,
    gather_batch,
    get_scan_unroll,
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
    PositiveFloat,
    PositiveInt,
    Preset,
    Result,
    RunConfig,
    apply_stored_preset,
    get_dataset_preset,
    make_rollout_context,
    open_actor_critic_run,
    run_cli,
    with_presets,
)


def get_preset(env: str) -> Preset:
    """OfflineRL-Kit uses the defaults below on every dataset."""
    return get_dataset_preset(env, {})


@with_presets(get_preset)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env`, and otherwise from the defaults here."""

    env: str = "hopper-medium"  # A D4RL name (walker2d-medium-expert), a Minari or Gymnasium id, point2d, or none.
    dataset: str | None = None  # File or Minari directory to train on. --env still selects simulator and preset.
    normalize: bool = False  # Scale observations and rewards. Preset outside the paper's tasks.
    batch_size: PositiveInt = 256  # Transitions per update.

    num_critics: PositiveInt = 2  # N: number of critics.
    cql_weight: NonNegativeFloat = 5.0  # β: weight of the conservative loss.
    cql_temperature: PositiveFloat = 1.0  # Temperature of its log-sum-exp.
    num_samples: PositiveInt = 10  # Actions that it samples from each of its three proposals.
    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 3  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 1e-4  # Actor learning rate.
    critic_lr: NonNegativeFloat = 3e-4  # Critic learning rate.
    alpha_lr: NonNegativeFloat = 1e-4  # Learning rate of the temperature α.
    gamma: Discount = 0.99  # γ: discount factor.
    tau: Fraction = 0.005  # τ: Polyak averaging coefficient of the target critics.


def make_normalizer(config: Config, data: Dataset | None) -> Normalizer:
    """Everything in `epoch` sees observations and rewards through it. The paper uses the identity."""
    return Normalizer.fit(data.transitions) if data and config.normalize else Normalizer()


def init(config: Config, task: Task, key: Array) -> State:
    agent = Agent.create(
        key,
        task,
        actor=Actor(config.width, config.depth),
        critics=Critics(ReluTrunk(config.width, config.depth), config.num_critics),
        actor_optimizer=optax.adam(config.actor_lr),
        critic_optimizer=optax.adam(config.critic_lr),
        alpha_optimizer=optax.adam(config.alpha_lr),
        target_entropy=-task.action_size,
    )
    return State(agent, None, jax.random.fold_in(key, 2))


def bellman_target(config: Config, agent: Agent, batch: Batch) -> Array:
    """With no entropy term."""
    action, _ = agent.act(batch.next_obs, batch.next_noise)
    value = agent.critics.min_q(agent.target_params, batch.next_obs, action)
    return batch.reward + config.gamma * (1 - batch.terminal) * value


def compute_soft_maximum(config: Config, agent: Agent, batch: Batch, key: Array, params: Params) -> Array:
    """An importance-sampled estimate of log ∫ exp Q(s, a) da, averaged over states and summed over critics.

    Actions come from the policy at s, from the policy at s′, and uniformly. As in OfflineRL-Kit, to which the presets
    were tuned, each log-sum-exp has one action of each kind, and `num_samples` of them are averaged.
    """
    noise_key, uniform_key = jax.random.split(key)
    shape, temperature = (config.num_samples, *batch.action.shape), config.cql_temperature
    noise, next_noise = jax.random.normal(noise_key, (2, *shape))
    uniform_action = jax.random.uniform(uniform_key, shape, minval=-1, maxval=1)
    proposals = [
        jax.vmap(partial(agent.act, batch.obs))(noise),
        jax.vmap(partial(agent.act, batch.next_obs))(next_noise),
        (uniform_action, jnp.full(shape[:2], shape[2] * math.log(0.5))),
    ]
    action, log_prob = (jnp.stack(parts, axis=1) for parts in zip(*proposals, strict=True))  # [samples, 3, B, ...]

    def compute_sample(params: Params, action: Array, log_prob: Array) -> Array:
        q = agent.critics.q(params, jnp.tile(batch.obs, (3, 1)), jnp.concatenate(action))
        log_weights = q.reshape(len(q), 3, -1) - log_prob
        return temperature * jax.nn.logsumexp(log_weights / temperature, axis=1).mean(axis=1).sum()

    return average_terms(compute_sample, params, action, log_prob)


def critic_loss(config: Config, agent: Agent, batch: Batch, key: Array, params: Params) -> tuple[Array, Metrics]:
    q = agent.critics.q(params, batch.obs, batch.action)  # [N, B]
    td_loss = jnp.mean((q - bellman_target(config, agent, batch)) ** 2, axis=1).sum()
    data_q = q.mean(axis=1).sum()
    cql_loss = config.cql_weight * (compute_soft_maximum(config, agent, batch, key, params) - data_q)
    loss = td_loss + cql_loss
    return loss, {"critic_loss": loss, "td_loss": td_loss, "cql_loss": cql_loss, "q_mean": q.mean()}


def actor_loss(config: Config, agent: Agent, batch: Batch, key: Array, params: Params) -> tuple[Array, Metrics]:
    action, log_prob = agent.act(batch.obs, batch.noise, params)
    q_loss = -agent.critics.min_q(agent.critic.params, batch.obs, action).mean()
    entropy_loss = agent.alpha * log_prob.mean()
    loss = q_loss + entropy_loss
    metrics = {"actor_loss": loss, "actor_q_loss": q_loss, "actor_entropy_loss": entropy_loss}
    return loss, metrics | {"entropy": -log_prob.mean()}


def update(config: Config, agent: Agent, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """The actor, the temperature, then critics and targets, as in OfflineRL-Kit."""
    actor_key, critic_key = jax.random.split(key)
    agent, actor_metrics = update_actor(agent, partial(actor_loss, config, agent, batch, actor_key))
    agent, alpha_metrics = update_alpha(agent, actor_metrics["entropy"])
    loss_fn = partial(critic_loss, config, agent, batch, critic_key)
    agent, critic_metrics = update_critics(agent, loss_fn, config.tau)
    return agent, alpha_metrics | actor_metrics | critic_metrics


def epoch(config: Config, state: State, context: RolloutContext, _: None) -> tuple[State, Metrics]:
    """One scan of updates. It is pure, so it is jitted as a whole and vmapped over seeds and hyperparameters."""
    key, batch_key = jax.random.split(state.key)
    batches = sample_epoch_batches(batch_key, context.data, None, config.updates_per_epoch, config.batch_size, 1.0)

    def step(agent: Agent, indices: BatchIndices) -> tuple[Agent, StackedMetrics]:
        agent, metrics = update(config, agent, gather_batch(context.data, None, indices), indices.key)
        return agent, stack_metrics(metrics)

    agent, update_metrics = lax.scan(step, state.agent, batches, unroll=get_scan_unroll(config.width))
    metrics = aggregate_metrics(update_metrics, context.max_reward, config.gamma)
    if config.diagnostics:
        indices = jax.tree.map(lambda x: x[-1], batches)
        metrics |= compute_critic_diagnostics(agent, gather_batch(context.data, None, indices))
    return State(agent, None, key), metrics


def train(config: Config, dataset: Source | None = None) -> list[Result]:
    """Train, or resume, the run that `config` describes. `dataset` replaces `config.dataset`, and may be arrays."""
    config = apply_stored_preset(config, __file__)
    task, data = load_dataset(config.env, config.dataset if dataset is None else dataset)
    context = make_rollout_context(task, data, make_normalizer(config, data), real_ratio=1.0)
    with open_actor_critic_run(config, __file__, init, context, data) as run:
        return run.train(epoch, context)


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
