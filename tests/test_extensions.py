"""Each edit of docs/new-algorithm.md, applied to a copy outside the checkout."""

import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_MODEL,
    TINY_ROLLOUTS,
    find_code_blocks,
    make_linear_data,
    read_metrics,
    read_policy_arrays,
    require_success,
    run_command,
    run_python,
)

from edge_of_reach import UserError, load_run
from edge_of_reach.algorithms import ravl
from edge_of_reach.envs import evaluation, load_dataset, pixel_tasks
from edge_of_reach.experiments import collect, evaluate
from edge_of_reach.experiments.algorithm_files import import_algorithm
from edge_of_reach.training import storage

SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/new-algorithm.md").read_text(), re.S | re.M))
DATA = make_linear_data()
SETTINGS = TINY_ROLLOUTS | dict(env="none", model=SMALL_MODEL, real_ratio=0.5, num_critics=2, normalize=False)


def apply_edits(title):
    """Write my_ravl.py with the edits of the section whose title starts with `title`, and import it."""
    [section] = [text for name, text in SECTIONS.items() if name.startswith(title)]
    source = (ROOT / "algorithms/ravl.py").read_text()
    for edit in find_code_blocks(section, "diff"):
        lines = [line or " " for line in edit.splitlines()]
        before, after = ("".join(line[1:] + "\n" for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    for module_source in find_code_blocks(section, "python"):
        Path(module_source.splitlines()[0].removeprefix("# ")).write_text(module_source)
    Path("my_ravl.py").write_text(source)
    return import_algorithm("my_ravl.py")


def train(module, data=DATA, **values):
    return module.train(module.Config(**SETTINGS | values), data)[0]["folder"]


def make_numpy_actor(seed_path):
    """The documented NumPy code, on a seed's policy.npz."""
    [snippet] = [code for code in find_code_blocks((ROOT / "docs/runs.md").read_text(), "python") if "def act" in code]
    shutil.copy(seed_path / "policy.npz", "policy.npz")
    exec(snippet, names := {})
    return names["act"]


def test_a_new_flag_and_loss_term():
    module, data = apply_edits("A flag"), DATA | {"actions": 0.9 + DATA["actions"] / 10}
    data["actions"][0] = -1
    settings = dict(real_ratio=1.0, updates_per_epoch=200, actor_lr=1e-2, bc_weight=100.0)
    cloned, delayed = (read_metrics(train(module, data, **settings, warmup_updates=count))[-1] for count in (0, 400))
    assert cloned["bc_loss"] < 0.5 * delayed["bc_loss"]


@pytest.mark.parametrize("title", ["A SiLU actor", "LayerNorm"])
def test_a_custom_actor_is_the_network_that_is_evaluated(title, monkeypatch):
    module, steps, run_episodes = apply_edits(title), [], evaluation.run_episodes
    monkeypatch.setattr(
        evaluation, "run_episodes", lambda *args: (steps.append(step) or step for step in run_episodes(*args))
    )
    collect.collect_dataset(collect.Options("Pendulum-v1", "data.npz", steps=400))
    steps.clear()
    seed_path = train(module, "data.npz", env="Pendulum-v1", real_ratio=1.0, epochs=1, actor_lr=0.03, normalize=True)
    evaluate.evaluate_policies(evaluate.Options(str(seed_path), episodes=2))
    assert len(steps) == 400  # 200 during training, and 200 in `evaluate`

    run, obs = load_run(seed_path.parent), np.concatenate([step.obs for step in steps])
    raw_obs = load_dataset("Pendulum-v1", "data.npz")[1].transitions.obs
    inputs = (obs - raw_obs.mean(axis=0)) / raw_obs.std(axis=0)
    expected = 2 * run.agent.actor.apply_fn({"params": run.agent.actor.params}, inputs, np.zeros((len(obs), 1)))[0]
    assert np.std(expected) > 0.05
    np.testing.assert_allclose(np.concatenate([step.action for step in steps]), expected, atol=1e-4)
    np.testing.assert_allclose(run.actor(obs), expected, atol=1e-4)
    with pytest.raises(KeyError):
        make_numpy_actor(seed_path)(obs)
    with pytest.raises(UserError, match="custom actor"):
        collect.collect_dataset(collect.Options("Pendulum-v1", "other.npz", "policy.npz"))


def test_an_edit_of_the_shared_actor_is_not_exported_as_relu(monkeypatch):
    monkeypatch.setattr("flax.linen.relu", jax.nn.silu)
    assert "w0" not in read_policy_arrays(train(ravl, real_ratio=1.0, width=9))


def test_optimizers_and_target_entropy():
    module = apply_edits("Optimizers")
    run = load_run((seed_path := train(module, real_ratio=1.0, actor_lr=1.0)).parent)
    initial = module.init(run.config, run.task, jax.random.PRNGKey(0)).agent.actor.params
    changes = jax.tree.leaves(jax.tree.map(np.subtract, run.agent.actor.params, initial))
    assert 0.01 < np.sqrt(sum(np.sum(change**2) for change in changes)) <= 8 * 0.01  # eight clipped steps
    assert read_metrics(seed_path)[-1]["alpha"] > 1 > read_metrics(train(ravl, real_ratio=1.0))[-1]["alpha"]


def test_an_extra_network_trains_and_resumes():
    module = apply_edits("An extra network")
    for epochs in (1, 2):
        seed_path = train(module, real_ratio=1.0, updates_per_epoch=150, epochs=epochs)
    reward_net = load_run(seed_path.parent).agent.extra["reward_net"]
    assert reward_net.step == 300 and read_metrics(seed_path)[-1]["reward_loss"] < 1e-3
    np.testing.assert_allclose(reward_net.params["params"]["kernel"][:, 0], [1, 0, 0], atol=0.01)  # the reward is s₀


def test_a_loss_receives_the_model_and_a_key():
    penalized, plain = (read_metrics(train(module))[0] for module in (apply_edits("A loss that samples"), ravl))
    assert penalized["rollout_reward"] == pytest.approx(plain["rollout_reward"])
    assert penalized["td_loss"] != pytest.approx(plain["td_loss"], rel=0.1) and penalized["q_mean"] < plain["q_mean"]


def test_a_rollout_step_terminates_and_logs():
    module = apply_edits("A rollout step")
    assert "--halt-reward" in require_success(run_python("my_ravl.py", "--help"))
    always, never = (read_metrics(train(module, halt_threshold=threshold))[0] for threshold in (-1.0, 1e9))
    assert (always["rollout_rows"], always["halt_fraction"], always["rollout_reward"]) == (20, 1, -100)
    assert (never["rollout_rows"], never["halt_fraction"]) == (60, 0)


def test_the_simulator_termination_and_saved_policies_respect_normalization():
    module = apply_edits("Normalization")
    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=400))
    settings = dict(env="hopper", dynamics="true", epochs=1, rollouts_per_epoch=200, actor_lr=0.01)
    seed_path = train(module, "data.npz", **settings)
    normalized, raw = read_metrics(seed_path)[0], read_metrics(train(ravl, "data.npz", **settings))[0]
    # Both initial policies are nearly unit Gaussians, so their rollouts are nearly the same.
    assert normalized["rollout_rows"] == pytest.approx(raw["rollout_rows"], abs=3) and 500 < raw["rollout_rows"] < 590
    assert normalized["rollout_reward"] == pytest.approx(4 * (raw["rollout_reward"] - 1), abs=0.03)
    run, obs = load_run(seed_path.parent), load_dataset("hopper", "data.npz")[1].transitions.obs
    expected = run.agent.act((obs - obs.mean(axis=0)) / obs.std(axis=0), np.zeros((400, 3)))[0]
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(make_numpy_actor(seed_path)(obs), expected, atol=1e-4)
    stored_obs = np.asarray(run.state.buffer.transitions.next_obs[: run.state.buffer.size])
    assert abs(stored_obs[:, 0].mean()) < 1  # a raw height is about 1.25


