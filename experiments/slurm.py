"""Submission of a sweep's jobs as a Slurm array, and the supervisor that requeues interrupted jobs.

Slurm sends the same SIGTERM for pre-emption and for `scancel`, so the supervisor reads the job's record:

| Event                                  | Signal  | Record                                | Requeued by |
| Time limit approaching                 | SIGUSR2 | RUNNING                               | supervisor  |
| Pre-emption, grace time starts         | SIGTERM | RUNNING, PreemptTime set              | supervisor  |
| Pre-emption, PreemptMode=CANCEL        | SIGTERM | COMPLETING, EndTime = PreemptTime     | supervisor  |
| Pre-emption, PreemptMode=REQUEUE       | SIGTERM | COMPLETING, Restarts incremented      | Slurm       |
| `scancel`                              | SIGTERM | COMPLETING, no or earlier PreemptTime | none        |
"""

import dataclasses
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from edge_of_reach.errors import UserError
from edge_of_reach.experiments.launch import POLL_SECONDS, Job
from edge_of_reach.training.devices import get_cache_directory

MAX_RESTART_COUNT = 100  # Bounds a run that makes no progress within its time limit.
SCONTROL_RETRY_SECONDS = (0.2, 1.0, 4.0)


@dataclasses.dataclass(frozen=True)
class SlurmConfig:
    """Resources that each Slurm job requests."""

    partition: str | None = None  # Partition. Defaults to the cluster's default partition.
    account: str | None = None  # Account to charge. Defaults to the user's default account.
    minutes: int = 720  # Time limit. A job saves a checkpoint and is requeued shortly before it.
    cpus: int = 4  # CPU cores per job.
    gpus: int = 1  # GPUs per job, or 0.
    memory: str = "16G"  # Memory per job, in the format of sbatch --mem.
    parallel: int = 64  # Maximum number of jobs that run at a time.
    wait: bool = True  # Wait until the jobs have left the queue. They keep running if this command exits.


def submit_jobs(jobs: list[Job], config: SlurmConfig, merge_jobs: Callable[[list[Job]], list[Job]] = list) -> None:
    """Submit those of `jobs` that are not queued, as `merge_jobs` groups them. With `config.wait`, wait for all."""
    queued_ids = get_queued_job_ids()
    unqueued_jobs = [job for job in jobs if read_job_id(job) not in queued_ids]
    new_jobs = merge_jobs(unqueued_jobs)
    if new_jobs:
        for job, job_id in zip(new_jobs, submit_array(new_jobs, config), strict=True):
            for member in job.members or (job,):
                member.run_directory.mkdir(parents=True, exist_ok=True)
                (member.run_directory / "slurm_job.txt").write_text(job_id)
    print(f"Submitted {len(new_jobs)} jobs; {len(jobs) - len(unqueued_jobs)} were already queued.", flush=True)
    job_ids, poll_seconds = {read_job_id(job) for job in jobs}, 1.0
    while config.wait and job_ids & get_queued_job_ids():
        time.sleep(poll_seconds)
        poll_seconds = min(1.2 * poll_seconds, 60)


def read_job_id(job: Job) -> str | None:
    """Return the Slurm job ID of the latest submission of `job`, if there is one."""
    path = job.run_directory / "slurm_job.txt"
    return path.read_text() if path.exists() else None


def get_queued_job_ids() -> set[str]:
    """Return the IDs of the user's pending, running and completing jobs."""
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise UserError("--on slurm requires sbatch, squeue and srun. Run the sweep on a login node.")
    result = subprocess.run(
        ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
    )
    if result.returncode:
        raise UserError(f"squeue failed: {result.stderr.strip()}")
    return set(result.stdout.split())


def submit_array(jobs: list[Job], config: SlurmConfig) -> list[str]:
    """Submit `jobs` as one job array, and return their Slurm job IDs."""
    try:
        import submitit
    except ImportError:
        raise UserError('--on slurm requires the slurm extra: pip install -e ".[slurm]" in the checkout.') from None

    # Blocked signals stay pending, so the supervisor also sees those that arrive during its imports.
    # They never reach submitit's handlers, which do not requeue on SIGTERM.
    python = wrap_with_signal_mask([sys.executable], [signal.SIGTERM, signal.SIGUSR2])
    # Commands are serialized and logs go to the cache, so no run name is interpolated into the batch script.
    executor = submitit.SlurmExecutor(get_cache_directory() / "slurm" / "%j", python=shlex.join(python))
    executor.update_parameters(
        job_name="edge-of-reach",
        time=config.minutes,
        cpus_per_task=config.cpus,
        gpus_per_node=config.gpus or None,
        mem=config.memory,
        partition=config.partition,
        account=config.account,
        array_parallelism=config.parallel,
        # A 90-second warning would leave a job with a short time limit no time to train.
        signal_delay_s=90 if config.minutes > 5 else 30,
        additional_parameters={"requeue": True},
    )
    try:
        return [submitted.job_id for submitted in executor.map_array(supervise_job, jobs)]
    except submitit.core.utils.FailedJobError as error:
        raise UserError(
            f"sbatch rejected the jobs: {error}\nCheck the --slurm.* flags; --slurm.gpus 0 requests no GPU."
        ) from None


