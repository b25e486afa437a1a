"""The other algorithms of Table 3, against float64 updates recorded from OfflineRL-Kit's code."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import ROOT

from edge_of_reach.algorithms import bc, combo, cql, mobile, morel, rambo
from edge_of_reach.benchmarks import reference
from edge_of_reach.common import DynamicsNetwork, EnsembleDynamics, Normalizer, RolloutContext, RolloutState
from edge_of_reach.common.dynamics import Scaler
from edge_of_reach.envs import Transitions, tasks

TASK = tasks.get_builtin_task("hopper", None)
KEY = jax.random.key(0)
SIZES = dict(width=12, batch_size=16)
MODEL_SIZES = dict(members=4, elites=3, width=8)
ROLLOUT_SIZES = dict(model=MODEL_SIZES, rollouts_per_epoch=4)
assert_close = partial(np.testing.assert_allclose, rtol=0, atol=1e-8)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def read_recording(module):
    return dict(np.load(ROOT / f"tests/reference/{module.__name__.rpartition('.')[2]}_updates.npz"))


def load_model(arrays, prefix="model"):
    params = {str(i): {"kernel": arrays[f"{prefix}/{i}/w"], "bias": arrays[f"{prefix}/{i}/b"]} for i in range(5)}
    scaler = Scaler(arrays["model/input_mean"], arrays["model/input_std"], None, None)
    return EnsembleDynamics(params, arrays[f"{prefix}/bounds"], scaler, DynamicsNetwork(8, 4, 12), 3)


def make_context(arrays):
    """Its dataset is all recorded batches."""
    data = Transitions(*(np.concatenate(arrays[f"batch/{name}"]) for name in Transitions._fields))
    return jax.device_put(RolloutContext(TASK, data, None, Normalizer(), data.reward.max()))


def get_draws(arrays, prefix, index=...):
    return [arrays[name][index] for name in sorted(arrays) if name.startswith(f"{prefix}draw/")]


def jit_with_draws(function):
    """`function`, taking first the values that its calls of JAX's samplers return, in order."""

    def call(draws, *arguments):
        remaining = list(draws)

        def replay(key, shape, *_, **__):
            assert remaining[0].shape == tuple(shape)
            return remaining.pop(0)

        with mock.patch.multiple(jax.random, normal=replay, randint=replay):
            uniform = jax.random.uniform  # flax also calls it, to check the shapes of parameters
            with mock.patch.object(jax.random, "uniform", lambda *a, **k: (replay if k else uniform)(*a, **k)):
                output = function(*arguments)
        assert not remaining
        return output

    return jax.jit(call)


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (mobile, ROLLOUT_SIZES | dict(env="hopper-medium-replay", real_ratio=0.25, penalty_weight=1.5)),
        (morel, ROLLOUT_SIZES | dict(env="hopper-medium-replay")),
        (combo, ROLLOUT_SIZES),
        (rambo, ROLLOUT_SIZES),
        (cql, {}),
    ],
)
def test_update_matches_every_recorded_array(module, settings):
    arrays, config = read_recording(module), module.Config(**SIZES, **settings)
    agent, logs = reference.load_weights(jax.jit(partial(module.init, config, TASK))(KEY).agent, arrays), []
    model = () if module is cql else (load_model(arrays) if module is mobile else None,)
    update = jit_with_draws(partial(module.update, config))
    for index, batch in enumerate(reference.read_batches(arrays)):
        agent, log = update(get_draws(arrays, "", index), agent, *model, batch, KEY)
        logs.append(log)
    ours = {f"after/{name}": value for name, value in reference.get_weights(agent).items()}
    ours |= {f"log/{name}": [log[name] for log in logs] for name in logs[0]}
    outputs = [name for name in arrays if name.startswith(("after/", "log/"))]
    assert len(outputs) == 6 * config.depth + 12
    for name in outputs:
        assert_close(ours[name], arrays[name], err_msg=name)


def test_behavior_cloning_matches_every_recorded_array():
    arrays, config = read_recording(bc), bc.Config(**SIZES)
    agent = bc.init(config, TASK, KEY).agent
    arrays |= reference.name_weights(agent.actor.params, "before/actor") | arrays  # the reference has no log σ
    agent, update = (
        agent.replace(actor=reference.load_train_state(agent.actor, arrays, "actor")),
        jax.jit(partial(bc.update, config)),
    )
    for batch, expected_loss in zip(reference.read_batches(arrays), arrays["log/actor_loss"], strict=True):
        agent, log = update(agent, batch, KEY)
        assert_close(log["actor_loss"], expected_loss)
    ours = reference.name_weights(agent.actor.params, "after/actor")
    assert len(names := ours.keys() & arrays.keys()) == 6
    for name in names:
        assert_close(ours[name], arrays[name], err_msg=name)


def test_morels_thresholds_and_halting_step_match_the_recorded_ones():
    arrays = read_recording(morel)
    context = make_context(arrays)
    model = jax.jit(morel.calibrate)(context, load_model(arrays))
    for mode in ("max", "std", "quantile"):
        coef, *expected = arrays[f"threshold/{mode}"].tolist()
        config = morel.Config(env="hopper-medium", threshold_mode=mode, threshold_coef=coef)
        assert_close(halt_values := morel.compute_halt_values(config, context, model), expected)
    state = RolloutState(arrays["batch/obs"][0], np.ones(16, bool), None)
    step = jit_with_draws(partial(morel.rollout_step, config, context))
    output = step(get_draws(arrays, "step/"), model, *halt_values, KEY, state, arrays["batch/action"][0])
    assert 0 < output.metrics["halt_fraction"].mean() < 1
    assert_close(output.obs, arrays["step/obs"])
    assert_close(output.reward, arrays["step/reward"])
    assert np.array_equal(output.terminal | context.is_terminal(output.obs), arrays["step/terminal"])


def test_rambos_model_update_matches_the_recorded_one():
    arrays, config = read_recording(rambo), rambo.Config(**SIZES, **ROLLOUT_SIZES)
    trained = arrays | {name.replace("after/", "before/"): arrays[name] for name in arrays if name.startswith("after/")}
    agent = reference.load_weights(jax.jit(partial(rambo.init, config, TASK))(KEY).agent, trained)
    update = jit_with_draws(partial(rambo.update_model, config, make_context(arrays)))
    model, obs = load_model(arrays), arrays["batch/next_obs"][0]
    for step, index in enumerate(np.arange(64).reshape(4, 16)):
        agent, obs, log = update(get_draws(arrays, "step/", step), agent, model, KEY, obs, index)
        assert_close(obs, arrays["step/obs"][step])
        assert_close(log["model_likelihood_loss"], arrays["step/likelihood_loss"][step])
        assert_close(log["model_adversarial_loss"] / 3e-4, arrays["step/adversarial_loss"][step])
    jax.tree.map(assert_close, rambo.get_current_model(agent, model), load_model(arrays, "model_after"))
