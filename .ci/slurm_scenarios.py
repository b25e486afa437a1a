"""Interrupts runs on the cluster that .ci/slurm has started, and compares them with an uninterrupted run."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

EPOCHS = 400
HYPERPARAMETERS = {
    "epochs": EPOCHS,
    "updates-per-epoch": 100,
    "rollouts-per-epoch": 20,
    "batch-size": 16,
    "width": 8,
    "depth": 1,
    "num-critics": 2,
    "eval-episodes": 2,
}


def run_command(*arguments: str) -> str:
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_sweep(name: str, *arguments: str) -> None:
    flags = [word for flag, value in HYPERPARAMETERS.items() for word in ("--set", flag, str(value))]
    program = [sys.executable, "-m", "edge_of_reach", "sweep"]
    run_command(*program, "--algorithms", "ravl", "--runs", f"runs/{name}", *flags, *arguments)


def wait_until(
    predicate: Callable[[], object], description: str, timeout: float = 180, poll_seconds: float = 0.1
) -> None:
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() > deadline:
            sys.exit(f"Timeout after {timeout} s while waiting for {description}.")
        time.sleep(poll_seconds)


def count_epochs(name: str) -> int:
    return sum(path.read_text().count("\n") for path in Path("runs", name).glob("*/seed_0/metrics.jsonl"))


def read_metrics(name: str) -> list[dict[str, Any]]:
    [path] = Path("runs", name).glob("*/seed_0/metrics.jsonl")
    records = map(json.loads, path.read_text().splitlines())
    return [{key: value for key, value in record.items() if key != "epoch_seconds"} for record in records]


def get_job_field(job_id: str, field: str) -> str:
    return re.findall(rf"\b{field}=(\S+)", run_command("scontrol", "show", "job", job_id))[0]


def find_training_process(run_directory: Path) -> psutil.Process:
    flag = f"--run-dir={run_directory.resolve()}"
    return next(p for p in psutil.process_iter(["cmdline"]) if flag in " ".join(p.info["cmdline"] or []))


def preempt_job(job_id: str, process: psutil.Process) -> None:
    """Submit a job of a higher priority tier."""
    run_command("sbatch", "--partition=urgent", "--output=/dev/null", "--mem=1G", "--wrap=true")


def cancel_job(job_id: str, process: psutil.Process) -> None:
    run_command("scancel", job_id)


def cancel_job_in_grace_time(job_id: str, process: psutil.Process) -> None:
    preempt_job(job_id, process)
    wait_until(lambda: process.status() != psutil.STATUS_STOPPED, "pre-emption", poll_seconds=0.001)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:  # Undo Slurm's SIGCONT, to prolong the save.
        process.suspend()
        time.sleep(0.001)
    cancel_job(job_id, process)


def wait_for_time_limit(job_id: str, process: psutil.Process) -> None:
    wait_until(lambda: not process.is_running(), "the time limit warning")


class Scenario(NamedTuple):
    partition: str
    interrupt: Callable[[str, psutil.Process], None]
    minutes: int = 30
    expected_state: str = "COMPLETED"
    seeds: tuple[str, ...] = ("0",)  # Several seeds make a job array. The last one, seed 0, is interrupted.
    max_population: int = 1


SCENARIOS = {
    "preempt-requeue-grace": Scenario("requeue-grace", preempt_job, seeds=("1", "0")),
    "preempt-population": Scenario("requeue-grace", preempt_job, seeds=("1", "0"), max_population=2),
    "preempt-cancel-grace": Scenario("cancel-grace", preempt_job),
    "preempt-requeue": Scenario("requeue", preempt_job),
    "preempt-cancel": Scenario("cancel", preempt_job),
    "time-limit": Scenario("requeue", wait_for_time_limit, minutes=2),
    "scancel": Scenario("requeue-grace", cancel_job, expected_state="CANCELLED"),
    "scancel-in-grace": Scenario("cancel-grace", cancel_job_in_grace_time, expected_state="CANCELLED"),
}


def check_scenario(name: str, scenario: Scenario) -> bool:
    """Run `scenario`, print its outcome, and return whether it is the expected one."""
    run_sweep(
        name,
        *("--on", "slurm", "--slurm.no-wait", "--slurm.partition", scenario.partition),
        *("--slurm.minutes", str(scenario.minutes), "--seeds", *scenario.seeds),
        *("--slurm.gpus", "0", "--slurm.cpus", "1", "--slurm.memory", "2G"),
        *("--max-population", str(scenario.max_population)),
    )
    *other_job_ids, job_id = sorted(run_command("squeue", "--array", "--noheader", "--format=%i").split())
    wait_until(lambda: count_epochs(name) >= 2, "the first epochs")
    [run_directory] = [path.parent for path in Path("runs", name).glob("*/seed_0")]
    # A suspended run uses no CPU, and cannot finish before the interruption.
    # Slurm resumes it by sending SIGCONT before SIGTERM or SIGUSR2.
    process = find_training_process(run_directory)
    process.suspend()
    scenario.interrupt(job_id, process)
    wait_until(lambda: not process.is_running(), "the training process to exit")
    saved_epochs = [int(path.name) for path in run_directory.glob("checkpoint/*") if path.name.isdecimal()]
    saved_epoch = max(saved_epochs, default=0)
    wait_until(lambda: not run_command("squeue", "--noheader"), "an empty queue")

    state, restart_count = get_job_field(job_id, "JobState"), int(get_job_field(job_id, "Restarts"))
    reference_name = f"reference-{scenario.max_population}"  # a population's numbers differ by rounding
    run_sweep(reference_name, "--seeds", *scenario.seeds[-scenario.max_population :])
    metrics, expected_metrics = read_metrics(name), read_metrics(reference_name)
    must_finish = scenario.expected_state == "COMPLETED"
    metrics_match = metrics == expected_metrics[: EPOCHS if must_finish else len(metrics)]
    passed = (
        state == scenario.expected_state
        and restart_count == int(must_finish)
        and all(get_job_field(other_id, "Restarts") == "0" for other_id in other_job_ids)
        and 0 < saved_epoch < EPOCHS
        and metrics_match
    )
    print(
        f"{'ok' if passed else 'FAILED':7}{name}: saved at epoch {saved_epoch}, {restart_count} restarts, "
        f"{state} with {len(metrics)}/{EPOCHS} epochs, metrics {'match' if metrics_match else 'differ'}",
        flush=True,
    )
    return passed


def main() -> None:
    names = sys.argv[1:] or list(SCENARIOS)
    if unknown := set(names) - SCENARIOS.keys():
        sys.exit(f"Unknown scenarios {sorted(unknown)}. Choose from {', '.join(SCENARIOS)}.")
    if not all([check_scenario(name, SCENARIOS[name]) for name in names]):
        sys.exit(1)


if __name__ == "__main__":
    main()