def wrap_with_signal_mask(command: list[str], blocked_signals: list[int]) -> list[str]:
    """Return a command that executes `command` with exactly `blocked_signals` blocked."""
    set_mask = f"signal.pthread_sigmask(signal.SIG_SETMASK, {[int(number) for number in blocked_signals]})"
    code = f"import os, signal, sys; {set_mask}; os.execvp(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *command]


def supervise_job(job: Job) -> None:
    """Run `job` inside its Slurm allocation, and requeue it after pre-emption or the time limit warning.

    SIGTERM and SIGUSR2 must be blocked in every thread of the calling process.
    """
    import submitit

    job_id = submitit.JobEnvironment().job_id
    # SIGUSR2 reaches every process of the job, and would kill the training process before it saves.
    command = wrap_with_signal_mask(job.command, [signal.SIGUSR2])
    process = dataclasses.replace(job, command=command).start_process()
    is_warned = is_ended = False
    while process.poll() is None:
        time.sleep(POLL_SECONDS)
        # SIGUSR2 is never consumed, so it stays pending once it has arrived.
        if not is_warned and signal.SIGUSR2 in signal.sigpending():
            is_warned = True
            process.terminate()
        if not is_ended and signal.SIGTERM in signal.sigpending():
            signal.sigwait([signal.SIGTERM])
            process.terminate()
            record = get_job_record(job_id)
            # SIGKILL follows the end of a job after KillWait seconds, so the requeue cannot wait for the
            # checkpoint. Slurm does not restart a job until all of its processes have exited.
            if is_ended := bool(record) and record["JobState"] != "RUNNING":
                requeue_if_interrupted(job_id, record)
    if process.returncode:
        if not is_ended:
            requeue_if_interrupted(job_id, get_job_record(job_id))
        sys.exit(f"Job {job_id}: the training process exited with status {process.returncode}.")


def requeue_if_interrupted(job_id: str, record: dict[str, str]) -> None:
    """Requeue `job_id` if `record` or a pending SIGUSR2 shows an event that Slurm does not requeue."""
    restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if not record or int(record["Restarts"]) > restart_count:
        return
    preempt_time = record.get("PreemptTime", "None")
    if record["JobState"] == "RUNNING":
        is_interrupted = preempt_time.isdecimal() or signal.SIGUSR2 in signal.sigpending()
    else:
        # Slurm sets both times when pre-emption ends a job, at most one clock tick apart.
        # After `scancel` during the grace time, PreemptTime is still the start of the grace time.
        is_interrupted = preempt_time.isdecimal() and int(record["EndTime"]) - int(preempt_time) <= 1
    if is_interrupted and restart_count >= MAX_RESTART_COUNT:
        print(f"Job {job_id} is not requeued: it has restarted {restart_count} times.", file=sys.stderr)
    elif is_interrupted:
        run_scontrol("requeue", job_id)


def get_job_record(job_id: str) -> dict[str, str]:
    """Return the state fields of `scontrol show job`, with Unix times, or {} if scontrol fails."""
    output = run_scontrol("show", "job", job_id)
    record = dict(re.findall(r"\b(JobState|Restarts|EndTime|PreemptTime)=(\S+)", output))
    print(f"Job {job_id}: {record}", file=sys.stderr)
    return record


def run_scontrol(*arguments: str) -> str:
    """Return the stdout of `scontrol *arguments`, or "" if every attempt fails."""
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    for delay_seconds in (0, *SCONTROL_RETRY_SECONDS):
        time.sleep(delay_seconds)
        result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, env=environment)
        if result.returncode == 0:
            return result.stdout
        print(
            f"scontrol {shlex.join(arguments)} exited with status {result.returncode}: {result.stderr.strip()}",
            file=sys.stderr,
        )
    return ""
