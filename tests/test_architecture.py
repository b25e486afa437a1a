"""The direction of imports, the public API, and what a run leaves behind in its host process."""

import ast
import difflib
import importlib
import os

import pytest
from helpers import ROOT, TINY_ROLLOUTS, require_success, run_python

# A package may import only those after it.
LAYERS = ("benchmarks", "experiments", "algorithms", "dreamer", "training", "common", "envs")
PUBLIC_PACKAGES = ("edge_of_reach", *(f"edge_of_reach.{name}" for name in LAYERS[3:]))


def find_imports(path):
    """(module, name) for each import in a file, including those inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert len(paths) > 3
    for path in paths:
        for module, name in find_imports(path):
            root, imported, *_ = f"{module}.{name}".split(".")
            assert root != "edge_of_reach" or imported not in LAYERS[: LAYERS.index(package)], (
                f"{path} imports {module}"
            )


def test_algorithms_import_only_the_public_api():
    imports = [item for path in (ROOT / "algorithms").glob("*.py") for item in find_imports(path)]
    imports = [(module, name) for module, name in imports if module.startswith("edge_of_reach")]
    assert len(imports) > 100
    for module, name in imports:
        assert module in PUBLIC_PACKAGES and name in importlib.import_module(module).__all__, (module, name)


def test_common_does_no_io_and_takes_no_untyped_config():
    allowed = {
        "abc",
        "chex",
        "collections",
        "dataclasses",
        "edge_of_reach",
        "flax",
        "functools",
        "jax",
        "math",
        "numpy",
        "optax",
        "typing",
    }
    for path in (ROOT / "common").glob("*.py"):
        assert {module.partition(".")[0] for module, _ in find_imports(path)} <= allowed, path
        calls = {ast.unparse(node.func) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)}
        assert (
            not calls & {"open", "print", "np.load", "np.save", "np.savez"} and "config: Any" not in path.read_text()
        ), path


def test_ravl_differs_from_mbpo_only_by_its_critics_and_dynamics_option():
    def read_functions(name):
        nodes = ast.parse((ROOT / f"algorithms/{name}.py").read_text()).body
        return {node.name: ast.unparse(node).splitlines() for node in nodes if isinstance(node, ast.FunctionDef)}

    mbpo, ravl = read_functions("mbpo_offline"), read_functions("ravl")
    assert {name for name in ravl if ravl[name] != mbpo.get(name)} == {
        "get_preset",
        "compute_diversity",
        "critic_loss",
        "train",
    }
    assert all("true_dynamics" in line for line in difflib.ndiff(mbpo["train"], ravl["train"]) if line[0] == "+")


def test_importing_and_training_leave_the_host_settings_unchanged():
    program = f"""
import logging, os, signal, jax, threadpoolctl
import gymnasium  # its import sets a variable for pygame

def get_settings():
    levels = {{name: logging.getLogger(name).level for name in ("", "absl", "jax")}}
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(jax.config.values), dict(os.environ), levels, list(logging.root.handlers), signals

before = get_settings()
from edge_of_reach.algorithms import oracle_mbpo
from edge_of_reach.experiments import collect
collect.collect_dataset(collect.Options("hopper", "data.npz", steps=100))
for epochs in (1, 2):
    values = {TINY_ROLLOUTS} | dict(env="hopper", dataset="data.npz", epochs=epochs, precision="bfloat16", wandb=True)
    oracle_mbpo.train(oracle_mbpo.Config(**values))
for old, new in zip(before, get_settings()):
    if isinstance(old, dict):  # importing a library may define further JAX options
        changed = {{name: new.get(name) for name in old if old[name] != new.get(name)}}
        assert not changed, changed
    else:
        assert old == new, (old, new)
assert before[1] == dict(os.environ), os.environ.keys() - before[1].keys()
"""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "MUJOCO_", "PYOPENGL"))
    }
    assert "finished 2 epochs" in require_success(run_python("-c", program, env=environment))
