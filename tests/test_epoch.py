"""The rules of one epoch: rollouts, the buffer, batches, targets and value diagnostics."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_ROLLOUTS, make_context, make_linear_data

from edge_of_reach.algorithms import mbpo_offline, mopo, oracle_mbpo, ravl
from edge_of_reach.common import (
    Batch,
    StepOutput,
    add_rollouts,
    gather_batch,
    insert_transitions,
    make_lr_schedule,
    sample_epoch_batches,
    update_temperature,
)
from edge_of_reach.envs import datasets
from edge_of_reach.envs.datasets import Transitions
from edge_of_reach.envs.point2d import Point2D, is_edge

KEY = jax.random.PRNGKey(0)


def make_agent_state(module=mbpo_offline, terminal_fn=None, **settings):
    """Data whose states are all 0 in the first column, so that a step function can count steps there."""
    arrays = make_linear_data()
    arrays["observations"][:, 0] = 0
    arrays["next_observations"][:, 0] = 0
    context = make_context("none", arrays)[0]
    task = context.task
    task = task.__class__(**vars(task) | {"termination_fn": terminal_fn or task.termination_fn})
    config = module.Config(env="none", **TINY_ROLLOUTS | settings)
    return config, context.replace(task=task), jax.jit(partial(module.init, config, task))(KEY)


def increment_step(key, rollout, action):
    return StepOutput(rollout.obs.at[:, 0].add(1), rollout.obs[:, 0])


def run_rollouts(config, context, state, step_fn):
    return add_rollouts(KEY, context, state, step_fn, config.rollouts_per_epoch, config.rollout_length)


def sample_batches(config, data, buffer):
    return sample_epoch_batches(KEY, data, buffer, config.updates_per_epoch, config.batch_size, config.real_ratio)


def get_stored_transitions(buffer):
    return Transitions(*(np.asarray(column[: buffer.size]) for column in buffer.transitions))


def test_the_terminal_step_is_stored_and_nothing_after_it():
    config, context, state = make_agent_state(terminal_fn=lambda obs: obs[:, 0] == 2, rollout_length=5)
    transitions = get_stored_transitions(run_rollouts(config, context, state, increment_step)[0])
    assert transitions.next_obs[:, 0].tolist() == [1] * 20 + [2] * 20
    assert transitions.terminal.tolist() == [False] * 20 + [True] * 20


def test_step_k_is_not_terminal_and_rollouts_start_from_the_data_with_sampled_actions():
    config, context, state = make_agent_state()
    transitions = get_stored_transitions(run_rollouts(config, context, state, increment_step)[0])
    assert len(transitions.obs) == 60 and not transitions.terminal.any()
    assert {*map(tuple, transitions.obs[:20])} <= {*map(tuple, np.asarray(context.data.obs))}
    np.testing.assert_array_equal(transitions.obs[20:], transitions.next_obs[:40])
    assert 0.5 < transitions.action.std() < 0.75  # tanh of a unit Gaussian has 0.63; the mean action is about 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_transitions_that_are_not_finite_are_dropped_and_counted(bad):
    def step_fn(key, rollout, action):
        obs, reward, *_ = increment_step(key, rollout, action)
        second = rollout.obs[0, 0] == 1
        return StepOutput(
            jnp.where(second, obs.at[:3, 1].set(bad), obs), jnp.where(second, reward.at[5].set(bad), reward)
        )

    config, context, state = make_agent_state()
    buffer, metrics = run_rollouts(config, context, state, step_fn)
    assert (metrics["dropped_rows"], metrics["rollout_rows"], buffer.size) == (4, 52, 52)
    assert all(np.isfinite(column).all() for column in [*get_stored_transitions(buffer), *metrics.values()])


def test_the_buffer_is_first_in_first_out_and_only_written_transitions_are_sampled():
    config, context, state = make_agent_state(
        retain_epochs=2, rollouts_per_epoch=7, rollout_length=1, real_ratio=0.0, updates_per_epoch=50
    )
    assert len(state.buffer.transitions.obs) == 14
    buffer, expected, rng = state.buffer, [], np.random.default_rng(0)
    insert, sample = (jax.jit(insert_transitions), jax.jit(partial(sample_batches, config, None)))
    for index in range(12):
        names, mask = 7.0 * index + np.arange(7), np.append(True, rng.random(6) < 0.6)
        buffer = insert(
            buffer, Transitions(*(np.zeros_like(x[:7]) for x in buffer.transitions))._replace(reward=names), mask
        )
        expected = [*expected, *names[mask]][-14:]
        assert {*np.asarray(buffer.transitions.reward)[sample(buffer).synthetic].ravel()} == {*expected}


@pytest.mark.parametrize(("ratio", "real"), [(0.0, 0), (0.05, 12), (0.5, 128), (0.999, 255), (1.0, 256)])
def test_a_batch_has_its_fraction_of_real_transitions(ratio, real):
    config, context, state = make_agent_state(batch_size=256, real_ratio=ratio)
    batches = sample_batches(config, context.data, state.buffer)
    batch = gather_batch(context.data, state.buffer, jax.tree.map(lambda x: x[0], batches))
    assert (len(batch.reward), np.isfinite(batch.reward).sum()) == (256, real)  # the empty buffer holds NaN
    assert not np.allclose(batch.noise, batch.next_noise)
    assert len(np.unique(batches.key, axis=0)) == config.updates_per_epoch


def with_constant_critics(agent, values):
    params = jax.tree.map(jnp.zeros_like, agent.target_params)
    params["head"]["bias"] = jnp.array(values, float)[:, None]
    return agent.replace(target_params=params, critic=agent.critic.replace(params=params), alpha=jnp.zeros(()))


def make_batch(next_obs, terminal, action_size=2):
    zeros = np.zeros((len(next_obs), action_size))
    return Batch(next_obs, zeros, np.ones(len(next_obs)), next_obs, np.array(terminal), zeros, zeros)


@pytest.mark.parametrize("module", [ravl, mbpo_offline, mopo, oracle_mbpo])
def test_the_target_takes_the_lowest_critic_unclipped_and_stops_at_terminals(module):
    config, _, state = make_agent_state(module, num_critics=2)
    agent = with_constant_critics(state.agent, [3e9, 1e9])
    target = module.bellman_target(config, agent, make_batch(jnp.zeros((2, 3)), [False, True]))
    np.testing.assert_allclose(target, [0.99e9, 1], rtol=1e-6)


def test_the_patch_changes_the_target_at_edge_states_only():
    config = oracle_mbpo.Config(oracle_patch=True, point2d=Point2D((6.0, 6.0)))
    agent = with_constant_critics(oracle_mbpo.init(config, datasets.load_dataset("point2d")[0], KEY).agent, [500, 500])
    target = oracle_mbpo.bellman_target(config, agent, make_batch(jnp.array([[11.0, -11], [6, 11.5]]), [False] * 2))
    way_back = [np.exp(-distance / 3) for distance in (4.5, 3.5, 2.5, 1.5, 0.5)] + [1] * 3000
    optimal = np.sum(way_back * 0.99 ** np.arange(len(way_back)))
    np.testing.assert_allclose(target, [1 + 0.99 * 500, 1 + 0.99 * optimal], rtol=1e-5)


def test_the_2d_task():
    point = Point2D((6.0, 6.0))
    assert point.compute_optimal_return() == pytest.approx(26.2, abs=0.05)
    obs, reward = point.step(np.array([5.0, 2.0]), np.array([1.0, 1.0]))
    assert (obs.tolist(), reward) == ([6, 3], pytest.approx(np.exp(-1)))
    assert Point2D(box=3).step(np.array([3.0, 0]), np.ones(2))[0].tolist() == [3, 1]
    assert is_edge(np.array([[11, 11], [0, -11.01]]), 10).tolist() == [False, True]


def test_the_value_diagnostics_show_disagreement_at_the_last_step_only():
    config, context, state = make_agent_state(real_ratio=0.0)
    agent = with_constant_critics(state.agent, [0, 0])
    params = agent.critic.params  # the second critic becomes 8 · relu(s₀ − 2), and s₀ counts steps up to 3
    params["trunk"]["0"]["kernel"] = params["trunk"]["0"]["kernel"].at[1, 0].set(1)
    params["trunk"]["0"]["bias"] -= 2
    params["head"]["kernel"] += 1
    _, metrics = run_rollouts(config, context, state._replace(agent=agent), increment_step)
    assert (metrics["spread_last"], metrics["spread_earlier"]) == (4, 0)


def test_the_epoch_takes_data_as_an_argument_and_stays_on_the_device():
    config, context, state = make_agent_state(ravl, real_ratio=1.0)
    epoch = jax.jit(partial(ravl.epoch, config))
    assert max(map(np.size, epoch.trace(state, context, None).jaxpr.consts), default=0) < 10
    shifted_context = context.replace(data=context.data._replace(reward=context.data.reward + 100))
    with jax.transfer_guard("disallow"):
        (after, first), (_, second) = epoch(state, context, None), epoch(state, shifted_context, None)
        epoch(after, context, None)
    assert epoch._cache_size() == 1
    assert second["critic_loss"] > 1000 * first["critic_loss"]
    assert first["q_bound"] == pytest.approx(100 * context.data.reward.max())
    assert after.agent.critic.opt_state[0].count == config.updates_per_epoch


def test_learning_rates_drop_to_a_tenth():
    schedule = make_lr_schedule(1.0, updates_per_epoch=10, slow_from_epoch=2)
    assert [float(schedule(update)) for update in (0, 19, 20, 900)] == pytest.approx([1, 1, 0.1, 0.1])


def test_mopo_schedules():
    schedule = make_lr_schedule(1.0, updates_per_epoch=10, slow_from_epoch=None, decay_epochs=4)
    assert [float(schedule(update)) for update in (0, 9, 20, 40, 900)] == pytest.approx([1, 1, 0.5, 0, 0], abs=1e-6)
    _, context, state = make_agent_state(mopo)
    agent = state.agent.replace(log_alpha=state.agent.log_alpha.replace(params={"value": jnp.ones(())}))
    alphas = [update_temperature(agent, context.data.obs, context.data.action, cap)[0].alpha for cap in (1.0, None)]
    assert alphas == pytest.approx([1, np.e], rel=1e-3)
