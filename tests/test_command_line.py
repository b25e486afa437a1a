"""Flags, presets and mistakes, and files that users copy."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Annotated

import psutil
import pytest
from helpers import (
    ROOT,
    TINY_ROLLOUTS,
    make_linear_data,
    require_success,
    run_command,
    run_python,
    save_dataset,
    to_flags,
)

from edge_of_reach import system
from edge_of_reach.algorithms import dr3, mbpo_offline, mopo, oracle_mbpo, ravl, tandem
from edge_of_reach.envs import d4rl
from edge_of_reach.errors import UserError
from edge_of_reach.ranges import Range
from edge_of_reach.training import RunConfig, with_presets
from edge_of_reach.training.cli import parse_config
from edge_of_reach.training.config import flatten_config


def test_a_preset_fills_what_is_left_out_and_a_flag_wins_even_at_the_default_value():
    config = parse_config(ravl.Config, ["--eta", "1", "--model.max-epochs=20", "--env", "Hopper_MedExp-v2"])
    assert (config.env, config.num_critics, config.eta, config.epochs) == ("hopper-medium-expert", 50, 1, 3000)
    assert (config.rollout_length, config.real_ratio, config.model.max_epochs, config.note) == (1, 0.5, 20, None)
    assert ravl.Config(env="hopper-medexp", eta=1.0, model=config.model) == config
    guessed = parse_config(ravl.Config, ["--env=hopper-random"])
    assert guessed.eta == 100 and "those of hopper-medium" in guessed.note


@pytest.mark.parametrize("env", ["point2d", *d4rl.NAMES])
def test_mbpo_takes_ravls_presets_and_the_oracle_takes_mopos(env):
    for module, source, own in ((mbpo_offline, ravl, {"num_critics"}), (oracle_mbpo, mopo, {"oracle_patch"})):
        ours, theirs = flatten_config(module.Config(env=env)), flatten_config(source.Config(env=env))
        assert {name for name, value in ours.items() if theirs.get(name) != value} == own


def test_every_flag_has_help_and_means_the_same_in_every_file():
    def read_help(cls):
        return dict(re.findall(r"^    (\w+): .*?  # (.+)$", inspect.getsource(cls), re.MULTILINE))

    help_by_name = read_help(RunConfig)
    for module in (ravl, mopo, mbpo_offline, oracle_mbpo, dr3):
        assert module.Config.__bases__ == (RunConfig,)
        for name, text in read_help(module.Config).items():
            assert help_by_name.setdefault(name, text) == text
        assert {field.name for field in dataclasses.fields(module.Config)} - {*help_by_name} <= {
            "model",
            "point2d",
            "preset_key",
        }


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (ravl, dict(real_ratio=1.5), "--real-ratio must be a number that is at least 0 and at most 1"),
        (ravl, dict(epochs=0), "--epochs must be an integer that is at least 1"),
        (ravl, dict(num_critics=1), "diversity loss"),
        (ravl, dict(eta=float("nan")), "--eta"),
        (ravl, dict(updates_per_epoch=10**12), "Use fewer --updates-per-epoch"),
        (ravl, dict(gamma=1.0), "--gamma"),
        (ravl, dict(eval_episodes=10**9), "--eval-episodes must be"),
        (ravl, dict(depth=10**5), "--depth must be"),
        (ravl, dict(width=10**6), "smaller networks"),
        (ravl, dict(seed=-1), "--seed"),
        (ravl, dict(precision="half"), "--precision must be one of"),
        (ravl, dict(real_ratio=0.5), "requires --dataset"),
        (ravl, dict(env="hopper"), "comes with no data"),
        (ravl, dict(env="CartPole-v1"), "flat Box spaces"),
        (ravl, dict(env="hopper-medium"), "Put the file at"),
        (ravl, dict(termination="nowhere.py:rule"), "cannot load"),
        (oracle_mbpo, dict(env="Pendulum-v1", dataset="data.npz"), "True dynamics need"),
        (oracle_mbpo, dict(env="hopper", oracle_patch=True), "only for --env point2d"),
        (dr3, dict(sarsa=True), "--real-ratio 1"),
        (tandem, dict(env="pong"), "No game is called"),
        (tandem, dict(shared_layers=3), "cannot exceed"),
    ],
)
def test_mistakes_are_refused_before_a_run_starts(module, settings, message):
    save_dataset("data.npz", make_linear_data(action_size=1))
    with pytest.raises(UserError, match=message):
        module.train(module.Config(**settings))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ravl", "--env", "walker2d-medum"], "Did you mean walker2d-medium?"),
        (["mopo", "--model.elites", "9"], "cannot exceed --model.members"),
        (["rval"], "Did you mean ravl?"),
    ],
)
def test_a_mistake_ends_in_a_few_lines_and_no_traceback(arguments, message):
    process = run_command(*arguments)
    assert process.returncode != 0 and message in process.stderr
    assert "Traceback" not in process.stderr and len(process.stderr.splitlines()) < 8


def test_importing_an_algorithm_starts_no_backend_and_loads_nothing_heavy():
    code = "import sys, jax, edge_of_reach.algorithms.ravl; print(*sys.modules); "
    code += "jax.config.update('jax_num_cpu_devices', 3)"  # fails once a backend has started
    assert not {"mujoco", "wandb", "orbax.checkpoint", "minari", "matplotlib", "torch"} & {
        *require_success(run_python("-c", code)).split()
    }


def test_a_lone_copy_runs_beside_other_common_and_envs_and_an_edit_is_a_new_run():
    for name in ("common", "envs"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise ImportError('the wrong package')")
    source = (ROOT / "algorithms/ravl.py").read_text()
    Path("mine.py").write_text(source)
    assert "Seed 0 finished 2 epochs" in require_success(run_python("mine.py", *to_flags(TINY_ROLLOUTS)))
    assert next(Path("runs").iterdir()).name.startswith("mine_point2d")
    Path("mine.py").write_text(source.replace("config.eta * compute", "2 * config.eta * compute"))
    assert "trained with other code. Changed: mine.py." in run_python("mine.py", *to_flags(TINY_ROLLOUTS)).stderr


def test_fields_accept_any_value_unless_they_declare_a_range():
    @with_presets(lambda env: {})
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(RunConfig):
        tau: float = -100.0
        warmup_updates: int = 0
        clip: Annotated[float, Range(-1, 1)] | None = None

    assert parse_config(Config, ["--tau=-5", "--warmup-updates=-1", "--clip=-1"]) == Config(
        tau=-5, warmup_updates=-1, clip=-1
    )
    with pytest.raises(UserError, match="--clip must be a number that is at least -1 and at most 1, not 2"):
        Config(clip=2)


def test_replacing_the_env_cannot_keep_another_preset():
    with pytest.raises(UserError, match="would keep the preset of point2d"):
        dataclasses.replace(ravl.Config(), env="hopper-medium")
    assert dataclasses.replace(ravl.Config(env="hopper-medium"), seed=1).eta == 100


@pytest.mark.parametrize(
    ("cgroup", "path"), [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/memory.limit_in_bytes")]
)
def test_a_cgroup_memory_limit_is_respected(cgroup, path, monkeypatch):
    Path(path).parent.mkdir()
    Path(path).write_text(f"{psutil.Process().memory_info().rss + 2**28}\n")
    Path("cgroup").write_text(f"1:cpu:/\n{cgroup}\n")
    monkeypatch.setattr(system, "CGROUP_ROOT", Path())
    monkeypatch.setattr(system, "PROCESS_CGROUPS", Path("cgroup"))
    with pytest.raises(UserError, match=r"needs 1\.\d GiB, and 0\.\d GiB are free"):
        ravl.train(ravl.Config(rollouts_per_epoch=500_000))


def test_a_model_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(UserError, match="The model with its optimizer needs"):
        ravl.train(ravl.Config(env="none", model={"width": 10**6}, **TINY_ROLLOUTS), make_linear_data())


def test_the_help_describes_each_command():
    lines = require_success(run_command("--help")).splitlines()
    commands = [line.split(maxsplit=1) for line in lines if line.startswith("  ")]
    assert len(commands) > 25 and all(len(description.split()) > 3 for _, description in commands)
