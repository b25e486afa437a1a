"""The training loop: it checkpoints, overlaps the host's work with the device's, and stops promptly on a signal."""

import concurrent.futures
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from edge_of_reach.training.checkpoints import CheckpointGroup, Checkpoints

MAX_WAIT_SECONDS = 2.0  # a stop request abandons the running step if steps take longer than this


class Interrupted(KeyboardInterrupt):
    """Training has saved and stopped on a signal, whose number is the only argument."""


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[list[BaseException]]:
    """A list of stop requests, to which each SIGINT or SIGTERM appends an `Interrupted`."""
    stop_requests: list[BaseException] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, lambda number, _: stop_requests.append(Interrupted(number)))
        for number in ((signal.SIGINT, signal.SIGTERM) if is_main_thread else ())
    }
    try:
        yield stop_requests
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def run_training_loop(
    step_fn: Callable[[Any], tuple[Any, Any]],
    state: Any,
    checkpoints: Checkpoints | CheckpointGroup,
    stop_requests: list[BaseException],
    *,
    copy_to_host: Callable[[Any], Any],
    is_last: Callable[[int, Any], bool],
    report: Callable[[int, Any, float], None],
    flush: Callable[[], None] = lambda: None,
) -> None:
    """Repeat `state, output = step_fn(state)` from `checkpoints.step` on, and save when due and at the end.

    Steps run on a worker thread. Meanwhile this thread calls `report(step, output, seconds)` for the previous
    step, and saves. `flush` runs before each save, and must write all that was reported. Once `stop_requests`
    has an exception, the loop saves and raises it.
    """

    def run_step(state: Any) -> tuple[Any, Any, float]:
        start_time = time.perf_counter()
        with jax.transfer_guard_host_to_device("disallow"):
            state, output = jax.block_until_ready(step_fn(state))
        return state, copy_to_host(output), time.perf_counter() - start_time

    def save_checkpoint() -> None:
        if step != checkpoints.step:
            flush()
            checkpoints.save(step, host_state)

    host_state: Any = None
    step, save_time = checkpoints.step, time.monotonic()
    worker = concurrent.futures.ThreadPoolExecutor(1)
    try:
        future = worker.submit(run_step, state)
        while True:
            while not concurrent.futures.wait([future], timeout=0.1).done:
                if stop_requests and (host_state is not None or step == checkpoints.step):
                    save_checkpoint()
                    raise stop_requests[0]
            (state, output, seconds), step, host_state = future.result(), step + 1, None
            is_done = is_last(step, output) or bool(stop_requests)
            is_save_due = is_done or time.monotonic() - save_time >= checkpoints.interval_seconds
            if is_save_due or seconds > MAX_WAIT_SECONDS:
                host_state = copy_to_host(state)
            if not is_done:
                future = worker.submit(run_step, state)
            report(step, output, seconds)
            if is_save_due:
                save_checkpoint()
                save_time = time.monotonic()
            if is_done:
                break
    finally:
        worker.shutdown(wait=False)
    if stop_requests:  # also after the last step, so that the caller does not go on to other work
        raise stop_requests[0]
