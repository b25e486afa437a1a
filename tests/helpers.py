"""Tiny data and settings that the tests share."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edge_of_reach.common import ModelConfig, Normalizer
from edge_of_reach.envs import load_dataset
from edge_of_reach.training import make_rollout_context

ROOT = Path(__file__).parents[1]
SMALL_MODEL_SIZES = dict(members=3, elites=2, width=16, depth=1, max_epochs=2, batch_size=32)
SMALL_MODEL = ModelConfig(**SMALL_MODEL_SIZES)
SMALL_MODEL_FLAGS = {f"model.{name}": value for name, value in SMALL_MODEL_SIZES.items()}
TINY = dict(epochs=2, updates_per_epoch=4, batch_size=16, width=8, depth=1, eval_episodes=2)
TINY_ROLLOUTS = TINY | dict(rollouts_per_epoch=20, rollout_length=3)


def to_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_command(*arguments, **options):
    return run_python("-m", "edge_of_reach", *arguments, **options)


def require_success(process):
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def read_metrics(seed_path):
    """Each line without its timing, read by a parser that refuses NaN and Infinity."""

    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    text = (Path(seed_path) / "metrics.jsonl").read_text()
    lines = [json.loads(line, parse_constant=reject_constant) for line in text.splitlines()]
    return [{name: value for name, value in line.items() if name != "epoch_seconds"} for line in lines]


def read_policy_arrays(seed_path):
    with np.load(Path(seed_path) / "policy.npz") as arrays:
        return dict(arrays)


def assert_same_run(one, other, tolerance=0.0):
    """`one` may log more metrics than `other`."""
    assert len(read_metrics(one)) == len(read_metrics(other)) > 0
    for line, other_line in zip(read_metrics(one), read_metrics(other), strict=True):
        actual, expected = ({name: np.float64(values[name]) for name in other_line} for values in (line, other_line))
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 10, nan_ok=True)
    assert_same_policy(one, other, tolerance)


def assert_same_policy(one, other, tolerance):
    for name, array in read_policy_arrays(one).items():
        np.testing.assert_allclose(array, read_policy_arrays(other)[name], rtol=0, atol=tolerance)


def make_linear_data(rows=300, obs_size=3, action_size=2, seed=0):
    """Episodes of 10 steps of s′ = s + a₀ / 8 with reward s₀, on values that float16 holds exactly."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(-8, 9, (rows // 10, 10, action_size)) / 8
    states = rng.integers(-16, 17, (rows // 10, 1, obs_size)) / 8
    states = np.concatenate([states, states + np.cumsum(actions[..., :1], axis=1) / 8], axis=1)
    return {
        "observations": np.float32(states[:, :-1].reshape(rows, -1)),
        "actions": np.float32(actions.reshape(rows, -1)),
        "rewards": np.float32(states[:, :-1, 0].ravel()),
        "next_observations": np.float32(states[:, 1:].reshape(rows, -1)),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % 10 == 9,
    }


def save_dataset(path, arrays):
    import h5py

    if str(path).endswith(".npz"):
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return str(path)


def make_context(env, source, true_dynamics=False):
    """A rollout context in the dataset's units, and the dataset."""
    task, data = load_dataset(env, source, states=true_dynamics)
    return make_rollout_context(task, data, Normalizer(), 0.5, true_dynamics), data


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)