def test_another_dynamics_model_is_cached_by_its_code_and_data(capsys, monkeypatch):
    monkeypatch.setenv("EDGE_OF_REACH_CACHE", "cache")
    module = apply_edits("Another dynamics model")
    run = load_run(train(module).parent)
    next_obs, reward = run.dynamics(None, DATA["observations"], DATA["actions"])
    np.testing.assert_allclose(next_obs, DATA["next_observations"], atol=1e-2)
    np.testing.assert_allclose(reward, DATA["rewards"], atol=1e-2)
    assert "cached model" not in capsys.readouterr().out
    train(module, run_dir="same model")
    assert "using the cached model" in capsys.readouterr().out

    train(module, run_dir="other arrays", normalize=True)
    Path("my_ravl.py").write_text(Path("my_ravl.py").read_text().replace("x.T @ y", "2 * x.T @ y"))
    edited = storage.read_arrays(train(import_algorithm("my_ravl.py"), run_dir="other code") / "model.npz")
    np.testing.assert_allclose(edited["kernel"], 2 * run.model.kernel, atol=1e-2)
    assert "members-0-kernel" in storage.read_arrays(train(ravl) / "model.npz")
    assert "cached model" not in capsys.readouterr().out and len(list(Path("cache/models").glob("*.npz"))) == 4


