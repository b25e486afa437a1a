"""Resuming and extending: no finished result is lost, and none is returned for other code."""

import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, TINY_ROLLOUTS, read_metrics, read_policy_arrays, require_success, run_python, to_flags

from edge_of_reach import UserError
from edge_of_reach.experiments import report
from edge_of_reach.training import PolicyAdapter, Run, RunConfig, checkpoints, formats, recorder, storage
from edge_of_reach.training.loop import Interrupted
from edge_of_reach.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counter(RunConfig):
    """A run whose policy counts epochs. Seed 1's loss is infinite in epoch `failing_epoch`."""

    env: str = "none"
    num_seeds: int = 2
    epochs: int = 5
    updates_per_epoch: int = 1
    eval_every: int = 2
    run_dir: str = "run"
    checkpoint_seconds: float = 0
    termination: str | None = None
    failing_epoch: int = 10**6

    def train(self, on_trace=lambda: None, on_evaluation=lambda epoch: None):
        def run_epoch(config, count, _, failing_epoch):
            on_trace()
            return count + 1, {"critic_loss": jnp.where(count + 1 == failing_epoch, jnp.inf, count)}

        def evaluate(params, seed, epoch):
            on_evaluation(epoch)
            return {"eval_return": params["count"]}

        policy = PolicyAdapter(lambda count: {"count": count}, lambda params, _: params, evaluate)
        with Run(self, "counter.py", lambda config, key: jnp.zeros(()), lambda config: policy) as run:
            return run.train(run_epoch, None, np.array([10**6, self.failing_epoch]))


def read_files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_returns(seed=0):
    return [line.get("eval_return") for line in read_metrics(f"run/seed_{seed}")]


def interrupt_extension():
    """Finish 3 epochs, then stop an extension. Return the epoch of its checkpoint."""
    Counter(epochs=3).train()
    is_sent = threading.Lock()
    with pytest.raises(Interrupted):
        Counter(epochs=10**5).train(
            on_evaluation=lambda _: is_sent.acquire(False) and os.kill(os.getpid(), signal.SIGINT)
        )
    return max(int(path.name) for path in Path("run/checkpoint").iterdir())


def test_evaluation_follows_its_interval_and_the_last_epoch_and_the_epoch_compiles_once():
    traces = []
    Counter().train(on_trace=lambda: traces.append(1))
    assert read_returns() == [None, 2, None, 4, 5] and len(traces) == 1


def test_a_seed_that_diverges_keeps_its_last_finite_policy_and_stops_no_other(capsys):
    finished, diverged = Counter(failing_epoch=3).train()
    assert (finished["status"], finished["eval_return"]) == ("finished", 5)
    assert (diverged["status"], diverged["epoch"], diverged["eval_return"]) == ("diverged", 3, 2)
    assert [line["critic_loss"] for line in read_metrics("run/seed_1")] == [0, 1, None]
    assert capsys.readouterr().out.count("diverged") == 1
    finished, diverged = Counter(failing_epoch=3, epochs=7).train()
    assert (finished["epoch"], diverged["epoch"], read_policy_arrays("run/seed_1")["count"], len(read_returns(1))) == (
        7,
        3,
        2,
        3,
    )


def test_an_interrupted_extension_loses_no_finished_result():
    step = interrupt_extension()
    files, result = read_files(), Counter(epochs=3).train()[0]
    assert result["eval_return"] == read_policy_arrays(result["folder"])["count"] == 3 and read_files() == files
    rows = report.write_report(report.Options(("run",), curves=False))
    assert sorted(row["every seed"] for row in rows) == [
        "seed 0: 3.0; seed 1: 3.0",
        "seed 0: unfinished; seed 1: unfinished",
    ]
    with pytest.raises(UserError, match=f"has reached epoch {step}, which is past --epochs=2"):
        Counter(epochs=2).train()
    for epochs in (step, step + 3, step, 3):
        result = Counter(epochs=epochs).train()[0]
        assert result["epoch"] == result["eval_return"] == read_policy_arrays(result["folder"])["count"] == epochs
    assert len(read_returns()) == step + 3


@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_a_finished_run_without_a_valid_checkpoint_is_never_overwritten(damage):
    Counter().train()
    for path in [path for path in Path("run/checkpoint").rglob("*") if path.is_file()]:
        path.unlink() if damage == "deleted" else path.write_bytes(b"")
    files = read_files()
    with pytest.raises(UserError, match="no checkpoint to extend from"):
        Counter(epochs=9).train()
    assert Counter().train()[0]["eval_return"] == 5 and read_files() == files


