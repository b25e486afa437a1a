"""The real script, killed and stopped. EDGE_OF_REACH_TEST_KILLS raises the number of kills."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL_MODEL_FLAGS,
    TINY,
    TINY_ROLLOUTS,
    assert_same_run,
    make_linear_data,
    read_metrics,
    save_dataset,
    to_flags,
)

from edge_of_reach.algorithms import bc
from edge_of_reach.training import loop, run
from edge_of_reach.training.checkpoints import Checkpoints

KILLS = int(os.environ.get("EDGE_OF_REACH_TEST_KILLS", "4"))


def start_run(name, **settings):
    """A run with a model cache of its own. Compiled programs are shared."""
    model = SMALL_MODEL_FLAGS | {"model.max_epochs": 5 * KILLS}
    settings = (
        TINY_ROLLOUTS | model | dict(env="Pendulum-v1", dataset="data.npz", run_dir=name, epochs=5 * KILLS) | settings
    )
    compiled = {"JAX_COMPILATION_CACHE_DIR": "compiled", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = os.environ | compiled | {"EDGE_OF_REACH_CACHE": f"{name}-cache"}
    with Path(f"{name}.log").open("a") as log:
        arguments = [sys.executable, ROOT / "algorithms/ravl.py", *to_flags(settings)]
        return subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, "the run ended before the condition held"
        time.sleep(0.001)


@pytest.fixture(autouse=True)
def data(in_temporary_directory):
    save_dataset("data.npz", make_linear_data(action_size=1))


def test_kills_during_the_fit_the_training_and_saves_change_nothing():
    assert start_run("uninterrupted").wait() == 0
    rng, during_save = random.Random(0), 0
    for kill in range(KILLS):
        pattern = "killed-cache/models/*.fitting/*" if kill < KILLS // 2 else "killed/checkpoint/*"

        def list_entries(pattern=pattern):
            return {path.name for path in Path().glob(pattern)}

        process, before = start_run("killed", checkpoint_seconds=0), list_entries()
        wait_until(process, lambda before=before: any(name.isdecimal() for name in list_entries() - before))
        time.sleep(rng.uniform(0, 0.05))
        if kill % 2:
            wait_until(process, lambda: not all(name.isdecimal() for name in list_entries()))
        process.kill()
        process.wait()
        during_save += not all(name.isdecimal() for name in list_entries())
    assert start_run("killed").wait() == 0
    assert during_save > 0 and Path("killed.log").read_text().count("Resuming after") == KILLS - KILLS // 2
    assert_same_run("killed/seed_0", "uninterrupted/seed_0")
    print(f"{KILLS} kills, {during_save} of them during a save")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_all_that_was_logged_and_exits(number):
    process, log = start_run("run", epochs=10**6, real_ratio=1), Path("run/seed_0/metrics.jsonl")
    wait_until(process, lambda: log.exists() and log.stat().st_size)
    process.send_signal(number)
    assert process.wait() == 128 + number
    assert [path.name for path in Path("run/checkpoint").iterdir()] == [str(len(read_metrics("run/seed_0")))]
    assert Path("run/seed_0/policy.npz").exists() and not Path("run/seed_0/result.json").exists()
    assert "The same command resumes" in Path("run.log").read_text()


def test_a_signal_does_not_wait_for_a_slow_step(monkeypatch):
    monkeypatch.setattr(loop, "MAX_WAIT_SECONDS", 0)
    store, release = Checkpoints(Path("checkpoint"), interval_seconds=1e9), threading.Event()

    def step(state):
        if state["count"] == 2:  # this step ends only after the loop has exited
            os.kill(os.getpid(), signal.SIGTERM)
            release.wait()
        return {"count": state["count"] + 1}, None

    callbacks = dict(copy_to_host=lambda x: x, is_last=lambda *_: False, report=lambda *_: None)
    with pytest.raises(loop.Interrupted), loop.catch_stop_signals() as stop_requests:
        loop.run_training_loop(step, {"count": np.zeros(1)}, store, stop_requests, **callbacks)
    release.set()
    assert store.restore({"count": np.zeros(1)}) == {"count": 2}


def test_the_first_save_does_not_use_the_device_on_which_an_epoch_runs(monkeypatch):
    def run_guarded_loop(*args, **kwargs):
        with jax.transfer_guard_host_to_device("disallow_explicit"):  # on this thread, which saves
            loop.run_training_loop(*args, **kwargs)

    monkeypatch.setattr(run, "run_training_loop", run_guarded_loop)
    bc.train(bc.Config(env="none", dataset="data.npz", run_dir="run", **TINY))
    assert "w0" in np.load("run/seed_0/policy.npz")
