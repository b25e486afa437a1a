"""dm_control's renderer: the floor texture, threads and environment variables. Each runs in a new process."""

import os

import pytest
from helpers import ROOT, require_success, run_python

pytest.importorskip("dm_control")


def test_the_floor_matches_real_frames(osmesa, real_data):
    program = """
import sys, numpy as np
from edge_of_reach.envs import pixel_tasks
real = np.load(sys.argv[1])
with pixel_tasks.open_simulator("walker-walk", 0) as simulator:
    physics, (cos, sin) = simulator.env.physics, np.float64(real["orientations"][0]).reshape(7, 2).T
    angle = np.arctan2(sin, cos)
    joints = angle[[0, 1, 2, 0, 4, 5]] - angle[1:]
    with physics.reset_context():
        physics.data.qpos[:] = [real["height"][0] - 1.3, 0, angle[0], *joints]
    print(abs(np.float64(simulator.image()) - real["image"][0])[48:].mean())
"""
    assert float(require_success(run_python("-c", program, min(real_data.glob("pixels/*"))))) < 2


def test_a_main_thread_backend_renders_the_same_episode_from_a_worker_thread(osmesa):
    program = """
import concurrent.futures, sys, numpy as np
from edge_of_reach.envs import control_suite, pixel_tasks
control_suite.MAIN_THREAD_BACKENDS = ("osmesa",)
def run_steps():
    with pixel_tasks.open_simulator("cartpole-swingup", 3) as simulator:
        action = np.full(simulator.action_size, 0.7, np.float32)
        return [(simulator.step(action), simulator.image().tobytes()) for _ in range(10)]
from_worker = concurrent.futures.ThreadPoolExecutor().submit(run_steps).result()
assert "dm_control" not in sys.modules
assert from_worker == run_steps() and from_worker[0] != from_worker[-1]
"""
    require_success(run_python("-c", program))


def test_a_rendering_error_in_a_worker_process_reaches_the_caller():
    program = """
import concurrent.futures
from edge_of_reach.envs import control_suite, pixel_tasks
control_suite.MAIN_THREAD_BACKENDS = ("off",)
print(repr(concurrent.futures.ThreadPoolExecutor().submit(pixel_tasks.get_action_size, "walker-walk").exception()))
"""
    output = require_success(run_python("-c", program, env=os.environ | {"MUJOCO_GL": "off"}))
    assert output.startswith("UserError('Cannot render walker-walk")


def test_collect_and_evaluate_run_in_a_worker_what_the_calling_process_would(osmesa):
    program = """
import sys, numpy as np
from edge_of_reach.dreamer import apply_actor, policy
from edge_of_reach.envs import evaluation, pixel_tasks, workers
from edge_of_reach.experiments import collect
shorten_episodes = "from edge_of_reach.envs import control_suite; control_suite.ACTION_REPEAT = 200"
exec(shorten_episodes), workers.call_in_worker(exec, shorten_episodes, {})
task_name, [seed], arrays = "point-mass-easy", evaluation.make_episode_seeds(1, 0), dict(np.load(sys.argv[1]))
expected_episode = pixel_tasks.run_episode(task_name, policy.make_action_fn(arrays, seed, 0.1), seed)
expected_return = policy.run_episode(task_name, arrays, seed)["reward"].sum()
del pixel_tasks.run_episode  # from this process only
collect.collect_dataset(collect.Options(task_name, "episodes", sys.argv[1], steps=1, noise=(0.1, 0.1)))
np.testing.assert_equal(dict(np.load("episodes/0-000000.npz")), expected_episode)
assert policy.compute_returns(task_name, arrays, apply_actor, [seed]).tolist() == [expected_return]
"""
    require_success(run_python("-c", program, ROOT / "tests/format_1/pixels/seed_0/policy.npz"))


@pytest.mark.parametrize("is_backend_set", [True, False])
def test_environment_variables_are_unchanged(osmesa, monkeypatch, is_backend_set):
    for name in ("PYOPENGL_PLATFORM", "DISPLAY", *(() if is_backend_set else ("MUJOCO_GL",))):
        monkeypatch.delenv(name, raising=False)
    program = """
import contextlib, os, sys
from edge_of_reach.envs import pixel_tasks
original = dict(os.environ)
with contextlib.suppress(pixel_tasks.UserError):  # EGL may be absent
    pixel_tasks.get_action_size("cartpole-balance")
assert "OpenGL" in sys.modules or "MUJOCO_GL" not in original
assert dict(os.environ) == original
"""
    require_success(run_python("-c", program))
