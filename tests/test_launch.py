"""Local execution, Slurm submission and the requeue supervisor, with fake Slurm executables."""

import dataclasses
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from edge_of_reach.errors import UserError
from edge_of_reach.experiments import launch, slurm
from edge_of_reach.training.loop import Interrupted

# Stands in for a training process. On SIGTERM it saves as soon as the file `allow_save` exists.
TRAINING_CODE = """
import os, pathlib, signal, sys, time
received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(True))
pathlib.Path("started").touch()
while not received:
    time.sleep(0.01)
pathlib.Path("saving").touch()
while not os.path.exists("allow_save"):
    time.sleep(0.01)
with open("events", "a") as events:
    print("saved", file=events)
sys.exit(143)
"""
FAKE_EXECUTABLES = {
    "sbatch": 'cp "$1" batch_script; echo submitted >>events; echo "Submitted batch job 7"',
    "squeue": "cat queue",
    "srun": 'shift 5; exec "$@"',  # Drops --unbuffered, --output PATH and --error PATH.
    "scontrol": 'if [ "$1" = show ]; then cat record; else echo "$@" >>events; fi',
}
RUNNING = "JobState=RUNNING Restarts=0 EndTime=9000"
IN_GRACE_TIME = "JobState=RUNNING Restarts=0 EndTime=1060 PreemptEligibleTime=10 PreemptTime=1000"
PREEMPTED = "JobState=COMPLETING Restarts=0 EndTime=1000 PreemptEligibleTime=10 PreemptTime=1000"
REQUEUED = "JobState=COMPLETING Restarts=1 EndTime=1000 PreemptEligibleTime=10 PreemptTime=1000"
CANCELLED = "JobState=COMPLETING Restarts=0 EndTime=1000 PreemptEligibleTime=10 PreemptTime=None"
CANCELLED_IN_GRACE_TIME = "JobState=COMPLETING Restarts=0 EndTime=1005 PreemptTime=1000"
NO_WAIT = slurm.SlurmConfig(wait=False)


def make_job(name, code="pass"):
    return launch.Job([sys.executable, "-c", code], Path(name).resolve(), {})


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"Timeout after {timeout} s."
        time.sleep(0.01)


def read_events():
    return Path("events").read_text().splitlines()