def test_an_unreadable_checkpoint_is_refused_with_every_file_untouched():
    require_success(run_python(ROOT / "algorithms/oracle_mbpo.py", *to_flags(TINY_ROLLOUTS), "--run-dir=run"))
    files, locked_paths = read_files(), [path for path in Path("run/checkpoint").rglob("d/*")]
    # Root ignores file permissions unless it drops these capabilities.
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("as root, making a file unreadable needs setpriv")
    for path in locked_paths:
        path.chmod(0)
    arguments = [
        sys.executable,
        ROOT / "algorithms/oracle_mbpo.py",
        *to_flags(TINY_ROLLOUTS | dict(epochs=3)),
        "--run-dir=run",
    ]
    process = subprocess.run([*prefix, *arguments], capture_output=True, text=True)
    for path in locked_paths:
        path.chmod(0o644)
    assert (
        process.returncode == 1
        and "Cannot read the checkpoint" in process.stderr
        and "Permission denied" in process.stderr
    )
    assert read_files() == files


@pytest.mark.parametrize("failing_epoch", [2, 5])
@pytest.mark.parametrize("failure", ["raises", "hangs"])
def test_a_failing_evaluation_lets_the_run_save_and_is_repeated_later(failure, failing_epoch, monkeypatch):
    monkeypatch.setattr(recorder, "STOP_TIMEOUT_SECONDS", 0.2)
    release, is_sent = threading.Event(), threading.Lock()

    def fail(epoch):
        if epoch == failing_epoch and failure == "raises":
            raise RuntimeError("simulator error")
        if epoch == failing_epoch:
            is_sent.acquire(False) and os.kill(os.getpid(), signal.SIGTERM)
            release.wait()

    with pytest.raises(RuntimeError if failure == "raises" else Interrupted):
        Counter(checkpoint_seconds=1e9).train(on_evaluation=fail)
    release.set()
    assert [int(path.name) for path in Path("run/checkpoint").iterdir()] == [len(read_returns())]
    assert read_returns()[failing_epoch - 1] is None
    assert Counter().train()[1]["eval_return"] == 5
    assert read_returns(0) == read_returns(1) == [None, 2, None, 4, 5] and not list(Path("run").rglob("deferred*"))


def test_changed_code_is_refused_by_name_and_one_flag_records_both_versions():
    Path("counter.py").write_text("import counter_helper")
    Path("counter_helper.py").write_text("SCALE = 1")
    Path("rule.py").write_text("def is_terminal(obs): return obs[:, 0] > 1")
    config = Counter(termination="rule.py:is_terminal", epochs=2)
    config.train()
    Path("counter_helper.py").write_text("SCALE = 1  # a comment is no change")
    config.train()
    Path("counter_helper.py").write_text("SCALE = 2")
    Path("rule.py").write_text("def is_terminal(obs): return obs[:, 0] > 2")
    with pytest.raises(UserError, match="other code. Changed: counter_helper.py, rule.py.\n"):
        config.train()
    dataclasses.replace(config, epochs=3, allow_code_change=True).train()
    assert dataclasses.replace(config, epochs=4).train()[0]["epoch"] == 4
    old, new = RunDirectory(Path("run")).read_record()["code_versions"]
    assert (old["from_epoch"], new["from_epoch"]) == (0, 2) and old["files"]["rule.py"] != new["files"]["rule.py"]
    assert {path.parent.name for path in Path("run/code").glob("*/counter.py")} == {old["digest"], new["digest"]}


def test_an_edit_of_the_package_itself_is_refused_by_name():
    ignored = shutil.ignore_patterns(
        ".*", "tests", "results", "docs", "edge_of_reach", "runs", "data", "figures", "build"
    )
    shutil.copytree(ROOT, "edge_of_reach", ignore=ignored)
    arguments = ["-m", "edge_of_reach", "oracle_mbpo", *to_flags(TINY_ROLLOUTS)]
    require_success(run_python(*arguments))
    for path in map(Path, ("edge_of_reach/algorithms/oracle_mbpo.py", "edge_of_reach/common/networks.py")):
        path.write_text(path.read_text() + "EDITED = True\n")
    assert (
        "Changed: edge_of_reach/algorithms/oracle_mbpo.py, edge_of_reach/common/networks.py."
        in run_python(*arguments).stderr
    )


def test_a_run_that_crashed_before_any_checkpoint_restarts_with_the_fixed_code():
    Path("counter.py").write_text("BUG = True")
    with pytest.raises(ZeroDivisionError):
        Counter().train(on_trace=lambda: 1 / 0)
    Path("counter.py").write_text("BUG = False")
    assert Counter().train()[0]["eval_return"] == 5
    assert len(RunDirectory(Path("run")).read_record()["code_versions"]) == 1


