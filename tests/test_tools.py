"""collect, evaluate and sweep."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_MODEL_FLAGS,
    TINY_ROLLOUTS,
    make_linear_data,
    read_policy_arrays,
    require_success,
    run_command,
    save_dataset,
)

from edge_of_reach import load_run
from edge_of_reach.algorithms import ravl
from edge_of_reach.common import Normalizer
from edge_of_reach.envs import datasets, evaluation
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import check_physics, collect, evaluate, sweep
from edge_of_reach.experiments.figures.experiment import Experiment
from edge_of_reach.training import storage

SPECIAL_CHARACTERS = "=a, \"b\" 'c' | d_e 5%"


@pytest.mark.parametrize(
    ("env", "out"), [("hopper", "data.hdf5"), ("Pendulum-v1", "data.npz"), ("walker2d", "mine/walk-v0")]
)
def test_collected_data_loads_as_whole_episodes(env, out, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    facts = collect.collect_dataset(collect.Options(env, out, steps=450))
    task, data = datasets.load_dataset(*([out] if "/" in out else [env, out]))
    assert len(data.transitions.obs) == 450 and data.has_next_obs.all()
    assert (~data.episode_continues).sum() == facts["episodes"] > 2
    np.testing.assert_array_equal(task.termination_fn(data.transitions.next_obs), data.transitions.terminal)
    assert data.transitions.action.std() == pytest.approx(3**-0.5, abs=0.05)
    with pytest.raises(UserError, match="exists already"):
        collect.collect_dataset(collect.Options(env, out))


def test_collected_states_replay_exactly():
    collect.collect_dataset(collect.Options("walker2d", "data.hdf5", steps=500))
    measurements = check_physics.replay_dataset(check_physics.Options("walker2d", "data.hdf5"))
    assert (
        measurements["rows"] + measurements["terminal_rows"] == 500
        and measurements["error_99"] < 1e-5
        and not measurements["flags_that_differ"]
    )


def test_a_saved_policy_acts_alike_in_jax_in_evaluate_in_collect_and_in_the_docs(capsys):

    collect.collect_dataset(collect.Options("Pendulum-v1", "data.npz", steps=400))
    settings = TINY_ROLLOUTS | dict(env="Pendulum-v1", dataset="data.npz", real_ratio=1.0, depth=2, actor_lr=0.1)
    run = Experiment.create(ravl, "runs", **settings).train()
    task, data = datasets.load_dataset("Pendulum-v1", "data.npz")
    expected = (
        2
        * load_run(run.config.run_dir).agent.act(
            Normalizer.fit(data.transitions).normalize_obs(data.transitions.obs), np.zeros((400, 1))
        )[0]
    )
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(
        evaluation.compute_action(read_policy_arrays(run.directory.get_seed_path(0)), data.transitions.obs),
        expected,
        atol=1e-5,
    )

    [snippet] = re.findall(r"```python\n(import numpy.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)
    shutil.copy(run.directory.get_seed_path(0) / "policy.npz", "policy.npz")
    exec(snippet, names := {})
    np.testing.assert_allclose(names["act"](data.transitions.obs), expected, atol=1e-5)

    [returns] = evaluate.evaluate_policies(evaluate.Options(str(run.directory.path), episodes=3)).values()
    env, total = task.make_env(), 0
    obs, _ = env.reset(seed=evaluation.make_episode_seeds(3, 0)[1])
    for _ in range(200):
        obs, reward, *_ = env.step(names["act"](obs))
        total += reward
    assert returns[1] == pytest.approx(total, rel=1e-3)
    with pytest.raises(UserError, match="maps 3 observations to 1 actions, and hopper has 11 and 3"):
        collect.collect_dataset(collect.Options("hopper", "other.npz", "policy.npz"))


def write_constant_policy(obs_size, action_size, mean=0.0):
    heads = {f"w_{head}": np.zeros((1, action_size)) for head in ("mean", "log_std")}
    biases = {"b0": np.zeros(1), "b_mean": np.full(action_size, mean), "b_log_std": np.full(action_size, -5.0)}
    bounds = {"action_low": -np.ones(action_size), "action_high": np.ones(action_size)}
    storage.write_arrays(Path("policy.npz"), {"depth": 1, "w0": np.zeros((obs_size, 1))} | heads | biases | bounds)
    return "policy.npz"


def test_added_noise_is_fixed_within_an_episode_and_spread_evenly_over_episodes():
    collect.collect_dataset(
        collect.Options("point2d", "data.npz", write_constant_policy(2, 2), steps=3000, noise=(0.0, 0.3))
    )
    deviations = np.sort(np.load("data.npz")["actions"].reshape(100, 60).std(axis=1))
    np.testing.assert_allclose(deviations, np.linspace(0, 0.3, 100), atol=0.05)


def test_video(osmesa):
    import imageio.v3 as imageio

    require_success(
        run_command("evaluate", write_constant_policy(11, 3, 1.0), "--env=hopper", "--episodes=1", "--video=hop.mp4")
    )
    frames = imageio.imread("hop.mp4")
    assert len(frames) > 1 and np.abs(np.diff(frames.astype(int), axis=0)).max() > 50


@pytest.mark.parametrize(("name", "runs"), [("table1", 144), ("table3", 432), ("search", 216)])
def test_named_sweeps(name, runs):
    assert len({job.run_directory for job in sweep.plan_jobs(sweep.Options(name=name))}) == runs


def test_a_dry_run_prints_commands_that_a_shell_reads_back_and_starts_nothing(capsys):
    flags = [
        ["eta", "1", "2"],
        ["dataset", f"a/{SPECIAL_CHARACTERS}", f"b/{SPECIAL_CHARACTERS}"],
        ["point2d.goal", "-3 4"],
        ["diagnostics", "true"],
    ]
    sweep.run_sweep(sweep.Options(algorithms=("ravl", "mopo"), seeds=(0, 1), set=flags, dry_run=True))
    head, *lines = capsys.readouterr().out.splitlines()
    assert head == "12 runs: 12 new." and not Path("runs").exists()
    commands = [shlex.split(line) for line in lines]
    assert len({words[-1] for words in commands}) == 12
    assert {f"--dataset=a/{SPECIAL_CHARACTERS}", "--diagnostics", "--eta=1", "-3"} < {*commands[0]}
    with pytest.raises(UserError, match="None of these algorithms has --etta"):
        sweep.plan_jobs(sweep.Options(algorithms=("ravl",), set=[["etta", "1"]]))


def test_a_sweep_survives_a_failure_fits_one_model_and_then_does_nothing(monkeypatch):
    monkeypatch.setenv("EDGE_OF_REACH_CACHE", "cache")
    data = save_dataset(f"{SPECIAL_CHARACTERS}.npz", make_linear_data(action_size=1))
    settings = TINY_ROLLOUTS | SMALL_MODEL_FLAGS
    arguments = ["sweep", "--algorithms", "mopo", "mbpo_offline", "--envs", "Pendulum-v1", "--jobs=2"]
    arguments += [word for name, value in settings.items() for word in ("--set", name, value)]
    first = run_command(*arguments, "--set", "dataset", "missing.npz", data)
    assert first.returncode == 1 and first.stderr.count("missing.npz: no such file") == 2
    logs = {path: path.read_text() for path in Path("runs").glob("*/log.txt")}
    assert sum("model 0:" in text for text in logs.values()) == 1
    assert require_success(run_command(*arguments, "--set", "dataset", data)) == "2 runs: 2 finished.\n"
    assert logs == {path: path.read_text() for path in logs}
    assert require_success(run_command("report")).count("Pendulum-v1: =a, ") == 3  # two configs, and the main table


def test_a_long_run_name_keeps_the_varied_flag_and_the_seed():
    fixed = [[name, "0.125"] for name in ("real-ratio", "eta", "actor-lr", "critic-lr", "alpha-lr", "gamma")]
    fixed += [["updates-per-epoch", "7"], ["rollouts-per-epoch", "7"], ["batch-size", "7"], ["termination", "never"]]
    options = sweep.Options(
        algorithms=("ravl",),
        envs=("halfcheetah-medium-expert",),
        seeds=(4,),
        set=[*fixed, ["rollout-length", "2", "3"]],
    )
    for job, length in zip(sweep.plan_jobs(options), (2, 3), strict=True):
        assert f"_rollout_length={length}_seed4_" in job.run_directory.name and len(job.run_directory.name) < 130


def test_a_sweep_notices_changed_data_as_the_direct_command_does(capsys):
    settings = TINY_ROLLOUTS | dict(real_ratio=1.0, dataset=save_dataset("data.npz", make_linear_data()))
    options = sweep.Options(
        algorithms=("ravl",), envs=("none",), set=[[name, str(value)] for name, value in settings.items()]
    )
    ravl.train(ravl.Config(env="none", **settings))
    assert sweep.run_sweep(options) == [] and "1 runs: 1 finished." in capsys.readouterr().out
    save_dataset("data.npz", make_linear_data(seed=1))
    [job] = sweep.run_sweep(options)
    assert "holds a different run: data: stored data.npz" in job.get_last_error()


def test_evaluate_keeps_the_goal_of_the_run_when_env_is_given():
    ravl.train(ravl.Config(**TINY_ROLLOUTS, point2d={"goal": (0.0, 0.0)}, run_dir="run"))
    stored, named = (evaluate.evaluate_policies(evaluate.Options("run", env)).popitem()[1] for env in (None, "point2d"))
    assert stored.tolist() == named.tolist() and stored.mean() > 10
