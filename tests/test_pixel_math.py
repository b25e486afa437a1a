"""The pixel agent's equations and layers, against worked examples and independent implementations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

from edge_of_reach.algorithms import ravl_pixels
from edge_of_reach.common import TrainState
from edge_of_reach.dreamer import (
    Frames,
    FrozenModel,
    TruncatedNormal,
    WorldModel,
    WorldModelConfig,
    apply_actor,
    make_optimizer,
)
from edge_of_reach.dreamer.layers import downsample, elu, upsample
from edge_of_reach.dreamer.world_model import make_world_model, sample_state
from edge_of_reach.dreamer.world_model_training import balanced_kl

KEY = jax.random.PRNGKey(0)
NARROW = WorldModelConfig(channels=1, memory=3, hidden=4, categoricals=2, classes=2, members=2, width=4, depth=1)


def random_model():
    shapes, rng = jax.eval_shape(lambda: make_world_model(NARROW, 1, KEY)), np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), float), shapes)


def test_the_lambda_return_takes_the_lowest_critic_at_each_step():
    config = ravl_pixels.Config(gamma=0.5, return_lambda=0.75)
    reward, critics = jnp.array([[1.0], [2], [3]]), jnp.array([[[8.0], [20], [4]], [[12], [16], [40]]])
    # The lowest values are 8, 16, 4: y₂ = 3 + 4 / 2, y₁ = 2 + (16 / 4 + 15 / 4) / 2, y₀ = 1 + (2 + 4.40625) / 2.
    assert ravl_pixels.lambda_return(config, reward, critics)[:, 0].tolist() == [4.203125, 5.875, 5]
    assert ravl_pixels.lambda_return(config, reward, critics[1:])[2, 0] == 23


def test_the_penalty_is_the_mean_distance_of_the_heads_from_their_average():
    def penalty(*heads):
        last = {"kernel": jnp.zeros((len(heads), 3, 4)), "bias": jnp.log(jnp.array(heads))}
        model = random_model()._replace(priors={"0": last})
        return jax.value_and_grad(lambda z: ravl_pixels.compute_uncertainty(model, z[None])[0])(jnp.ones(7))

    # The average is (0.5, 0.5, 0.5, 0.5). The heads lie (0.3, 0.3, 0.4, 0.4), the same, and 0 away from it.
    apart, _ = penalty([0.8, 0.2, 0.9, 0.1], [0.2, 0.8, 0.1, 0.9], [0.5] * 4)
    assert apart == pytest.approx(2 * math.sqrt(0.5) / 3)
    alone, action_grad = penalty([0.8, 0.2, 0.9, 0.1])
    assert alone == 0 and not action_grad.any()


def test_the_kl_term_is_balanced_and_has_a_free_nat_on_the_batch_mean():
    p, q = np.array([0.9, 0.1]), np.array([0.1, 0.9])
    kl, gradient = 0.8 * math.log(9), jax.value_and_grad(partial(balanced_kl, kl_balance=0.8, free_nats=1.0), (0, 1))
    value, (posterior, prior) = gradient(np.log(p)[None, None], np.log(q)[None, None])
    assert value == pytest.approx(kl)
    np.testing.assert_allclose(prior[0, 0], 0.8 * (q - p), rtol=1e-5)
    np.testing.assert_allclose(posterior[0, 0], 0.2 * p * (np.log(p / q) - kl), rtol=1e-5)
    # Beside a row that agrees, the mean is 0.88 nats.
    value, grads = gradient(np.log([[p], [q]]), np.log([[q], [q]]))
    assert value == 1 and not np.any(grads)


def test_an_action_is_paired_with_the_image_that_it_led_to():
    model, action, seen = (random_model(), jnp.linspace(-1, 1, 9)[:, None], jnp.linspace(-1, 1, 36).reshape(9, 4))

    @jax.jit
    def states(action, seen):
        return FrozenModel(model, seen).sample_initial_states(KEY, Frames(None, action, None, jnp.array([4])), 1, 4)

    def first_changed(other):
        changed = np.flatnonzero((other != states(action, seen)).any(axis=1))
        return changed[0] + 4 if len(changed) else None

    # Rows 4 to 7 are drawn. Row t's action and image both reach state t, and the first row's action is unknown.
    assert [first_changed(states(action.at[t].add(1), seen)) for t in range(3, 9)] == [None, None, 5, 6, 7, None]
    assert [first_changed(states(action, -50 * jnp.eye(9)[t][:, None] + seen)) for t in (3, 4, 8)] == [None, 4, None]
    np.testing.assert_allclose(
        model.get_recurrent_state(states(action, seen)[1]),
        model.gru_step(states(action, seen)[0], action[5]),
        atol=1e-6,
    )


def test_both_losses_on_a_model_with_known_values():
    class Walk(WorldModel):
        """z′ = z + 1 whatever the action, with reward z and heads that disagree by 0.5."""

        num_members = 2

        def imagine_step(self, key, state, action):
            return state + 1

        def predict_reward(self, state):
            return state[..., 0]

        def get_recurrent_state(self, state):
            return state

        def compute_prior_logits(self, member, memory):
            return jnp.log(0.5 + (2 * member - 1) * jnp.array([1, -1]) / math.sqrt(8)) + 0 * memory[..., None]

    config = ravl_pixels.Config(gamma=0.5, return_lambda=1.0, rollout_length=3, penalty_weight=2.0, entropy_weight=0.0)
    critics = {"0": {"kernel": jnp.array([[[2.0]], [[4.0]]]), "bias": jnp.zeros((2, 1))}}
    actor = {"0": {"kernel": jnp.zeros((1, 2)), "bias": jnp.zeros(2)}}
    state = ravl_pixels.State(TrainState(0, apply_actor, actor, None, None), None, critics, 0, KEY)
    loss, trajectory = ravl_pixels.actor_loss(config, state, Walk(*[None] * 6), KEY, jnp.ones((1, 1)), actor)
    # z = 1, 2, 3, 4, the penalized rewards are 0, 1, 2, and the lower critic ends at 8.
    assert trajectory.targets[:, 0].tolist() == pytest.approx([2, 4, 6])
    assert loss == pytest.approx(-(4 + 6 / 2) / 2)
    # The first critic is right, and the second is off by 2, 4 and 6.
    assert ravl_pixels.critic_loss(config, trajectory, critics)[0] == pytest.approx((2 + 8 / 2 + 18 / 4) / 3)


def test_the_gru_follows_its_equations():
    model, state, action = jax.tree.map(np.float64, random_model()), np.linspace(-1, 1, 7), np.array([0.3])
    cell, memory = model.cell, state[4:]
    x = np.r_[state[:4], action] @ cell["in"]["kernel"] + cell["in"]["bias"]
    gates = np.r_[np.where(x > 0, x, np.expm1(x)), memory] @ cell["gates"]["kernel"] + cell["gates"]["bias"]
    gates = (gates - gates.mean()) / np.sqrt(gates.var() + 1e-3) * cell["scale"] + cell["shift"]
    reset, update = stats.logistic.cdf([gates[:3], gates[6:] - 1])
    expected = update * np.tanh(reset * gates[3:6]) + (1 - update) * memory
    np.testing.assert_allclose(model.gru_step(state, action), expected, atol=1e-5)


def test_samples_are_one_hot_with_the_gradient_of_their_probabilities():
    logits, memory = jnp.log(jnp.tile(jnp.array([0.25, 0.75]), (4000, 1, 1))), jnp.zeros((4000, 0))
    sample, vjp_fn = jax.vjp(lambda logits: sample_state(KEY, logits, memory), logits)
    assert set(sample.ravel().tolist()) == {0, 1} and sample[:, 1].mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(vjp_fn(sample * 0 + jnp.array([1, 0]))[0][0, 0], [3 / 16, -3 / 16], rtol=1e-5)


@pytest.mark.parametrize(("mode", "scale"), [(0.3, 0.5), (-1.0, 0.1), (0.9, 2.1)])
def test_the_truncated_normal_is_scipys(mode, scale):
    ours = TruncatedNormal(jnp.full((20_000, 1), mode), jnp.full((20_000, 1), scale))
    theirs = stats.truncnorm((-1 - mode) / scale, (1 - mode) / scale, mode, scale)
    assert ours.entropy()[0] == pytest.approx(theirs.entropy(), abs=1e-4)
    assert stats.kstest(np.ravel(ours.sample(KEY)), theirs.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("layer", "image_size", "kernel_size"), [("down", 9, 4), ("down", 4, 4), ("up", 1, 5), ("up", 5, 5), ("up", 3, 6)]
)
def test_convolutions_and_their_gradients_are_jaxs_own(layer, image_size, kernel_size):
    layout, rng = ("NHWC", "HWIO", "NHWC"), np.random.default_rng(0)
    pairs = {
        "down": (downsample, lambda x, w: lax.conv_general_dilated(x, w, (2, 2), "VALID", None, None, layout)),
        "up": (upsample, lambda x, w: lax.conv_transpose(x, w, (2, 2), "VALID", None, layout, True)),
    }
    inputs = (
        rng.normal(size=(2, image_size, image_size, 3)),
        rng.normal(size=(kernel_size, kernel_size, *((3, 4) if layer == "down" else (4, 3)))),
    )
    with jax.enable_x64():
        ours, theirs = (
            jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sum(jnp.sin(f(*a))), (0, 1)))(*inputs) for f in pairs[layer]
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), ours, theirs)


def test_elu_is_jaxs_own():
    x = jnp.array([-200, -3, -0.01, 0.5, 200])
    np.testing.assert_allclose(*(jax.vmap(jax.value_and_grad(f))(x) for f in (elu, jax.nn.elu)), atol=1e-6)


def test_weight_decay_does_not_scale_with_the_learning_rate():
    adam, weight = make_optimizer(0.0), jnp.array(2.0)
    assert adam.update(jnp.ones(()), adam.init(weight), weight)[0] == pytest.approx(-2e-6)


def test_the_defaults_have_the_papers_sizes():
    config = ravl_pixels.Config(env="Walker_Walk_medexp")
    model = jax.eval_shape(lambda: make_world_model(config.model, 6, KEY))
    assert config.env == "walker-walk-medium-expert" and (config.num_critics, config.epochs) == (5, 2400)
    assert [model.encoder[str(i)]["kernel"].shape[-1] for i in range(4)] == [48, 96, 192, 384]
    assert model.decoder["in"]["kernel"].shape == (1224, 1536) and model.priors["1"]["bias"].shape == (7, 1024)
    assert jax.eval_shape(WorldModel.decode, model, jnp.zeros((2, 1224))).shape == (2, 64, 64, 3)
