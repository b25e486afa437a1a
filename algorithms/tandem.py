"""Tandem learning: two Double-DQN agents train on the same minibatches, and only the active one acts.

    y = r + γ (1 − terminal) Q̄(s′, argmax_a Q(s′, a))

They differ only in their initial weights. The passive agent never tries the actions that it alone
overrates, so it never corrects them (Ostrovski, Castro and Dabney 2021).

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
    Buffer,
    Metrics,
    Params,
    QNetwork,
    TrainState,
    allocate_buffer,
    compute_feature_dot,
    compute_feature_metrics,
    insert_transitions,
    sample_transitions,
)
from edge_of_reach.envs import (
    Game,
    GameEpisodes,
    Transitions,
    compute_mean_return,
    make_game,
    start_episodes,
    step_episodes,
)
from edge_of_reach.training import (
    Discount,
    Fraction,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
    PolicyAdapter,
    PositiveInt,
    Preset,
    Result,
    Run,
    RunConfig,
    Static,
    apply_stored_preset,
    arrays_to_layers,
    layers_to_arrays,
    run_cli,
    with_presets,
)

MINATAR_PRESET: Preset = dict(epochs=100, width=128, batch_size=32, num_envs=4, buffer_size=100_000)


def get_preset(env: str) -> Preset:
    return {} if env.lower().startswith("cartpole") else MINATAR_PRESET


@with_presets(get_preset)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """Omitted values come from the preset of `env`, and otherwise from the defaults here."""

    env: str = "cartpole"  # cartpole, or a MinAtar game: asterix, breakout, freeway, seaquest, spaceinvaders.
    epochs: PositiveInt = 120  # Number of epochs. A larger value extends a finished run.
    batch_size: PositiveInt = 64  # Transitions per update.

    num_envs: PositiveInt = 1  # Number of parallel environments. Each takes one step per update.
    buffer_size: PositiveInt = 10_000  # Replay buffer capacity, in transitions.
    epsilon: Fraction = 0.01  # ε: final probability of a random action.
    exploration_updates: PositiveInt = 5000  # ε decays linearly from 1 over this many updates.

    width: PositiveInt = 64  # Hidden layer size.
    depth: LayerCount = 2  # Number of hidden layers.
    learning_rate: NonNegativeFloat = 2.5e-4  # Learning rate.
    gamma: Discount = 0.99  # γ: discount factor.
    target_period: PositiveInt = 250  # Updates between copies into the target networks.

    same_init: bool = False  # Give both agents the same initial parameters. They then stay identical.
    fork_update: NonNegativeInt | None = None  # At this update, copy the active agent to the passive, and freeze it.
    bootstrap: Literal["own", "values", "policy", "both"] = "own"  # What the passive target takes from the active.
    passive_updates: PositiveInt = 1  # Passive updates per active update. The extra ones sample their own batches.
    regression: bool = False  # Regress the passive agent on the active agent's values of all actions.
    shared_layers: NonNegativeInt = 0  # Number of the active agent's first layers that the passive agent uses.
    dr3_weight: Static[NonNegativeFloat] = 0.0  # c₀: weight of φ(s) · φ(s′) in the passive agent's loss.

    def __post_init__(self) -> None:
        if self.shared_layers > self.depth:
            raise UserError(f"--shared-layers cannot exceed --depth ({self.depth}).")
        if self.num_envs > self.buffer_size:
            raise UserError("--buffer-size must be at least --num-envs.")
        if self.regression and self.bootstrap != "own":
            raise UserError("--regression has no bootstrap. Leave out one of the two flags.")

    @property
    def game(self) -> Game:
        return make_game(self.env)

    @property
    def network(self) -> QNetwork:
        return QNetwork(self.width, self.depth, self.game.num_actions)


class Agent(NamedTuple):
    online: TrainState
    target_params: Params


class State(NamedTuple):
    active: Agent
    passive: Agent
    episodes: GameEpisodes
    buffer: Buffer
    num_updates: Array
    key: Array


def init(config: Config, key: Array) -> State:
    key, active_key, passive_key, game_key = jax.random.split(key, 4)
    episodes = start_episodes(config.game, game_key, config.num_envs)
    network, adam = config.network, optax.adam(config.learning_rate)  # shared: a fork needs equal pytree types

    def create_agent(key: Array) -> Agent:
        params = network.init(key, episodes.obs)["params"]
        return Agent(TrainState.create(apply_fn=network.apply, params=params, tx=adam), params)

    active, passive = create_agent(active_key), create_agent(active_key if config.same_init else passive_key)
    obs = episodes.obs[0]
    buffer = allocate_buffer(config.buffer_size, Transitions(obs, 0, 0.0, obs, False))
    return State(active, share_layers(config, active, passive), episodes, buffer, jnp.zeros((), int), key)


def compute_q(config: Config, params: Params, obs: Array) -> tuple[Array, Array]:
    """Q [B, actions] and the last hidden layer φ [B, H]."""
    return config.network.apply({"params": params}, obs)  # type: ignore[return-value]


def share_layers(config: Config, active: Agent, passive: Agent) -> Agent:
    shared_params = {str(layer): active.online.params[str(layer)] for layer in range(config.shared_layers)}
    return passive._replace(online=passive.online.replace(params=passive.online.params | shared_params))


def collect_step(config: Config, state: State, key: Array) -> State:
    """One ε-greedy step of the active agent in every episode."""
    choice_key, action_key, game_key = jax.random.split(key, 3)
    obs = state.episodes.obs
    epsilon = optax.linear_schedule(1, config.epsilon, config.exploration_updates)(state.num_updates)
    greedy = compute_q(config, state.active.online.params, obs)[0].argmax(axis=-1)
    random = jax.random.randint(action_key, greedy.shape, 0, config.game.num_actions)
    action = jnp.where(jax.random.uniform(choice_key, greedy.shape) < epsilon, random, greedy)
    episodes, step_output = step_episodes(config.game, game_key, state.episodes, action)
    buffer = insert_transitions(state.buffer, Transitions(obs, action, *step_output), jnp.ones(config.num_envs, bool))
    return state._replace(episodes=episodes, buffer=buffer)


def select_q(q: Array, action: Array) -> Array:
    return jnp.sum(q * jax.nn.one_hot(action, q.shape[-1]), axis=-1)


def bellman_target(config: Config, policy_agent: Agent, value_agent: Agent, batch: Transitions) -> Array:
    action = compute_q(config, policy_agent.online.params, batch.next_obs)[0].argmax(axis=-1)
    value = select_q(compute_q(config, value_agent.target_params, batch.next_obs)[0], action)
    return batch.reward + config.gamma * (1 - batch.terminal) * value


def td_loss(config: Config, target: Array, batch: Transitions, params: Params) -> tuple[Array, Metrics]:
    q = select_q(compute_q(config, params, batch.obs)[0], batch.action)
    loss = optax.squared_error(q, target).mean()
    return loss, {"loss": loss, "td_loss": loss, "q_mean": q.mean()}


def passive_loss(
    config: Config, active: Agent, passive: Agent, batch: Transitions, params: Params
) -> tuple[Array, Metrics]:
    policy_agent = active if config.bootstrap in ("policy", "both") else passive
    value_agent = active if config.bootstrap in ("values", "both") else passive
    loss, metrics = td_loss(config, bellman_target(config, policy_agent, value_agent, batch), batch, params)
    q, features = compute_q(config, params, batch.obs)
    if config.regression:
        loss = optax.squared_error(q, compute_q(config, active.online.params, batch.obs)[0]).mean()
        metrics["regression_loss"] = loss
    if config.dr3_weight:
        _, next_features = compute_q(config, params, batch.next_obs)
        metrics["dr3_loss"] = config.dr3_weight * compute_feature_dot(features, next_features, batch.terminal)
        loss += metrics["dr3_loss"]
    return loss, metrics | {"loss": loss}


def update(config: Config, state: State, key: Array) -> tuple[State, Metrics]:
    """A step in the game, then a gradient step for each agent on one shared batch."""
    collect_key, *batch_keys = jax.random.split(key, 1 + config.passive_updates)
    state = collect_step(config, state, collect_key)
    active, passive = state.active, state.passive
    batches = [sample_transitions(key, state.buffer, config.batch_size) for key in batch_keys]
    if config.fork_update is not None:
        passive = optax.tree.where(state.num_updates == config.fork_update, active, passive)

    for batch in batches[::-1]:
        online, passive_metrics = passive.online.minimize(partial(passive_loss, config, active, passive, batch))
        passive = share_layers(config, active, passive._replace(online=online))
    target = bellman_target(config, active, active, batch)
    online, metrics = active.online.minimize(partial(td_loss, config, target, batch))
    active = active._replace(online=online)

    def update_target(agent: Agent) -> Agent:
        is_due = (state.num_updates + 1) % config.target_period == 0
        return agent._replace(target_params=optax.tree.where(is_due, agent.online.params, agent.target_params))

    active = update_target(active)
    if config.fork_update is not None:
        active = optax.tree.where(state.num_updates < config.fork_update, active, state.active)
    passive = update_target(share_layers(config, active, passive))
    state = state._replace(active=active, passive=passive, num_updates=state.num_updates + 1)
    return state, metrics | {f"passive_{name}": value for name, value in passive_metrics.items()}


def epoch(config: Config, state: State, *_: None) -> tuple[State, Metrics]:
    """One scan of steps and updates. It is pure, so it is jitted and vmapped over seeds and hyperparameters."""
    key, scan_key, batch_key = jax.random.split(state.key, 3)
    keys = jax.random.split(scan_key, config.updates_per_epoch)
    state, metrics = lax.scan(partial(update, config), state._replace(key=key), keys)
    metrics = {name: series.mean() for name, series in metrics.items()}
    if config.diagnostics:
        batch = sample_transitions(batch_key, state.buffer, 256)
        for prefix, agent in (("", state.active), ("passive_", state.passive)):
            features, next_features = (
                compute_q(config, agent.online.params, obs)[1] for obs in (batch.obs, batch.next_obs)
            )
            metrics |= {
                prefix + name: x for name, x in compute_feature_metrics(features, next_features, batch.terminal).items()
            }
    return state, metrics


def get_policy_arrays(state: State) -> dict[str, Array]:
    active, passive = state.active.online.params, state.passive.online.params
    return layers_to_arrays(active, "active_") | layers_to_arrays(passive, "passive_")


@partial(jax.jit, static_argnums=0)
def evaluate(config: Config, policy: dict[str, Array], seed: int, epoch: int) -> Metrics:
    """Both agents' greedy returns, from the same initial states."""

    def compute_return(params: Params) -> Array:
        key = jax.random.fold_in(jax.random.PRNGKey(seed), epoch + 3)
        return compute_mean_return(
            config.game, key, lambda obs: compute_q(config, params, obs)[0].argmax(axis=-1), config.eval_episodes
        )

    return {f"{name}_return": compute_return(arrays_to_layers(policy, f"{name}_")) for name in ("active", "passive")}


def make_policy_adapter(config: Config) -> PolicyAdapter:
    return PolicyAdapter(get_policy_arrays, lambda arrays, _: arrays, partial(evaluate, config))


def train(config: Config) -> list[Result]:
    """Train, or resume, the run that `config` describes."""
    config = apply_stored_preset(config, __file__)
    with Run(config, __file__, init, make_policy_adapter) as run:
        return run.train(epoch)


def main() -> None:
    run_cli(Config, train, __doc__)


if __name__ == "__main__":
    main()
