"""EDAC: SAC on the dataset alone, with the minimum over many critics whose action gradients are kept diverse.

    y = r + γ (1 − terminal) (min_n Q̄_n(s′, a′) − α log π(a′|s′))

This is the Ensemble-Diversified Actor-Critic of An et al. (2021). RAVL is this update on model rollouts.

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach import UserError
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
    compute_critic_diagnostics,
    gather_batch,
    get_scan_unroll,
    l2_normalize,
    sample_epoch_batches,
    stack_metrics,
    update_actor,
    update_critics,
    update_temperature,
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

# OfflineRL-Kit's.
PRESETS: dict[str, Preset] = {
    "halfcheetah-medium": dict(num_critics=10, eta=1.0),
    "halfcheetah-medium-replay": dict(num_critics=10, eta=1.0),
    "halfcheetah-medium-expert": dict(num_critics=10, eta=5.0),
    "hopper-medium": dict(num_critics=50, eta=1.0),
    "hopper-medium-replay": dict(num_critics=50, eta=1.0),
    "hopper-medium-expert": dict(num_critics=50, eta=1.0),
    "walker2d-medium": dict(num_critics=10, eta=1.0),
    "walker2d-medium-replay": dict(num_critics=10, eta=1.0),
    "walker2d-medium-expert": dict(num_critics=10, eta=5.0),
}


def get_preset(env: str) -> Preset:
    return get_dataset_preset(env, PRESETS)


@with_presets(get_preset)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env`, and otherwise from the defaults here."""

    env: str = "hopper-medium"  # A D4RL name (walker2d-medium-expert), a Minari or Gymnasium id, point2d, or none.
    epochs: PositiveInt = 3000  # Number of epochs. A larger value extends a finished run.
    dataset: str | None = None  # File or Minari directory to train on. --env still selects simulator and preset.
    normalize: bool = False  # Scale observations and rewards. Preset outside the paper's tasks.
    batch_size: PositiveInt = 256  # Transitions per update.

    num_critics: PositiveInt = 10  # N: number of critics.
    eta: NonNegativeFloat = 1.0  # η: weight of the critics' diversity loss.
    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 3  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 1e-4  # Actor learning rate.
    critic_lr: NonNegativeFloat = 3e-4  # Critic learning rate.
    alpha_lr: NonNegativeFloat = 1e-4  # Learning rate of the temperature α.
    max_alpha: PositiveFloat | None = 1.0  # Upper limit on α.
    gamma: Discount = 0.99  # γ: discount factor.
    tau: Fraction = 0.005  # τ: Polyak averaging coefficient of the target critics.

    def __post_init__(self) -> None:
        if self.eta > 0 and self.num_critics == 1:
            raise UserError("The diversity loss compares critics. Use --num-critics 2 or more, or --eta 0.")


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
    action, log_prob = agent.act(batch.next_obs, batch.next_noise)
    value = agent.critics.min_q(agent.target_params, batch.next_obs, action) - agent.alpha * log_prob
    return batch.reward + config.gamma * (1 - batch.terminal) * value


def compute_diversity(action_grad: Array) -> Array:
    """The mean of Σ_{i≠j} ⟨ĝ_i, ĝ_j⟩ / (N − 1), from ∇_a Q [N, B, A]. The sum equals ‖Σ ĝ‖² − Σ ‖ĝ‖²."""
    g = l2_normalize(action_grad)
    return jnp.sum(g.sum(axis=0) ** 2 - (g**2).sum(axis=0), axis=-1).mean() / max(len(g) - 1, 1)


def critic_loss(config: Config, agent: Agent, batch: Batch, key: Array, params: Params) -> tuple[Array, Metrics]:
    q, action_grad = agent.critics.q_and_action_grad(params, batch.obs, batch.action)  # [N, B], [N, B, A]
    td_loss = jnp.mean((q - bellman_target(config, agent, batch)) ** 2, axis=1).sum()
    diversity_loss = config.eta * compute_diversity(action_grad)
    loss = td_loss + diversity_loss
    return loss, {"critic_loss": loss, "td_loss": td_loss, "diversity_loss": diversity_loss, "q_mean": q.mean()}


def actor_loss(config: Config, agent: Agent, batch: Batch, key: Array, params: Params) -> tuple[Array, Metrics]:
    action, log_prob = agent.act(batch.obs, batch.noise, params)
    q_loss = -agent.critics.min_q(agent.critic.params, batch.obs, action).mean()
    entropy_loss = agent.alpha * log_prob.mean()
    loss = q_loss + entropy_loss
    return loss, {"actor_loss": loss, "actor_q_loss": q_loss, "actor_entropy_loss": entropy_loss}


def update(config: Config, agent: Agent, batch: Batch, key: Array) -> tuple[Agent, Metrics]:
    """Temperature, actor, critics and targets, each using the result of the previous step."""
    actor_key, critic_key = jax.random.split(key)
    agent, alpha_metrics = update_temperature(agent, batch.obs, batch.noise, config.max_alpha)
    agent, actor_metrics = update_actor(agent, partial(actor_loss, config, agent, batch, actor_key))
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
