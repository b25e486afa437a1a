"""Tandem agents, DR3 and the feature diagnostics."""

from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY, assert_same_run, make_linear_data, read_metrics, read_policy_arrays

from edge_of_reach.algorithms import dr3, tandem
from edge_of_reach.common import Batch, Normalizer, TrainState, compute_feature_metrics
from edge_of_reach.common.diagnostics import compute_effective_rank
from edge_of_reach.envs import datasets, games
from edge_of_reach.envs.datasets import Transitions
from edge_of_reach.experiments import report
from edge_of_reach.training import make_rollout_context

KEY = jax.random.PRNGKey(0)
SMALL = TINY | dict(updates_per_epoch=30, target_period=7, depth=2, buffer_size=50)


def are_equal(one, other):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, one, other)))


def test_cartpole_is_gymnasiums():
    env, step, rng = (
        gymnasium.make("CartPole-v1").unwrapped,
        jax.jit(games.make_game("cartpole").step),
        np.random.default_rng(0),
    )
    ends = []
    for _ in range(200):
        env.reset()
        env.state, action = rng.uniform(-1, 1, 4) * [2.6, 2, 0.25, 2], int(rng.integers(2))
        obs, _, reward, terminal = step(KEY, env.state, action)
        expected = env.step(action)
        np.testing.assert_allclose([*obs, reward, terminal], [*expected[0], *expected[1:3]], atol=1e-5)
        ends.append(bool(terminal))
    assert 20 < sum(ends) < 180


def test_a_timeout_restarts_an_episode_and_is_no_terminal():
    game = games.Game(
        1, 3, lambda _: (jnp.zeros(1), jnp.zeros(1)), lambda _, x, __: (x + 1, x + 1, x[0], jnp.array(False))
    )
    at, seen = games.start_episodes(game, KEY, 1), []
    for _ in range(4):
        at, (_, obs, terminal) = games.step_episodes(game, KEY, at, jnp.zeros(1, int))
        seen.append((obs.item(), terminal.item(), at.obs.item()))
    assert seen == [(1, False, 1), (2, False, 2), (3, False, 0), (1, False, 1)]
    assert games.compute_mean_return(game, KEY, lambda obs: obs[:, 0], 2) == 0 + 1 + 2


@pytest.mark.parametrize("env", ["cartpole", "breakout"])
def test_with_equal_weights_the_agents_stay_identical(env):
    if env == "breakout":
        pytest.importorskip("gymnax", reason="MinAtar needs the tandem extra")
    [result] = tandem.train(tandem.Config(env=env, **SMALL, same_init=True, diagnostics=True))
    arrays, line = read_policy_arrays(result["folder"]), read_metrics(result["folder"])[-1]
    assert all(np.array_equal(arrays[f"active_{name}"], arrays[f"passive_{name}"]) for name in ("w0", "w1", "w2", "b2"))
    assert np.abs(arrays["active_b2"]).max() > 0
    assert (line["active_return"], line["loss"]) == (line["passive_return"], line["passive_loss"])


def test_tandem_resumes_runs_many_seeds_and_reports():
    tandem.train(tandem.Config(**SMALL | dict(epochs=1), num_seeds=2))
    both = tandem.train(tandem.Config(**SMALL, num_seeds=2))
    assert_same_run(both[1]["folder"], tandem.train(tandem.Config(**SMALL, seed=1))[0]["folder"], tolerance=1e-3)
    rows = report.write_report(report.Options())
    assert [(row["measure"], row["seeds counted"]) for row in rows] == [("active_return", 2), ("passive_return", 2)]


def train_tandem_epoch(**settings):
    config = tandem.Config(**SMALL | settings)
    return jax.jit(lambda: tandem.epoch(config, tandem.init(config, KEY))[0])()


def test_variations_change_the_passive_agent_alone():
    plain = train_tandem_epoch()
    shared, more = train_tandem_epoch(shared_layers=1), train_tandem_epoch(passive_updates=3)
    assert not are_equal(plain.active.online.params, plain.passive.online.params)
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-6), shared.active.online.params, plain.active.online.params
    )
    assert [are_equal(shared.passive.online.params[layer], shared.active.online.params[layer]) for layer in "012"] == [
        1,
        0,
        0,
    ]
    assert (more.active.online.opt_state[0].count, more.passive.online.opt_state[0].count) == (30, 90)


