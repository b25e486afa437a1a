"""Persistent worker processes, at most one per core, which run Python loops outside the caller's GIL.

Unlike `multiprocessing`, a worker neither imports the main module nor forks a process that has JAX's threads.
Functions, arguments and results are pickled over a private socket, so a function must be importable by name.
"""

import atexit
import concurrent.futures
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from edge_of_reach.errors import UserError
from edge_of_reach.system import count_cores

T = TypeVar("T")

WORKER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # the check initializes the CUDA driver
    "PJRT_NPROC": "1",  # the size of XLA's thread pools
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


class WorkerTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker."""


class Worker:
    """A child process that runs one call at a time on its main thread, and exits when its connection closes."""

    def __init__(self) -> None:
        self.render_backend = os.environ.get("MUJOCO_GL")  # fixed once the worker has imported a renderer
        self.connection, child_connection = Pipe()
        program = f"from {__name__} import serve_calls; serve_calls({child_connection.fileno()})"
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        # The worker inherits this mask. A stop request to the whole process group or Slurm job then reaches
        # only the parent, which may wait for running calls, even while the worker's interpreter is starting.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                env=os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": python_path},
            )
        finally:
            child_connection.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, or raise its exception."""
        request = pickle.dumps((os.getcwd(), function, args), pickle.HIGHEST_PROTOCOL)
        try:
            self.connection.send_bytes(request)
            reply = self.connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=5)  # for its own exit status
            self.close()
            raise UserError(self._describe_exit()) from None
        except BaseException:  # after an interrupt, the pending reply would answer the next call
            self.close()
            raise
        result, error_traceback = pickle.loads(reply)
        if error_traceback:
            raise result from WorkerTraceback(error_traceback)
        return result

    def _describe_exit(self) -> str:
        status = self.process.returncode
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = " The system may be out of memory." if status == -signal.SIGKILL else ""
        return f"Worker process {self.process.pid}, which runs episodes, {cause}.{hint}"

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class WorkerPool:
    """Starts a worker only when none is idle, and runs at most `max_workers` at a time."""

    def __init__(self, max_workers: int) -> None:
        self._semaphore = threading.Semaphore(max_workers)
        self._idle_workers: queue.LifoQueue[Worker] = queue.LifoQueue()

    def _take_worker(self) -> Worker:
        with contextlib.suppress(queue.Empty):
            while worker := self._idle_workers.get_nowait():
                if worker.is_alive() and worker.render_backend == os.environ.get("MUJOCO_GL"):
                    return worker
                worker.close()
        return Worker()

    @contextlib.contextmanager
    def reserve_worker(self) -> Iterator[Worker]:
        with self._semaphore:
            worker = self._take_worker()
            try:
                yield worker
            finally:
                self._idle_workers.put(worker)

    def close_idle_workers(self) -> None:
        with contextlib.suppress(queue.Empty):
            while worker := self._idle_workers.get_nowait():
                worker.close()


def _create_pool() -> None:
    global _pool
    _pool = WorkerPool(count_cores())


_pool: WorkerPool
_create_pool()
os.register_at_fork(after_in_child=_create_pool)  # a forked child must not share its parent's connections
atexit.register(lambda: _pool.close_idle_workers())


def reserve_worker() -> contextlib.AbstractContextManager[Worker]:
    """A worker for a sequence of calls that share state. Blocks while one worker per core is reserved."""
    return _pool.reserve_worker()


def call_in_worker(function: Callable[..., T], *args: Any) -> T:
    with reserve_worker() as worker:
        return worker.call(function, *args)


def map_in_threads(function: Callable[..., T], *iterables: Iterable[Any]) -> Generator[T, None, None]:
    """`map` on one thread per core, for a `function` that releases the GIL. An exception cancels the pending calls."""
    with concurrent.futures.ThreadPoolExecutor(count_cores()) as executor:
        yield from executor.map(function, *iterables)


def _pickle_error(error: BaseException) -> bytes:
    """An exception that pickle cannot restore becomes a `RuntimeError` with its type name and message."""
    error_traceback = "\n" + "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        reply = pickle.dumps((error, error_traceback))
        if str(pickle.loads(reply)[0]) == str(error):
            return reply
    return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), error_traceback))


def serve_calls(file_descriptor: int) -> None:
    """A worker's main loop. A second thread receives, so that the parent's exit also ends a running call."""
    os.set_inheritable(file_descriptor, False)
    connection, requests = Connection(file_descriptor), queue.SimpleQueue[bytes]()

    def receive_requests() -> None:
        try:
            while True:
                requests.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=receive_requests, daemon=True).start()
    while request := requests.get():
        try:
            working_directory, function, args = pickle.loads(request)
            os.chdir(working_directory)
            reply = pickle.dumps((function(*args), None), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = _pickle_error(error)
        with contextlib.suppress(OSError):  # the parent has exited
            connection.send_bytes(reply)
