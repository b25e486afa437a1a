"""The files of a run directory. docs/runs.md describes them."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import filelock

from edge_of_reach.errors import UserError
from edge_of_reach.training import storage

Result = dict[str, Any]  # the contents of a result.json, and under "folder" the directory that holds it


@dataclasses.dataclass
class RunDirectory:
    path: Path

    def get_seed_path(self, seed: int) -> Path:
        return self.path / f"seed_{seed}"

    def acquire_lock(self) -> filelock.AcquireReturnProxy:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Wait, or choose another --run-dir.") from None

    def read_record(self) -> dict[str, Any]:
        path = self.path / "config.json"
        if not path.is_file():
            raise UserError(f"{self.path} is not a run directory: it has no config.json.")
        record = storage.read_json(path)
        has_keys = {"algorithm", "code", "changed", "data"} <= record.keys() and isinstance(
            record.get("settings"), dict
        )
        if not (has_keys and {"env", "seed", "num_seeds", "epochs", "updates_per_epoch"} <= record["settings"].keys()):
            raise UserError(f"{path} is damaged: required keys are missing.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        storage.write_json(self.path / "config.json", {k: v for k, v in record.items() if k != "format_version"})

    def read_latest_result(self, seed: int) -> Result | None:
        path = self.get_seed_path(seed) / "result.json"
        return storage.read_json(path) | {"folder": path.parent} if path.exists() else None

    def read_result(self, seed: int, epochs: int) -> Result | None:
        """A seed's result if it finished exactly `epochs` epochs, or diverged within them."""
        archived = self.get_seed_path(seed) / f"epoch_{epochs}" / "result.json"
        result = self.read_latest_result(seed)
        if result and (result["epoch"] == epochs or (result["status"] == "diverged" and result["epoch"] < epochs)):
            return result
        return storage.read_json(archived) | {"folder": archived.parent} if archived.exists() else None

    def list_archived_epochs(self) -> list[int]:
        """The lengths at which the run finished before it was extended."""
        return sorted({int(path.parent.name[6:]) for path in self.path.glob("seed_*/epoch_[0-9]*/result.json")})

    def archive_result(self, seed: int, epoch: int) -> None:
        """Move a finished result, with a copy of its policy, to `epoch_<epoch>/` before the run is extended."""
        path = self.get_seed_path(seed)
        (path / f"epoch_{epoch}").mkdir(exist_ok=True)
        if (path / "policy.npz").exists():
            with storage.atomic_write(path / f"epoch_{epoch}" / "policy.npz") as temporary_path:
                shutil.copyfile(path / "policy.npz", temporary_path)
        (path / "result.json").replace(path / f"epoch_{epoch}" / "result.json")

    def read_metrics(self, seed: int) -> list[dict[str, Any]]:
        """Complete lines only: a kill or a full disk can truncate the last one."""
        path = self.get_seed_path(seed) / "metrics.jsonl"
        return json.loads(b"[" + b",".join(path.read_bytes().split(b"\n")[:-1] if path.exists() else []) + b"]")

    def write_metrics(self, seed: int, lines: list[dict[str, Any]]) -> None:
        with storage.atomic_write(self.get_seed_path(seed) / "metrics.jsonl") as temporary_path:
            temporary_path.write_text("".join(map(storage.to_json, lines)))

    def append_metrics(self, seed: int, line: dict[str, Any]) -> None:
        with (self.get_seed_path(seed) / "metrics.jsonl").open("a") as file:
            file.write(storage.to_json(line))

    def sync_metrics(self, seed: int) -> None:
        with (self.get_seed_path(seed) / "metrics.jsonl").open("a") as file:
            os.fsync(file.fileno())

    def truncate_metrics(self, seed: int, epoch: int) -> None:
        """Drop the lines after `epoch`, which training is about to repeat, and any partly written file."""
        self.write_metrics(seed, self.read_metrics(seed)[:epoch])
        for path in self.get_seed_path(seed).glob(".partial-*"):
            path.unlink()