def test_the_documented_commands_on_a_copy_that_imports_a_sibling_module(capsys, monkeypatch):
    apply_edits("LayerNorm")
    [commands], [snippet] = (find_code_blocks(SECTIONS["Running it"], language) for language in ("sh", "python"))
    outputs = []
    for program, *arguments in map(shlex.split, commands.splitlines()):
        outputs.append(require_success((run_python if program == "python" else run_command)(*arguments)))
    assert "4 runs: 4 new." in outputs[1] and "my\\_ravl (copy" in outputs[2] and "over 10 episodes" in outputs[3]
    exec(snippet, names := {})
    assert names["run"].critics([1.0, -2.0], names["action"]).shape == (16,)
    assert "LayerNorm_0" in names["run"].agent.critic.params["trunk"]

    Path("trunks.py").write_text(Path("trunks.py").read_text().replace("nn.relu", "nn.tanh"))
    with pytest.raises(UserError, match="trunks.py changed since"):
        load_run("runs/trial")
    assert "4 runs: 2 finished, 2 changed." in require_success(
        run_command(*shlex.split(commands.splitlines()[1])[1:], "--dry-run")
    )

    # The stored source is never executed, also from inside the run directory.
    [stored_source] = Path("runs/trial/code").glob("*/my_ravl.py")
    assert stored_source.read_text() == Path("my_ravl.py").read_text()
    monkeypatch.chdir(stored_source.parent)
    with pytest.raises(UserError, match="code in a run directory is never executed"):
        load_run("../..", allow_code_change=True)


def test_a_custom_pixel_actor_is_the_network_that_is_evaluated():
    source = (ROOT / "algorithms/ravl_pixels.py").read_text()
    constant = "lambda params, state: apply_actor(params, state)._replace(mode=jnp.ones((*state.shape[:-1], 2)))"
    Path("my_pixels.py").write_text(source.replace("apply_fn=apply_actor", f"apply_fn={constant}"))
    module = import_algorithm("my_pixels.py")
    model = dict(channels=1, max_epochs=1, batch_size=2, sequence_length=4, memory=4, hidden=4, members=1)
    sizes = dict(
        epochs=1, updates_per_epoch=1, batch_size=2, width=4, depth=1, num_critics=1, rollout_length=2, eval_episodes=1
    )
    [result] = module.train(module.Config(**sizes, model=model, dataset=str(ROOT / "tests/format_1/episodes")))
    [[evaluated]] = evaluate.evaluate_policies(evaluate.Options(str(result["folder"]), episodes=1)).values()
    for actual, entropy in ((result["eval_return"], (0, 1)), (evaluated, (0,))):
        [seed] = evaluation.make_episode_seeds(1, *entropy)
        assert actual == pytest.approx(
            pixel_tasks.run_episode(pixel_tasks.POINT, lambda _: np.ones(2), seed)["reward"].sum()
        )