def write_executable(name, script):
    path = Path("bin", name)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    for name, script in FAKE_EXECUTABLES.items():
        write_executable(name, script)
    Path("queue").touch()
    Path("events").touch()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("EDGE_OF_REACH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def start_supervisor(fake_slurm):
    """Submit an array, and run the batch script of its task 7_1 in a new process group."""
    processes = []

    def start(record, code=TRAINING_CODE):
        slurm.submit_jobs([make_job("other"), make_job("run", code)], NO_WAIT)
        Path("events").write_text("")
        Path("record").write_text(record)
        variables = dict(JOB_ID=7, ARRAY_JOB_ID=7, ARRAY_TASK_ID=1, RESTART_COUNT=0)
        environment = os.environ | {f"SLURM_{name}": str(value) for name, value in variables.items()}
        # Slurm signals the job step but not the batch shell, so the step replaces the shell.
        script = Path("batch_script").read_text().replace("\nsrun ", "\nexec srun ")
        processes.append(subprocess.Popen(["bash", "-c", script], env=environment, start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def signal_job(supervisor, signal_number):
    """Send `signal_number` to every process of the job, once the training process has started."""
    wait_until(Path("started").exists)
    os.killpg(supervisor.pid, signal_number)
    wait_until(Path("saving").exists)


def finish_job(supervisor):
    Path("allow_save").touch()
    return supervisor.wait(timeout=120)


def test_run_locally_returns_failed_jobs_and_runs_the_others():
    failing = make_job("failing", "import sys; print('epoch 1'); sys.exit('error: the disk\\n is full')")
    passing = make_job("passing", "print('epoch 1'); print('finished')")
    assert passing.get_last_error() == "the job did not start"
    assert launch.run_locally([failing, passing], max_parallel=1) == [failing]
    assert failing.get_last_error() == "the disk is full"
    assert passing.log_path.read_text() == "epoch 1\nfinished\n"


def test_run_locally_forwards_sigterm_and_starts_no_more_jobs():
    Path("allow_save").touch()
    code = TRAINING_CODE.replace('pathlib.Path("started").touch()', "os.kill(os.getppid(), signal.SIGTERM)")
    jobs = [make_job("first", code), make_job("second")]
    with pytest.raises(Interrupted):
        launch.run_locally(jobs, max_parallel=1)
    assert read_events() == ["saved"]
    assert not jobs[1].log_path.exists()


def test_submission_requests_the_configured_resources(fake_slurm):
    config = slurm.SlurmConfig("gpu", "lab", minutes=240, cpus=3, gpus=2, memory="5G", parallel=2, wait=False)
    jobs = [make_job(f"run name {index}") for index in range(3)]
    slurm.submit_jobs(jobs, config)
    script = Path("batch_script").read_text()
    expected = "--partition=gpu --account=lab --time=240 --cpus-per-task=3 --gpus-per-node=2 --mem=5G"
    expected += " --array=0-2%2 --requeue --signal=USR2@90"
    assert set(expected.split()) <= set(shlex.split(script))
    assert "run name" not in script
    assert [slurm.read_job_id(job) for job in jobs] == ["7_0", "7_1", "7_2"]


def test_short_cpu_job_requests_no_gpu_and_a_later_warning(fake_slurm):
    slurm.submit_jobs([make_job("run")], dataclasses.replace(NO_WAIT, gpus=0, minutes=2))
    script = Path("batch_script").read_text()
    assert "--gpus" not in script
    assert "--signal=USR2@30" in script


def test_queued_jobs_are_not_resubmitted(fake_slurm):
    jobs = [make_job("first"), make_job("second")]
    slurm.submit_jobs(jobs, NO_WAIT)
    Path("queue").write_text("7_0\n7_1\n")
    slurm.submit_jobs(jobs, NO_WAIT)
    assert read_events() == ["submitted"]

    Path("queue").write_text("7_1\n")
    write_executable("sbatch", "echo Submitted batch job 8")
    slurm.submit_jobs(jobs, NO_WAIT)
    assert [slurm.read_job_id(job) for job in jobs] == ["8", "7_1"]


def test_wait_ends_when_only_unrelated_jobs_are_queued(fake_slurm):
    write_executable("squeue", 'echo polled >>events; echo 99; [ "$(wc -l <events)" != 3 ] || echo 7')
    slurm.submit_jobs([make_job("run")], slurm.SlurmConfig())
    assert read_events() == ["polled", "submitted", "polled", "polled"]


@pytest.mark.parametrize("name", ["sbatch", "squeue"])
def test_slurm_errors_are_reported(fake_slurm, name):
    write_executable(name, "echo invalid partition >&2; exit 1")
    job = make_job("run")
    with pytest.raises(UserError, match=f"(?s){name}.*invalid partition"):
        slurm.submit_jobs([job], NO_WAIT)
    assert slurm.read_job_id(job) is None


def test_missing_slurm_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="requires sbatch"):
        slurm.submit_jobs([make_job("run")], NO_WAIT)


def test_missing_extra_is_reported(fake_slurm, monkeypatch):
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(UserError, match="slurm extra"):
        slurm.submit_jobs([make_job("run")], NO_WAIT)


@pytest.mark.parametrize(
    ("signal_number", "record", "expected_events"),
    [
        pytest.param(signal.SIGUSR2, RUNNING, ["saved", "requeue 7_1"], id="time limit"),
        pytest.param(signal.SIGTERM, IN_GRACE_TIME, ["saved", "requeue 7_1"], id="grace time"),
        pytest.param(signal.SIGTERM, REQUEUED, ["saved"], id="requeued by Slurm"),
        pytest.param(signal.SIGTERM, CANCELLED, ["saved"], id="scancel"),
        pytest.param(signal.SIGTERM, RUNNING, ["saved"], id="scancel --signal=TERM"),
    ],
)
def test_signal_saves_and_requeues_only_interrupted_jobs(start_supervisor, signal_number, record, expected_events):
    supervisor = start_supervisor(record)
    signal_job(supervisor, signal_number)
    assert finish_job(supervisor) == 1
    assert read_events() == expected_events


def test_preemption_without_grace_time_requeues_before_the_save_ends(start_supervisor):
    supervisor = start_supervisor(PREEMPTED)
    signal_job(supervisor, signal.SIGTERM)
    wait_until(read_events)
    finish_job(supervisor)
    assert read_events() == ["requeue 7_1", "saved"]


@pytest.mark.parametrize(
    ("signal_number", "record", "cancelled_record"),
    [
        pytest.param(signal.SIGUSR2, RUNNING, CANCELLED, id="time limit"),
        pytest.param(signal.SIGTERM, IN_GRACE_TIME, CANCELLED_IN_GRACE_TIME, id="grace time"),
    ],
)
def test_scancel_during_the_save_is_final(start_supervisor, signal_number, record, cancelled_record):
    supervisor = start_supervisor(record)
    signal_job(supervisor, signal_number)
    Path("new_record").write_text(cancelled_record)
    Path("new_record").replace("record")
    signal_job(supervisor, signal.SIGTERM)
    finish_job(supervisor)
    assert read_events() == ["saved"]


def test_preemption_during_supervisor_startup_requeues(start_supervisor, tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "if 'submitit.core._submit' in sys.orig_argv:\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    finish_job(start_supervisor(IN_GRACE_TIME, "import time; time.sleep(600)"))
    assert read_events() == ["requeue 7_1"]


@pytest.mark.parametrize(("record", "status"), [(IN_GRACE_TIME, 0), (RUNNING, 1)], ids=["finished", "failed"])
def test_finished_and_failed_runs_are_not_requeued(start_supervisor, record, status):
    supervisor = start_supervisor(record, f"print('last line'); raise SystemExit({status})")
    assert finish_job(supervisor) == status
    assert make_job("run").get_last_error() == "last line"
    assert read_events() == []


@pytest.mark.parametrize(
    ("restart_count", "expected_events"), [(slurm.MAX_RESTART_COUNT - 1, ["requeue 7"]), (slurm.MAX_RESTART_COUNT, [])]
)
def test_restart_count_is_bounded(fake_slurm, monkeypatch, restart_count, expected_events):
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
    Path("record").write_text(IN_GRACE_TIME.replace("Restarts=0", f"Restarts={restart_count}"))
    slurm.requeue_if_interrupted("7", slurm.get_job_record("7"))
    assert read_events() == expected_events


def test_scontrol_is_retried(fake_slurm):
    write_executable("scontrol", f"[ -e failed ] || {{ touch failed; exit 1; }}; echo {RUNNING}")
    assert slurm.get_job_record("7")["JobState"] == "RUNNING"
