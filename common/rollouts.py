"""k-step rollouts: their initial states, their termination, and their insertion into the buffer."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from edge_of_reach.common.agent import Agent, Metrics
from edge_of_reach.common.buffer import Buffer, insert_transitions
from edge_of_reach.common.diagnostics import compute_critic_std
from edge_of_reach.common.normalization import Normalizer
from edge_of_reach.common.performance import map_in_chunks, reduce_max
from edge_of_reach.envs import Task, Transitions, point2d, step_true_dynamics

NUM_DIAGNOSTIC_ROLLOUTS = 256  # per epoch, on which the critics' standard deviation is measured


class State(NamedTuple):
    """What one seed carries from epoch to epoch."""

    agent: Agent
    buffer: Buffer | None  # None if all transitions are real
    key: Array


class RolloutState(NamedTuple):
    """Per-rollout observation, `running` mask and simulator state."""

    obs: Array  # [B, O]
    running: Array  # [B]: not yet terminated or dropped
    simulator_state: Array | None  # MuJoCo's float64 state, bit for bit, as uint32


class StepOutput(NamedTuple):
    """The result of one rollout step."""

    obs: Array  # [B, O]
    reward: Array  # [B]
    simulator_state: Array | None = None
    terminal: Array | None = None  # [B]: terminates a rollout in addition to the task's termination function
    metrics: Metrics | None = None  # each [B] or a scalar, logged as the mean over the stored transitions


StepFn = Callable[[Array, RolloutState, Array], StepOutput]  # (key, rollout state, action)


class RolloutContext(struct.PyTreeNode):
    """What all seeds of a run share. Its data and its methods use normalized observations and rewards."""

    task: Task = struct.field(pytree_node=False)
    data: Transitions | None
    has_next_obs: Array | None  # per transition: `next_obs` is the true next state
    normalizer: Normalizer
    max_reward: Array
    start_indices: Array | None = None  # the transitions whose simulator state is known
    start_states: Array | None = None  # those states
    extra: dict[str, Array] = struct.field(default_factory=dict)  # further arrays that an algorithm needs
    needs_model: bool = struct.field(pytree_node=False, default=False)

    def sample_initial_states(self, key: Array, count: int) -> RolloutState:
        running = jnp.ones(count, bool)
        if self.data is None:
            obs = jax.random.uniform(key, (count, 2), float, -point2d.START, point2d.START)
            return RolloutState(self.normalizer.normalize_obs(obs), running, None)
        if self.start_indices is None or self.start_states is None:
            return RolloutState(self.data.obs[jax.random.randint(key, (count,), 0, len(self.data.obs))], running, None)
        index = jax.random.randint(key, (count,), 0, len(self.start_indices))
        return RolloutState(self.data.obs[self.start_indices[index]], running, self.start_states[index])

    def true_step(self, state: RolloutState, action: Array) -> StepOutput:
        """One step of the task's simulator."""
        obs, reward, simulator_state = step_true_dynamics(
            self.task, self.normalizer.denormalize_obs(state.obs), state.simulator_state, action, state.running
        )
        return StepOutput(self.normalizer.normalize_obs(obs), self.normalizer.normalize_reward(reward), simulator_state)

    def is_terminal(self, obs: Array) -> Array:
        """The task's termination function, from obs [B, O] to flags [B]."""
        assert self.task.termination_fn is not None
        return jnp.asarray(self.task.termination_fn(self.normalizer.denormalize_obs(obs)), bool).reshape(len(obs))

    def exceeds_limit(self, obs: Array, limit: float | None) -> Array:
        """Flags [B] of the observations that have a magnitude of at least `limit`, in the dataset's units."""
        return jnp.abs(self.normalizer.denormalize_obs(obs)).max(axis=-1) >= (limit or jnp.inf)


def roll_out(
    key: Array, context: RolloutContext, agent: Agent, step_fn: StepFn, num_rollouts: int, rollout_length: int
) -> tuple[Transitions, Array, Metrics]:
    """Transitions [rollout_length, num_rollouts, ...] under sampled actions, the mask of valid ones, and metrics.

    A terminal transition is valid, and no later one is. Reaching `rollout_length` is not terminal.
    """

    def step(state: RolloutState, key: Array) -> tuple[RolloutState, tuple]:
        action_key, step_key = jax.random.split(key)
        noise = jax.random.normal(action_key, (num_rollouts, context.task.action_size))
        action = map_in_chunks(lambda obs, noise: agent.act(obs, noise)[0], state.obs, noise)
        output = step_fn(step_key, state, action)
        obs, reward, terminal = output.obs, output.reward, context.is_terminal(output.obs)
        if output.terminal is not None:
            terminal = jnp.logical_or(terminal, output.terminal)
        chex.assert_shape([reward, terminal], (num_rollouts,))
        is_finite = jnp.isfinite(obs).all(axis=1) & jnp.isfinite(reward) & jnp.isfinite(action).all(axis=1)
        mask = state.running & is_finite
        metrics = jax.tree.map(lambda x: jnp.broadcast_to(x, mask.shape), output.metrics or {})
        outputs = (Transitions(state.obs, action, reward, obs, terminal), mask, state.running & ~is_finite, metrics)
        return RolloutState(obs, mask & ~terminal, output.simulator_state), outputs

    def step_if_running(state: RolloutState, key: Array) -> tuple[RolloutState, tuple]:
        def skip(state: RolloutState, key: Array) -> tuple[RolloutState, tuple]:
            return state, jax.tree.map(jnp.zeros_like, jax.eval_shape(step, state, key)[1])

        return lax.cond(reduce_max(state.running), step, skip, state, key)

    start_key, key = jax.random.split(key)
    scan_fn = step_if_running if rollout_length > 10 else step  # short rollouts do not repay a branch
    initial_states = context.sample_initial_states(start_key, num_rollouts)
    steps, mask, dropped, metrics = lax.scan(scan_fn, initial_states, jax.random.split(key, rollout_length))[1]
    means = {name: values.mean(where=mask) for name, values in (metrics | {"rollout_reward": steps.reward}).items()}
    return steps, mask, means | {"rollout_rows": mask.sum(), "dropped_rows": dropped.sum()}


def add_rollouts(
    key: Array, context: RolloutContext, state: State, step_fn: StepFn, num_rollouts: int, rollout_length: int
) -> tuple[Buffer | None, Metrics]:
    """The buffer after one epoch's rollouts, and their metrics."""
    if state.buffer is None:
        return None, {}
    steps, mask, metrics = roll_out(key, context, state.agent, step_fn, num_rollouts, rollout_length)
    metrics |= compute_critic_std(state.agent, *jax.tree.map(lambda x: x[:, :NUM_DIAGNOSTIC_ROLLOUTS], (steps, mask)))
    transitions = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)
    return insert_transitions(state.buffer, transitions, mask.ravel()), metrics
