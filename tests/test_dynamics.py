"""The learned model, its penalties and its schedule, and the simulator as an oracle."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL_MODEL, TINY_ROLLOUTS, make_context, make_linear_data

from edge_of_reach.algorithms import mopo, oracle_mbpo
from edge_of_reach.common import (
    DynamicsNetwork,
    EnsembleDynamics,
    EnsembleTrainer,
    ModelConfig,
    Normalizer,
    RolloutContext,
    RolloutState,
    map_in_chunks,
    roll_out,
)
from edge_of_reach.common.dynamics import Scaler
from edge_of_reach.envs import datasets, make_env
from edge_of_reach.envs.true_dynamics import find_known_states
from edge_of_reach.experiments import collect

RAW_CONTEXT = RolloutContext(None, None, None, Normalizer(), 1.0)
KEY = jax.random.PRNGKey(0)


def make_constant_model(means, stds, elites):
    """Members that predict fixed values [members, 2], for one observation and the reward."""
    bias = jnp.concatenate([jnp.array(means, float), 2 * jnp.log(jnp.array(stds))], axis=1)
    members = {
        "0": {"kernel": jnp.zeros((len(bias), 2, 1)), "bias": jnp.zeros((len(bias), 1))},
        "1": {"kernel": jnp.zeros((len(bias), 1, 4)), "bias": bias},
    }
    bounds, scaler = jnp.array([[-60.0] * 2, [20.0] * 2]), Scaler(jnp.zeros(2), jnp.ones(2), None, 10.0)
    return EnsembleDynamics(members, bounds, scaler, DynamicsNetwork(1, 1, 2), elites)


def test_each_transition_samples_a_uniformly_chosen_elite_anew_at_each_step():
    model = make_constant_model([[i, 10 * i] for i in range(7)], [[1e-3, 0.1]] * 7, elites=5)
    zeros = jnp.zeros((13, 1))
    sample = jax.jit(jax.vmap(lambda key: model.sample(key, zeros, zeros)))
    obs, reward, *_ = sample(jax.random.split(KEY, 2000))
    chosen = np.rint(obs[..., 0]).astype(int)
    for row in chosen.T:
        np.testing.assert_allclose(np.bincount(row, minlength=7) / 2000, [0.2] * 5 + [0, 0], atol=0.035)
    assert chosen.max() == 4
    assert np.std(reward - 10 * chosen) == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(("penalty", "expected"), [("deviation", 5), ("disagreement", 10)])
def test_penalties_equal_worked_examples(penalty, expected):
    # The last member is no elite and still counts: ‖(3, 4)‖ = 5, and it is (6, 8) from the mean (3, 4).
    model = make_constant_model([[0, 0], [0, 0], [9, 12]], [[1e-6, 1e-6], [1e-6, 1e-6], [3, 4]], elites=2)
    config, state = mopo.Config(penalty=penalty, penalty_weight=2.0), RolloutState(jnp.ones((4, 1)), None, None)
    obs, reward, *_ = mopo.rollout_step(config, RAW_CONTEXT, model, KEY, state, state.obs)
    np.testing.assert_allclose(reward, -2 * expected, rtol=1e-4)
    np.testing.assert_allclose(obs, 1, rtol=1e-4)


@pytest.mark.parametrize("members", [1, 2, 7])
def test_the_loss_counts_each_member_once_and_has_a_gradient_at_a_tiny_variance(members):
    model = make_constant_model([[0, 0]] * members, [[1, np.exp(-25)]] * members, elites=1)
    errors = np.arange(1, members + 1)
    target = jnp.array([[[error, np.exp(-25)]] for error in errors])
    loss, grads = jax.value_and_grad(EnsembleTrainer(ModelConfig(width=1, depth=1)).loss)(
        (model.member_params, model.logvar_bounds), 0 * target, target
    )
    assert loss == pytest.approx(np.sum(errors**2 - 50 + 1) / 2 + 0.01 * 160, rel=1e-4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(grads))


@pytest.mark.parametrize("rows", [1, 1024, 2501])
def test_chunks_change_nothing(rows):
    x = np.arange(2.0 * rows).reshape(rows, 2)
    np.testing.assert_array_equal(map_in_chunks(lambda a, b: a - b[:, None], x, x[:, 0]), [[0, 1]] * rows)


def start_training(config, arrays, **options):
    _, data = datasets.load_dataset("none", arrays, "never")
    trainer = EnsembleTrainer(config, **options)
    split = trainer.prepare(jax.device_put((data.transitions, data.has_next_obs)), seed=0)
    return trainer, split, jax.jit(trainer.init)(split, KEY)


def fit_model(arrays, epochs=15, **options):
    config = dataclasses.replace(SMALL_MODEL, learning_rate=1e-2, max_epochs=epochs)
    trainer, split, state = start_training(config, arrays, **options)
    train_epoch = jax.jit(trainer.train_epoch)
    for _ in range(epochs):
        state, output = train_epoch(state, split)
    return trainer, split, output


@pytest.mark.parametrize("scale_targets", [False, True])
def test_the_model_learns_linear_dynamics_beside_a_constant_column_and_ranks_its_members(scale_targets):
    arrays = make_linear_data(2000)
    arrays["observations"][:, 2] = arrays["next_observations"][:, 2] = 7.3
    trainer, split, output = fit_model(arrays, scale_targets=scale_targets)
    model, errors = trainer.build_model(output.weights), output.weights["errors"]
    obs = np.array([[0.5, -1, 7.3], [0.5, -1, 7.301]])  # a rollout's noise moves the constant column too
    mean, std = model.predict(obs, np.array([[0.8, 0]] * 2))
    np.testing.assert_allclose(mean[0], [[0.1, 0.1, 0, 0.5]] * 2, atol=0.03)
    assert std.max() < 0.1
    assert errors.tolist() == sorted(errors.tolist())
    recomputed = trainer.compute_holdout_errors(split, model.member_params, model.logvar_bounds)
    np.testing.assert_allclose(recomputed.mean(axis=1), errors, rtol=1e-3)
    assert trainer.evaluate(output.weights, split)["worst_relative_state_error"] < 0.1


def test_the_reported_error_exposes_one_small_unpredictable_coordinate():
    arrays = make_linear_data(2000)
    arrays["next_observations"][:, 2] = arrays["observations"][:, 2] + 1e-3 * np.random.default_rng(0).normal(size=2000)
    trainer, split, output = fit_model(arrays)
    assert output.metrics["holdout_error"] < 0.01 * output.weights["no_change_error"]
    assert trainer.evaluate(output.weights, split)["worst_relative_state_error"] > 0.9


def test_terminal_rewards_train_the_reward_output_and_not_the_state():
    arrays = make_linear_data(2000)
    del arrays["next_observations"]
    arrays["terminals"], arrays["timeouts"] = arrays["timeouts"], arrays["terminals"]
    arrays["actions"][:, 1] = np.where(arrays["terminals"], 1, -1)
    arrays["rewards"] = np.float32(arrays["terminals"])
    trainer, split, output = fit_model(arrays, fit_terminal_rewards=True)
    assert split.train_indices.shape[1] + len(split.holdout_indices) == 2000
    mean, _ = trainer.build_model(output.weights).predict(np.zeros((2, 3)), np.array([[0.0, 1], [0, -1]]))
    np.testing.assert_allclose(mean[0, :, -1], [1, 0], atol=0.05)
    assert split.get_examples(np.array([8, 9]))[2].tolist() == [[True] * 4, [False] * 3 + [True]]
    split = start_training(SMALL_MODEL, arrays)[1]
    assert split.train_indices.shape[1] + len(split.holdout_indices) == 1800


def test_holdout_transitions_and_jumps_between_episodes_never_train():
    arrays = make_linear_data()
    arrays["terminals"][[9, 49]] = True
    arrays["next_observations"][[9, 49]] = arrays["observations"][[10, 50]]
    _, split, state = start_training(ModelConfig(), arrays)
    train, holdout = {*np.ravel(split.train_indices).tolist()}, {*split.holdout_indices.tolist()}
    assert (split.train_indices.shape, len(holdout)) == ((7, 239), 59)
    assert not train & holdout and not (train | holdout) & {9, 49}
    # A resample has 1 − 1/e of the transitions.
    assert all(0.55 < len({*resample.tolist()}) / 239 < 0.72 for resample in split.train_indices)
    weights = np.asarray(state.weights[0]["1"]["kernel"]) * 2 * 200**0.5
    assert abs(weights).max() == pytest.approx(2, abs=0.01) and weights.std() == pytest.approx(0.88, abs=0.01)


def test_mopo_presets_use_the_reference_model_and_other_tasks_do_not():
    trainer, split, state = start_training(mopo.Config(env="walker2d-medium").model, make_linear_data(10_000))
    assert (len(split.holdout_indices), split.train_indices.shape[1]) == (1000, 9000)
    outlier = np.full((1, 3), 100.0), np.zeros((1, 2))
    assert split.scaler.standardize_inputs(*outlier).max() > 50
    assert start_training(ModelConfig(), make_linear_data())[1].scaler.standardize_inputs(*outlier).max() == 10
    done_flags, update_early_stopping = [], jax.jit(trainer.update_early_stopping)
    for _ in range(6):
        state, done = update_early_stopping(state, jnp.ones(7))
        done_flags.append(bool(done))
    assert done_flags == [False] * 5 + [True] and state.learning_rate == pytest.approx(1e-3)
    assert (mopo.Config(env="none").model, mopo.Config(env="none").obs_limit) == (ModelConfig(), None)
    assert mopo.Config(env="hopper-medium", model={"max_epochs": 20}).model == dataclasses.replace(
        trainer.config, max_epochs=20
    )


@pytest.mark.parametrize(("env", "expected"), [("halfcheetah-medium", [False, True]), ("none", [False, False])])
def test_a_mopo_rollout_terminates_at_the_observation_limit(env, expected):
    model = make_constant_model([[-1, 0]], [[1e-6, 1e-6]], elites=1)
    state = RolloutState(jnp.array([[-98.5], [-99.5]]), None, None)
    assert (
        mopo.rollout_step(mopo.Config(env=env), RAW_CONTEXT, model, KEY, state, state.obs).terminal.tolist() == expected
    )


def test_fit_resets_pairs_a_terminal_transition_with_the_next_episode():
    arrays = make_linear_data()
    arrays["terminals"][9] = True
    _, split, _ = start_training(ModelConfig(fit_resets=True), arrays)
    assert split.train_indices.shape[1] + len(split.holdout_indices) == 300
    expected = [arrays["next_observations"][8], arrays["observations"][10]]
    np.testing.assert_array_equal(split.data.next_obs[8:10], expected)


def test_the_early_stopping_schedule():
    config = dataclasses.replace(SMALL_MODEL, patience=2, min_epochs=7, max_epochs=100)
    trainer, _, state = start_training(config, make_linear_data())
    learning_rates, done_flags, update_early_stopping = [], [], jax.jit(trainer.update_early_stopping)
    for epoch, error in enumerate([1, 0.995, 0.995, 0.9, 0.9, 0.9, 0.8, 0.795, 0.795], 1):
        params = jax.tree.map(lambda x, epoch=epoch: jnp.full_like(x, epoch), state.best_params)
        state, done = update_early_stopping(
            state._replace(weights=(params, state.weights[1])), jnp.array([error, 1, np.nan])
        )
        learning_rates.append(float(state.learning_rate))
        done_flags.append(bool(done))
    assert learning_rates == pytest.approx([1e-3] * 2 + [3e-4] * 7)
    assert done_flags == [False] * 8 + [True]
    assert state.best_params["0"]["bias"][:, 0].tolist() == [7, 1, 0]


def test_an_oracle_step_reproduces_real_transitions(real_data, capsys):
    config = oracle_mbpo.Config(env="walker2d-medium", dataset=real_data / "d4rl/walker2d-medium-sample.hdf5")
    context, data = make_context(config.env, config.dataset, true_dynamics=True)
    assert f"{len(context.start_indices):,} of 8,761 transitions" in capsys.readouterr().out
    rows = datasets.Transitions(*(column[context.start_indices[:2000]] for column in data.transitions))
    obs, reward, *_ = jax.jit(context.true_step)(
        RolloutState(rows.obs, ~rows.terminal, context.start_states[:2000]), rows.action
    )
    assert np.quantile(np.abs(obs - rows.next_obs).max(axis=1)[~rows.terminal], 0.99) < 1e-4
    assert np.quantile(np.abs(reward - rows.reward)[~rows.terminal], 0.99) < 1e-4


@pytest.mark.parametrize("task_name", ["hopper", "walker2d", "halfcheetah"])
def test_an_oracle_rollout_equals_stepping_gymnasium(task_name):
    collect.collect_dataset(collect.Options(task_name, "data.hdf5", steps=300))
    _, data = datasets.load_dataset(task_name, "data.hdf5", states=True)
    arrays = {
        "observations": data.transitions.obs,
        "actions": data.transitions.action,
        "rewards": data.transitions.reward,
    }
    qpos, qvel = np.split(data.simulator_states, 2, axis=1)
    qvel[::2, -1] = 40  # far past the clip: the observation cannot give this state
    arrays |= {
        "terminals": data.transitions.terminal,
        "next_observations": data.transitions.next_obs,
        "infos/qpos": qpos,
        "infos/qvel": qvel,
    }
    config = oracle_mbpo.Config(env=task_name, **TINY_ROLLOUTS)
    context, data = make_context(task_name, arrays, true_dynamics=True)
    agent = oracle_mbpo.init(config, context.task, KEY).agent
    steps, mask, _ = jax.device_get(
        roll_out(KEY, context, agent, partial(oracle_mbpo.rollout_step, config, context, None), 30, 5)
    )

    env, states = make_env(task_name).unwrapped, find_known_states(context.task, data)[1]
    for rollout in range(30):
        [row] = np.flatnonzero((data.transitions.obs == steps.obs[0, rollout]).all(axis=1))
        env.reset()
        env.set_state(*np.split(states[row], 2))
        for step in np.flatnonzero(mask[:, rollout]):
            obs, reward, terminal, _, _ = env.step(steps.action[step, rollout])
            ours = [*steps.next_obs[step, rollout], steps.reward[step, rollout]]
            np.testing.assert_allclose(ours, [*obs, reward], atol=1e-4)
            assert steps.terminal[step, rollout] == terminal
        assert terminal or step == 4
    assert task_name == "halfcheetah" or (np.abs(steps.obs[1:][mask[1:]]) == 10).any()