def test_a_fork_copies_the_active_agent_and_freezes_it():
    forked = train_tandem_epoch(fork_update=29)
    assert (forked.active.online.opt_state[0].count, forked.passive.online.opt_state[0].count) == (29, 30)
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), forked.active.online.params, forked.passive.online.params)
    assert 0 < max(jax.tree.leaves(moved)) < 0.01


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        (dict(bootstrap="own"), (5 - 1 - 40) ** 2),
        (dict(bootstrap="values"), (5 - 1 - 20) ** 2),
        (dict(bootstrap="policy"), (5 - 1 - 30) ** 2),
        (dict(bootstrap="both"), (5 - 1 - 10) ** 2),
        (dict(regression=True), ((5 - 2) ** 2 + (6 - 1) ** 2) / 2),
        (dict(dr3_weight=0.5), (5 - 1 - 40) ** 2 + 0.5 * 3 * 7),
    ],
)
def test_passive_losses_equal_worked_examples(settings, loss):
    def network(q):  # its one feature is the observation
        return {
            "0": {"kernel": jnp.ones((1, 1)), "bias": jnp.zeros(1)},
            "1": {"kernel": jnp.zeros((1, 2)), "bias": jnp.array(q, float)},
        }

    active, passive = (
        tandem.Agent(TrainState(0, None, network(q), None, None), network(target))
        for q, target in (([2, 1], [20, 40]), ([5, 6], [60, 80]))
    )
    batch = Transitions(*map(jnp.array, ([[3.0]], [0], [1.0], [[7.0]], [False])))
    config = tandem.Config(width=1, depth=1, gamma=0.5, **settings)
    assert tandem.passive_loss(config, active, passive, batch, passive.online.params)[0] == loss


def test_the_dr3_gradient_goes_through_both_factors():
    """With φ = relu(w · (s, a)), the term's gradient in w is c₀ (φ′ x + φ x′)."""
    task, _ = datasets.load_dataset("none", make_linear_data(obs_size=1, action_size=1))
    config = dr3.Config(env="none", width=1, depth=1, num_critics=2, dr3_weight=0.5)
    agent = jax.jit(partial(dr3.init, config, task))(KEY).agent
    params = jax.tree.map(jnp.zeros_like, agent.target_params)
    params["trunk"]["0"]["kernel"] += 1
    obs, action, next_obs, recorded = (jnp.array([[x], [9.0]]) for x in (1.0, 2.0, 3.0, 4.0))
    batch = Batch(obs, action, jnp.zeros(2), next_obs, jnp.array([False, True]), action, action)
    loss = partial(dr3.critic_loss, config, agent.replace(target_params=params), None, batch, KEY, recorded)
    (value, _), grads = jax.value_and_grad(loss, has_aux=True)(params)
    assert value == 2 * 0.5 * 3 * 7
    np.testing.assert_allclose(
        grads["trunk"]["0"]["kernel"][..., 0], [0.5 * (7 * np.array([1, 2]) + 3 * np.array([3, 4]))] * 2
    )


def test_diagnostics_equal_a_worked_example():
    features, next_features = (
        jnp.array([[3.0, 0, 0], [0, 4, 0], [0, 0, 0.05]]),
        jnp.array([[1.0, 1, 0], [0, 2, 0], [9, 9, 9]]),
    )
    measurements = compute_feature_metrics(features, next_features, jnp.array([False, False, True]))
    expected = {"feature_dot": 5.5, "feature_cosine": (0.5**0.5 + 1) / 2, "feature_norm": 7.05 / 3, "effective_rank": 2}
    assert {name: float(value) for name, value in measurements.items()} == pytest.approx(expected)
    assert compute_effective_rank(jnp.stack([features.at[2, 2].set(0.08), 0 * features])).tolist() == [3, 0]


@pytest.mark.parametrize("dropped", [(), ("next_observations",), ("timeouts",)])
def test_sarsa_never_pairs_a_transition_with_the_next_episodes_action(dropped):
    arrays = make_linear_data(action_size=1)
    arrays["actions"] = np.linspace(-1, 1, 300)[:, None]  # an action names its row
    arrays["terminals"][19], arrays["timeouts"][19] = True, False
    task, data = datasets.load_dataset(
        "none",
        {key: value for key, value in arrays.items() if key not in dropped} | {"actions": arrays["actions"]},
        "never",
    )
    context = dr3.add_next_actions(make_rollout_context(task, data, Normalizer(), 1.0), data)
    row, following = (
        np.rint((np.asarray(x)[:, 0] + 1) * 149.5) for x in (context.data.action, context.extra["next_action"])
    )
    is_not_terminal = ~np.asarray(context.data.terminal)
    assert (following == row + 1)[is_not_terminal].all() and (row[is_not_terminal] % 10 != 9).all()
    assert 19 in row and len(row) >= 240


def test_sarsa_learns_the_datas_value_and_td_a_higher_one():
    """The reward is the action, the data's actions average −0.5, and γ = 0.5: so Q averages −1 for the data."""
    action = np.random.default_rng(0).choice([-1, -1, -1, 1], 4000)
    arrays = {"observations": np.zeros(4000), "actions": action, "rewards": action, "terminals": np.zeros(4000)}
    settings = TINY | dict(
        env="none",
        gamma=0.5,
        tau=0.1,
        updates_per_epoch=500,
        critic_lr=0.01,
        actor_lr=0.01,
        dr3_weight=0.0,
        normalize=False,
    )
    sarsa, td = (
        read_metrics(dr3.train(dr3.Config(**settings, sarsa=flag), arrays)[0]["folder"])[-1] for flag in (True, False)
    )
    assert sarsa["q_mean"] == pytest.approx(-1, abs=0.1) and td["q_mean"] > -0.5
    assert sarsa["effective_rank"] <= 2
