"""dm_control's tasks as V-D4RL renders them, usable from any thread."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from edge_of_reach.envs import workers
from edge_of_reach.errors import UserError, make_render_error

IMAGE_SHAPE = (64, 64, 3)
ACTION_REPEAT = 2
MAIN_THREAD_BACKENDS = ("glfw", "on", "enable", "enabled", "true", "1", "")  # MUJOCO_GL values that mean GLFW
_import_lock = threading.Lock()


def get_backend() -> str:
    is_headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    return os.environ.get("MUJOCO_GL", "egl" if is_headless else "glfw")


def _import_suite(backend: str) -> Any:
    """dm_control and PyOpenGL read and write environment variables only while they are imported."""
    with _import_lock:
        original = dict(os.environ)
        try:
            os.environ["MUJOCO_GL"] = backend
            from dm_control import suite
        finally:
            for name in os.environ.keys() - original.keys():
                del os.environ[name]
            os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})
    return suite


def _align_floor_texture(model: Any) -> None:
    """Undo MuJoCo 3.12's shift of the texture origin on finite planes, for V-D4RL's floor of half-width 0.8."""
    import mujoco

    if tuple(map(int, mujoco.__version__.split(".")[:2])) >= (3, 12):
        texture = model.ptr.texture("grid").data
        texture[:] = np.roll(texture, 120, axis=0)


class Simulator:
    """One episode, seen through camera 0, with each action repeated."""

    def __init__(self, domain: str, task: str, seed: int, backend: str) -> None:
        name = f"{domain}-{task}".replace("_", "-")
        try:
            self.env = _import_suite(backend).load(domain, task, task_kwargs={"random": seed})
            if domain in ("walker", "cheetah"):
                _align_floor_texture(self.env.physics.model)
            self.env.reset()
            self.image()
        except Exception as error:  # each OpenGL backend fails in its own way
            if isinstance(error, ModuleNotFoundError) and "dm_control" in str(error.name):
                raise UserError(f'{name} needs the pixels extra: pip install ".[pixels]" in the checkout.') from None
            raise make_render_error(name, error) from error
        self.action_size = self.env.action_spec().shape[0]

    def image(self) -> np.ndarray:
        return self.env.physics.render(*IMAGE_SHAPE[:2], camera_id=0)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """The reward, and whether the episode ended."""
        steps = [self.env.step(action) for _ in range(ACTION_REPEAT)]
        return float(sum(step.reward for step in steps)), bool(steps[-1].last())

    def close(self) -> None:
        self.env.physics.free()


_worker_simulator: Simulator  # in a worker process, the simulator behind a `WorkerSimulator`


def _open_worker_simulator(*args: Any) -> int:
    global _worker_simulator
    _worker_simulator = Simulator(*args)
    return _worker_simulator.action_size


def _call_worker_simulator(method_name: str, *args: Any) -> Any:
    return getattr(_worker_simulator, method_name)(*args)


class WorkerSimulator:
    """A `Simulator` on the main thread of `worker`."""

    def __init__(self, worker: workers.Worker, domain: str, task: str, seed: int, backend: str) -> None:
        self._worker = worker
        self.action_size = worker.call(_open_worker_simulator, domain, task, seed, backend)

    def image(self) -> np.ndarray:
        return self._worker.call(_call_worker_simulator, "image")

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        return self._worker.call(_call_worker_simulator, "step", action)

    def close(self) -> None:
        if self._worker.is_alive():
            self._worker.call(_call_worker_simulator, "close")


@contextlib.contextmanager
def open_simulator(domain: str, task: str, seed: int) -> Iterator[Simulator | WorkerSimulator]:
    with _import_lock:
        backend = get_backend()
    with contextlib.ExitStack() as stack:
        simulator: Simulator | WorkerSimulator
        if backend in MAIN_THREAD_BACKENDS and threading.current_thread() is not threading.main_thread():
            simulator = WorkerSimulator(stack.enter_context(workers.reserve_worker()), domain, task, seed, backend)
        else:
            simulator = Simulator(domain, task, seed, backend)
        stack.callback(simulator.close)
        yield simulator
