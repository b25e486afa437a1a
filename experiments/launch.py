"""The jobs of a sweep, and their execution as subprocesses on this machine."""

import collections
import dataclasses
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from edge_of_reach.training.loop import catch_stop_signals

POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Job:
    """One process: its command line, the directory of its log, and its flattened config or its `members`."""

    command: list[str]
    run_directory: Path
    settings: dict[str, Any]
    members: tuple["Job", ...] = ()  # the runs that it trains, if it is a population

    @property
    def log_path(self) -> Path:
        return self.run_directory / "log.txt"

    def get_last_error(self) -> str:
        """Return the `error: ` message that ends the log, on one line, or else the log's last line."""
        if not self.log_path.exists():
            return "the job did not start"
        text = self.log_path.read_text(errors="replace").strip()
        if "error: " in text[-500:]:
            return " ".join(text.rpartition("error: ")[2].split())
        return text.rpartition("\n")[2]

    def start_process(self, shares_gpu: bool = False) -> subprocess.Popen[bytes]:
        """Start `command`, appending its stdout and stderr to `log_path`."""
        self.run_directory.mkdir(parents=True, exist_ok=True)
        # By default, the first JAX process preallocates 75% of the GPU's memory.
        defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if shares_gpu else {}
        with self.log_path.open("ab") as log:
            return subprocess.Popen(self.command, stdout=log, stderr=subprocess.STDOUT, env=defaults | dict(os.environ))


def run_locally(jobs: list[Job], max_parallel: int) -> list[Job]:
    """Run `jobs`, at most `max_parallel` at a time, and return those that failed.

    On SIGINT or SIGTERM, wait for the running jobs to save and exit, then raise `Interrupted`.
    """
    pending, failed = collections.deque(jobs), []
    running: dict[subprocess.Popen[bytes], Job] = {}
    with catch_stop_signals() as stop_requests:
        while (pending or running) and not stop_requests:
            if pending and len(running) < max_parallel:
                job = pending.popleft()
                running[job.start_process(shares_gpu=max_parallel > 1)] = job
                continue
            time.sleep(POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                if process.returncode:
                    failed.append(job)
                exited_count = len(jobs) - len(pending) - len(running)
                progress = f"[{exited_count}/{len(jobs)}]"
                print(f"{progress} {job.run_directory.name}: {job.get_last_error()}", flush=True)
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    if stop_requests:
        raise stop_requests[0]
    return failed
