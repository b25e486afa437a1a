"""Compiler settings and the environment of parallel runs. Every compiler checks the names of a GPU's settings."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers import ROOT, require_success

from edge_of_reach.experiments import launch
from edge_of_reach.training.devices import get_compiler_options


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_this_version_of_jax_knows_every_setting(backend, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    options = get_compiler_options(backend)
    assert options
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_setting"):
        jax.jit(lambda x: x + 1, compiler_options=options | {"xla_no_such_setting": 0})(1)


def test_the_users_own_flag_replaces_that_setting_alone(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    ours = get_compiler_options("gpu")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    assert ours.keys() - get_compiler_options("gpu").keys() == {"xla_gpu_autotune_level"}


@pytest.mark.parametrize(
    ("max_parallel", "user_value", "expected"), [(1, None, "None"), (2, None, "false"), (2, "true", "true")]
)
def test_parallel_runs_do_not_reserve_the_gpu_unless_the_user_says_so(max_parallel, user_value, expected, monkeypatch):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.setenv(name, user_value) if user_value else monkeypatch.delenv(name, raising=False)
    job = launch.Job([sys.executable, "-c", f"import os; print(os.getenv('{name}'))"], Path("run"), {})
    assert launch.run_locally([job], max_parallel) == []
    assert job.get_last_error() == expected


def test_the_gpu_script_resumes_and_finishes_at_tiny_sizes():
    def run_script(minutes):
        environment = os.environ | {"REHEARSAL": "1", "PYTHON": sys.executable}
        return subprocess.run(
            [ROOT / "benchmarks/gpu.sh", "out", minutes], env=environment, capture_output=True, text=True
        )

    assert run_script("0").returncode == 75
    assert (
        require_success(run_script("20")).count("hopper-medium-replica.hdf5 (") == 4
    )  # three runs, and the main table
    assert (
        Path("out/tensorfloat32-mopo.json").exists() and len(list(Path("out/runs").glob("*/seed_0/result.json"))) == 3
    )
    assert "3 runs" not in require_success(run_script("20"))
