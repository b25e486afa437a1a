"""The fast critic gradients against ordinary autodiff, and the networks' initial weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from edge_of_reach.algorithms import ravl
from edge_of_reach.benchmarks.jax_baselines import Autodiff, Jacrev
from edge_of_reach.common import Actor, Critics, ReluTrunk, relu_gradients


@pytest.fixture(autouse=True)
def use_float64_and_sparse_backward(monkeypatch):
    monkeypatch.setattr(relu_gradients, "should_use_sparse_backward", lambda *_: True)
    with jax.enable_x64():
        yield


def make_inputs(critics, batch_size, seed=0, leading_shape=()):
    rng = np.random.default_rng(seed)
    obs, action = rng.normal(size=(*leading_shape, batch_size, 4)), rng.normal(size=(*leading_shape, batch_size, 3))
    like = jax.eval_shape(critics.init, jax.random.key(0), np.zeros((1, 4)), np.zeros((1, 3)))
    return jax.tree.map(lambda x: rng.normal(size=(*leading_shape, *x.shape)) / 2, like), obs, action


def make_gradient_fn(critics):
    """Of a loss that uses every output in a nonlinear way, for the weights and both inputs."""

    def loss(params, obs, action):
        q, action_grad = critics.q_and_action_grad(params, obs, action)
        lowest = critics.min_q(params, obs, action)
        return (
            jnp.sin(q).sum()
            + ravl.compute_diversity(action_grad)
            + (q[..., None] * action_grad**2).sum()
            + (lowest**3).sum()
        )

    return jax.value_and_grad(loss, argnums=(0, 1, 2))


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9), ours, theirs)


@pytest.mark.parametrize(("members", "depth", "batch_size"), [(1, 1, 5), (3, 2, 200), (7, 4, 33), (20, 3, 3)])
def test_fast_gradients_equal_autodiff(members, depth, batch_size):
    fast, plain = (cls(ReluTrunk(9, depth), members) for cls in (Critics, Autodiff))
    ours, theirs = jax.jit(make_gradient_fn(fast)), jax.jit(make_gradient_fn(plain))
    for seed in range(5):
        params, obs, action = make_inputs(fast, batch_size, seed)
        params["head"]["bias"][-1] -= 1000 * (seed == 0)  # one member is lowest on every input
        assert_close(ours(params, obs, action), theirs(params, obs, action))


def test_fast_gradients_equal_autodiff_under_vmap():
    fast, plain, jacrev = (cls(ReluTrunk(9, 3), 4) for cls in (Critics, Autodiff, Jacrev))
    arguments = make_inputs(fast, 40, leading_shape=(3,))
    expected = jax.jit(jax.vmap(make_gradient_fn(plain)))(*arguments)
    assert_close(jax.jit(jax.vmap(make_gradient_fn(fast)))(*arguments), expected)
    assert_close(jax.jit(jax.vmap(make_gradient_fn(jacrev)))(*arguments), expected)


def test_a_critic_with_no_action_gradient_gives_finite_gradients():
    critics = Critics(ReluTrunk(9, 2), 3)
    params, obs, action = make_inputs(critics, 8)
    params["trunk"]["1"]["bias"][0] = -1e6
    assert not np.any(critics.q_and_action_grad(params, obs, action)[1][0])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.jit(make_gradient_fn(critics))(params, obs, action)))


def test_another_trunk_gets_its_own_action_gradient():
    class Smooth(ReluTrunk):  # even a subclass must not use the fast gradients
        @nn.compact
        def __call__(self, x):
            return nn.tanh(nn.LayerNorm()(nn.Dense(self.width)(x)))

    critics = Critics(Smooth(9, 1), 3)
    params, obs, action = make_inputs(critics, 8)
    delta = np.array([0, 1e-6, 0])
    difference = (critics.q(params, obs, action + delta) - critics.q(params, obs, action - delta)) / 2e-6
    np.testing.assert_allclose(critics.q_and_action_grad(params, obs, action)[1][..., 1], difference, atol=1e-7)


def test_diversity_is_the_mean_over_pairs():
    action_grads = np.array([[[3.0, 0]], [[0, 2]], [[1, 1]]])  # cosines 0, √½ and √½, each counted twice
    assert ravl.compute_diversity(action_grads) == pytest.approx(4 * 0.5**0.5 / 2)


def test_initial_weights():
    obs, action, key = np.zeros((1, 17)), np.zeros((1, 6)), jax.random.key(0)
    actor = jax.jit(Actor(256, 3).init)(key, obs, action)["params"]
    critics = jax.jit(Critics(ReluTrunk(256, 3), 2).init)(key, obs, action)
    for layer, bound in (
        (actor["trunk"]["0"], 17**-0.5),
        (actor["trunk"]["1"], 1 / 16),
        (actor["log_std"], 1e-3),
        (critics["trunk"]["0"], 1 / 16),
        (critics["head"], 3e-3),
    ):
        assert 0.98 * bound < np.abs(layer["kernel"]).max() <= bound * 1.000001
    np.testing.assert_allclose(critics["trunk"]["2"]["bias"], 0.1, rtol=1e-6)
    assert not np.allclose(*critics["head"]["kernel"])


def test_a_saturated_action_has_the_authors_log_density_in_float32():
    with jax.enable_x64(False):
        actor, obs, noise = Actor(4, 1), np.zeros((1, 2), np.float32), np.zeros((1, 1), np.float32)
        params = jax.tree.map(jnp.zeros_like, actor.init(jax.random.key(0), obs, noise))
        params["params"]["mean"]["bias"] += 50
        expected = -0.5 * np.log(2 * np.pi) - np.log(1e-6)
        assert jax.jit(actor.apply)(params, obs, noise)[1][0] == pytest.approx(expected, abs=1e-4)
