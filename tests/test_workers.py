"""Worker processes: their life cycle, errors and signals, and the evaluations that run in them."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from helpers import require_success, run_python

from edge_of_reach import UserError
from edge_of_reach.benchmarks.evaluation_workloads import make_evaluation
from edge_of_reach.envs import datasets, evaluation, pixel_tasks, tasks, workers
from edge_of_reach.experiments import evaluate
from edge_of_reach.system import count_cores
from edge_of_reach.training import storage

# Its call creates the file `started`, and returns once the file `released` exists.
BLOCKED_SCRIPT = """
import signal
from edge_of_reach.envs import workers
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
print("main module ran", flush=True)
program = "import os, time; open('started', 'w')\\nwhile not os.path.exists('released'): time.sleep(0.01)"
workers.call_in_worker(exec, program, {})
print("call returned")
"""


class CustomWrapper(gymnasium.Wrapper):
    pass


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def blocked_script():
    Path("script.py").write_text(BLOCKED_SCRIPT)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "script.py"], start_new_session=True, **pipes) as process:
        yield process
        Path("released").touch()


def make_policy(task, seed=0):
    rng, policy = np.random.default_rng(seed), {"depth": np.array(2)}
    shapes = {"0": (task.obs_size, 16), "1": (16, 16), "_mean": (16, task.action_size)}
    for name, shape in shapes.items():
        policy[f"w{name}"] = 0.3 * rng.standard_normal(shape, np.float32)
        policy[f"b{name}"] = 0.1 * rng.standard_normal(shape[1], np.float32)
    return policy | {"action_low": np.float32(task.action_low), "action_high": np.float32(task.action_high)}


def sum_episode_rewards(task, policy, seeds):
    returns = np.zeros(len(seeds))
    for step in evaluation.run_episodes(task, lambda obs, _: evaluation.compute_action(policy, obs), seeds):
        returns[step.episode] += step.reward
    return returns


def test_workers_are_reused_and_number_at_most_one_per_core():
    first_pid = workers.call_in_worker(os.getpid)
    assert workers.call_in_worker(os.getpid) == first_pid != os.getpid()
    pool = workers.WorkerPool(max_workers=1)

    def get_pid(_):
        with pool.reserve_worker() as worker:
            return worker.call(os.getpid)

    [pid] = set(workers.map_in_threads(get_pid, range(4)))
    pool.close_idle_workers()
    assert not psutil.pid_exists(pid)


def test_a_worker_starts_on_first_use_without_jax_or_blas_threads_and_leaves_the_environment_unchanged():
    program = """
