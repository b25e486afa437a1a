"""Behavior cloning: regression of a deterministic policy on the dataset's actions.

    L = (π(s) − a)²

It ignores rewards, so it shows what imitating the data scores.

A copy of this file runs anywhere once the package is installed: `pip install path/to/edge-of-reach`.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from edge_of_reach import UserError
from edge_of_reach.common import (
    Actor,
    ActorAgent,
    Batch,
    BatchIndices,
    Metrics,
    Normalizer,
    Params,
    RolloutContext,
    TrainState,
    gather_batch,
    get_scan_unroll,
    sample_epoch_batches,
    update_actor,
)
from edge_of_reach.envs import Dataset, Source, Task, load_dataset
from edge_of_reach.training import (
    EpisodeCount,
    LayerCount,
    NonNegativeFloat,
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
    epochs: PositiveInt = 200  # Number of epochs. A larger value extends a finished run.
    eval_episodes: EpisodeCount = 20  # Episodes per evaluation.
    dataset: str | None = None  # File or Minari directory to train on. --env still selects simulator and preset.
    normalize: bool = False  # Standardize observations. Preset outside the paper's tasks.
    batch_size: PositiveInt = 256  # Transitions per update.

    width: PositiveInt = 256  # Hidden layer size.
    depth: LayerCount = 2  # Number of hidden layers.
    actor_lr: NonNegativeFloat = 3e-4  # Actor learning rate.

    def __post_init__(self) -> None:
        if self.diagnostics:
            raise UserError("--diagnostics describes critics, and behavior cloning has none.")


class State(NamedTuple):
    agent: ActorAgent
    key: Array


def make_normalizer(config: Config, data: Dataset | None) -> Normalizer:
    """Everything in `epoch` sees observations through it. The paper uses the identity."""
    return Normalizer.fit(data.transitions) if data and config.normalize else Normalizer()


def init(config: Config, task: Task, key: Array) -> State:
    actor = Actor(config.width, config.depth)
    params = actor.init(key, jnp.zeros(task.obs_size), jnp.zeros(task.action_size))["params"]
    params["log_std"]["bias"] -= 5  # it is never trained, and sampling should stay at the mean action
    train_state = TrainState.create(apply_fn=actor.apply, params=params, tx=optax.adam(config.actor_lr))
    return State(ActorAgent(train_state), jax.random.fold_in(key, 2))


def actor_loss(config: Config, agent: ActorAgent, batch: Batch, key: Array, params: Params) -> tuple[Array, Metrics]:
    action, _ = agent.act(batch.obs, jnp.zeros_like(batch.action), params)
    loss = jnp.mean((action - batch.action) ** 2)
    return loss, {"actor_loss": loss}


def update(config: Config, agent: ActorAgent, batch: Batch, key: Array) -> tuple[ActorAgent, Metrics]:
    return update_actor(agent, partial(actor_loss, config, agent, batch, key))


def epoch(config: Config, state: State, context: RolloutContext, _: None) -> tuple[State, Metrics]:
    """One scan of updates. It is pure, so it is jitted as a whole and vmapped over seeds and hyperparameters."""
    key, batch_key = jax.random.split(state.key)
    batches = sample_epoch_batches(batch_key, context.data, None, config.updates_per_epoch, config.batch_size, 1.0)

    def step(agent: ActorAgent, indices: BatchIndices) -> tuple[ActorAgent, Metrics]:
        return update(config, agent, gather_batch(context.data, None, indices), indices.key)

    agent, metrics = lax.scan(step, state.agent, batches, unroll=get_scan_unroll(config.width))
    return State(agent, key), jax.tree.map(jnp.mean, metrics)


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
