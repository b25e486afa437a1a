import ctypes.util
import os
from pathlib import Path

import jax
import pytest

from edge_of_reach.training.devices import use_compilation_cache

# At the tests' sizes, LLVM's optimizations take far longer than they save.
FAST_COMPILATION = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # later versions have only the emitters that are slower to compile
    FAST_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{FAST_COMPILATION} {os.environ.get('XLA_FLAGS', '')}"


@pytest.fixture(scope="session", autouse=True)
def sandbox(tmp_path_factory):
    """No test reads the user's data or caches, or reaches the network."""
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGE_OF_REACH_CACHE", str(shared / "cache"))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(shared / "cache/compiled"))  # also beside another model cache
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        patch.setenv("EDGE_OF_REACH_OFFLINE", "1")
        patch.setenv("EDGE_OF_REACH_MIRRORS", "http://127.0.0.1:9")
        patch.setenv("D4RL_DATASET_DIR", str(root / "d4rl"))
        patch.setenv("MINARI_DATASETS_PATH", str(root / "minari"))
        patch.setenv("HF_HOME", str(root / "hub"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(root / "wandb"))
        with use_compilation_cache():
            yield


@pytest.fixture(autouse=True)
def in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("EDGE_OF_REACH_TEST_DATA")
    if not directory:
        pytest.skip("EDGE_OF_REACH_TEST_DATA does not name a directory with subsets of D4RL (docs/development.md)")
    return Path(directory) / "data"


@pytest.fixture
def osmesa(monkeypatch):
    """Subprocesses render without a display."""
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("rendering without a display needs OSMesa (Debian: libosmesa6)")
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