import os, psutil, threadpoolctl
original = dict(os.environ)
from edge_of_reach.envs import datasets, evaluation, workers
assert not psutil.Process().children()
workers.call_in_worker(evaluation.is_stock_task, datasets.load_simulated_task("hopper"))
assert not workers.call_in_worker(eval, "'jax' in __import__('sys').modules")
assert workers.call_in_worker(os.getenv, "JAX_PLATFORMS") == "cpu"
assert all(library["num_threads"] == 1 for library in workers.call_in_worker(threadpoolctl.threadpool_info))
assert dict(os.environ) == original
"""
    environment = os.environ | {"JAX_PLATFORMS": "cuda", "OPENBLAS_NUM_THREADS": "2"}
    require_success(run_python("-c", program, env=environment))


def test_an_exception_keeps_its_type_message_and_traceback_and_the_worker_survives():
    pid = workers.call_in_worker(os.getpid)
    with pytest.raises(UserError, match="No pixel task is called 'walker'") as caught:
        workers.call_in_worker(pixel_tasks.get_task_name, "walker")
    assert "in get_task_name" in str(caught.value.__cause__)
    with pytest.raises(json.JSONDecodeError, match="Expecting value"):
        workers.call_in_worker(json.loads, "")
    with pytest.raises(RuntimeError, match="LocalError: not picklable"):
        workers.call_in_worker(exec, "class LocalError(Exception): pass\nraise LocalError('not picklable')", {})
    assert workers.call_in_worker(os.getpid) == pid


def test_a_dead_worker_raises_a_clear_error_and_is_replaced():
    with pytest.raises(UserError, match="killed by signal 9. The system may be out of memory"):
        workers.call_in_worker(signal.raise_signal, signal.SIGKILL)
    assert workers.call_in_worker(abs, -1) == 1


def test_an_interrupted_call_does_not_answer_the_next_one():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            program = f"import os, time; os.kill({os.getpid()}, {int(signal.SIGUSR1)}); time.sleep(5)"
            workers.call_in_worker(exec, program, {})
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert workers.call_in_worker(abs, -1) == 1


def test_a_call_survives_signals_to_the_process_group_and_the_main_module_runs_once(blocked_script):
    for condition in (psutil.Process(blocked_script.pid).children, Path("started").exists):
        wait_until(condition)  # first while the worker starts, then during its call
        for number in (signal.SIGINT, signal.SIGTERM):
            os.killpg(blocked_script.pid, number)
    Path("released").touch()
    assert blocked_script.communicate(timeout=60) == ("main module ran\ncall returned\n", "")


def test_a_busy_worker_exits_silently_when_its_parent_is_killed(blocked_script):
    wait_until(Path("started").exists)
    blocked_script.kill()
    # The worker inherited both pipes, so they close only when it has exited.
    assert blocked_script.communicate(timeout=60) == ("main module ran\n", "")


@pytest.mark.parametrize("name", ["hopper", "walker2d", "halfcheetah", "Pendulum-v1"])
def test_a_stock_task_is_evaluated_in_a_worker_with_identical_returns(name, monkeypatch):
    task = dataclasses.replace(datasets.load_simulated_task(name), horizon=130, termination_fn=lambda obs: None)
    policy, seeds = make_policy(task), [3, 4, 5, 6, 7]
    expected = sum_episode_rewards(task, policy, seeds)
    monkeypatch.delattr(evaluation, "compute_returns")  # from this process only
    for threads in (1, 2):
        np.testing.assert_array_equal(evaluation.compute_policy_returns(task, policy, seeds, threads), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"entry_point": lambda: PendulumEnv()},
        {"entry_point": f"{__name__}:PendulumEnv"},
        {"kwargs": {"g": np.array(5.0)}},
        {"additional_wrappers": (gymnasium.envs.registration.WrapperSpec("Custom", f"{__name__}:CustomWrapper", {}),)},
        None,
    ],
)
def test_user_defined_and_2d_tasks_are_evaluated_in_the_calling_thread(changes, monkeypatch):
    task = datasets.load_simulated_task("point2d")
    if changes:
        task = tasks.make_gymnasium_task(dataclasses.replace(gymnasium.spec("Pendulum-v1"), **changes))
    monkeypatch.delattr(workers, "call_in_worker")
    policy = make_policy(task)
    np.testing.assert_array_equal(
        evaluation.compute_policy_returns(task, policy, [0]), sum_episode_rewards(task, policy, [0])
    )


def test_the_evaluate_command_returns_each_policys_own_returns():
    task, expected = datasets.load_simulated_task("hopper"), {}
    for seed in range(3):
        path, policy = Path(f"run/seed_{seed}/policy.npz"), make_policy(task, seed)
        path.parent.mkdir(parents=True)
        storage.write_arrays(path, policy)
        expected[path] = sum_episode_rewards(task, policy, evaluation.make_episode_seeds(3, 0))
    np.testing.assert_equal(evaluate.evaluate_policies(evaluate.Options("run", "hopper", episodes=3)), expected)


def test_the_benchmarks_lower_bound_takes_as_many_steps_as_the_evaluation():
    ours, physics = (make_evaluation("halfcheetah", 0.01, variant) for variant in ("ours", "physics"))
    scores, substep_states = ours.run(), physics.run()
    assert len(scores) == len(substep_states) == ours.units == physics.units == count_cores()
    assert substep_states[0].shape[:2] == (10 * 10, 5)