def test_two_processes_cannot_write_one_directory():
    with RunDirectory(Path("run")).acquire_lock():
        second = run_python(ROOT / "algorithms/ravl.py", "--run-dir=run")
    assert second.returncode == 1 and "Another process is training in run" in second.stderr


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing"])
def test_a_damaged_newest_checkpoint_costs_one_checkpoint(damage, capsys):
    Counter(epochs=3).train()
    newest = Path("run/checkpoint/3").resolve()
    if damage == "flipped":  # a value changes, and orbax still reads it
        with checkpoints.open_checkpointer() as checkpointer:
            arrays = checkpointer.restore(newest)
            checkpointer.save(newest, arrays | {"state": arrays["state"] + 1}, force=True)
    for path in [*newest.rglob("d/*")] if damage != "flipped" else []:
        path.write_bytes(path.read_bytes()[:10]) if damage == "truncated" else path.unlink()
    with Path("run/seed_0/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 4, "upd')
    assert Counter().train()[0]["eval_return"] == 5
    assert "Resuming after epoch 2" in capsys.readouterr().out
    assert [line["critic_loss"] for line in read_metrics("run/seed_0")] == [0, 1, 2, 3, 4]


def test_a_full_disk_loses_no_checkpoint(monkeypatch, capsys):
    Counter(epochs=2).train()

    def fail_to_save(_, path, arrays):
        path.mkdir()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left.*\n.*resumes from epoch 2"):
        patch.setattr("orbax.checkpoint.Checkpointer.save", fail_to_save)
        Counter().train()
    assert Counter().train()[0]["eval_return"] == 5
    assert capsys.readouterr().out.count("Resuming after epoch 2") == 2


def test_newer_formats_are_refused_by_name(monkeypatch):
    newer = formats.FORMAT_VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr(formats, "FORMAT_VERSION", newer)
        Counter(epochs=1).train()
    with pytest.raises(UserError, match=f"checkpoint.1 has format version {newer}"):
        Counter().train()
    storage.write_json(Path("run/config.json"), {"format_version": newer})
    with pytest.raises(UserError, match=f"config.json has format version {newer}"):
        Counter().train()
    storage.write_arrays(Path("policy.npz"), {"format_version": newer})
    with pytest.raises(UserError, match=f"policy.npz has format version {newer}"):
        storage.read_arrays(Path("policy.npz"))


def test_wandb_gets_a_run_for_each_seed_and_a_resumed_run_keeps_it():
    from wandb.proto import wandb_internal_pb2

    def read_records(path):
        data, offset = path.read_bytes(), 7  # a file header, then records with 7-byte headers of their own
        while offset < len(data):
            size = int.from_bytes(data[offset + 4 : offset + 6], "little")
            yield wandb_internal_pb2.Record.FromString(data[offset + 7 : offset + 7 + size])
            offset += 7 + size

    Counter(epochs=2).train()
    assert not Path("run/wandb").exists()
    for epochs in (3, 5):
        Counter(epochs=epochs, wandb=True, run_dir=str(Path("run").resolve())).train()
        time.sleep(1)  # wandb names an offline directory by the second of its start
    logged = {}
    for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")):
        rows = [
            {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
            for record in read_records(path)
        ]
        logged.setdefault(path.stem, []).extend(float(row["critic_loss"]) for row in rows if row)
        assert b"updates_per_epoch" in path.read_bytes()
        for private_text in (sys.executable, str(Path.cwd()), str(ROOT), socket.gethostname()):
            assert len(private_text) < 4 or private_text.encode() not in path.read_bytes(), private_text
    run_id = RunDirectory(Path("run")).read_record()["id"]
    assert logged == {f"run-{run_id}-{seed}": [2, 3, 4] for seed in (0, 1)}


def test_tensorboard_gets_each_seeds_metrics_by_update_across_an_extension():
    pytest.importorskip("tensorboardX")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Counter(epochs=1, updates_per_epoch=10).train()
    for epochs in (2, 4):
        Counter(epochs=epochs, updates_per_epoch=10, tensorboard=True).train()
    events = reader.EventAccumulator("run/seed_1/tensorboard").Reload()
    assert [(event.step, event.value) for event in events.Scalars("critic_loss")] == [(20, 1), (30, 2), (40, 3)]
    assert [(event.step, event.value) for event in events.Scalars("eval_return")] == [(20, 2), (40, 4)]
