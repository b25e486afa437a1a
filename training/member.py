"""One run directory within a `Run`: whether it belongs to a config, and the state from which it resumes."""

import dataclasses
from pathlib import Path
from typing import Any

from edge_of_reach.errors import UserError
from edge_of_reach.training import run_identity, storage
from edge_of_reach.training.checkpoints import Checkpoints
from edge_of_reach.training.config import RunConfig, get_field_defaults
from edge_of_reach.training.policies import PolicyAdapter
from edge_of_reach.training.run_directory import RunDirectory
from edge_of_reach.training.run_identity import Record


@dataclasses.dataclass(eq=False)
class Member:
    config: RunConfig
    directory: RunDirectory
    policy: PolicyAdapter
    record: Record
    carry_shapes: Any  # of its checkpoint

    def __post_init__(self) -> None:
        self.seeds = range(self.config.seed, self.config.seed + self.config.num_seeds)
        self.checkpoints = Checkpoints(self.directory.path / "checkpoint", self.config.checkpoint_seconds)
        self.stored_record: Record | None = None
        self.restored_carry: Any = None

    @property
    def is_complete(self) -> bool:
        return all(self.directory.read_result(seed, self.config.epochs) for seed in self.seeds)

    def open(self, algorithm_file: Path) -> None:
        """Validate the directory and read its checkpoint. Nothing is written until both have succeeded."""
        path = self.directory.path
        if (path / "config.json").exists():
            self.stored_record = self.directory.read_record()
            self._check_identity(self.stored_record)
            if self.is_complete:
                self.record |= {"changed": self.stored_record["changed"]}
                return
            self._restore_checkpoint()
            self.record = self._merge_records(self.stored_record)
        elif any(path.glob("seed_*")) or self.checkpoints.directory.exists():
            raise UserError(f"{path} holds results but no config.json. Choose another --run-dir.")
        source_copy = path / "code" / self.record["code_versions"][-1]["digest"] / algorithm_file.name
        if algorithm_file.is_file() and not source_copy.exists():
            with storage.atomic_write(source_copy) as temporary_path:
                temporary_path.write_bytes(algorithm_file.read_bytes())
        self.directory.write_record(self.record)

    def take_carry(self) -> Any:
        """The newest checkpoint as host arrays, or None. The member keeps no reference to it."""
        carry, self.restored_carry = self.restored_carry, None
        return self.checkpoints.restore(self.carry_shapes) if carry is None and self.checkpoints.step else carry

    def _check_identity(self, stored: Record) -> None:
        path = self.directory.path
        if differences := run_identity.find_differences(stored, self.record, get_field_defaults(type(self.config))):
            listing = "".join(f"\n  {difference}" for difference in differences)
            raise UserError(f"{path} holds a different run:{listing}\nChoose another --run-dir, or delete it.")
        changed_files = run_identity.find_changed_files(stored, self.record["code_versions"][0]["files"])
        has_output = any(any(path.glob(pattern)) for pattern in ("checkpoint", "seed_*/**/result.json"))
        if changed_files and has_output and not self.config.allow_code_change:
            more = f" and {len(changed_files) - 10} more" if len(changed_files) > 10 else ""
            raise UserError(
                f"{path} was trained with other code. Changed: {', '.join(changed_files[:10])}{more}.\n"
                "Choose another --run-dir, or pass --allow-code-change to resume it and record both versions."
            )

    def _restore_checkpoint(self) -> None:
        path, epochs = self.directory.path, self.config.epochs
        self.restored_carry = self.checkpoints.restore(self.carry_shapes)
        results = filter(None, map(self.directory.read_latest_result, self.seeds))
        finished_epochs = [result["epoch"] for result in results if result["status"] == "finished"]
        finished_epochs += self.directory.list_archived_epochs()
        if epochs < (reached_epoch := max([self.checkpoints.step, *finished_epochs])):
            raise UserError(f"{path} has reached epoch {reached_epoch}, which is past --epochs={epochs}.")
        if self.restored_carry is None and min(finished_epochs, default=epochs) < epochs:
            raise UserError(f"{path} has no checkpoint to extend from. Choose another --run-dir.")

    def _merge_records(self, stored: Record) -> Record:
        # `changed` stays relative to the preset that the run began with.
        changed = {name: value for name, value in stored["changed"].items() if name != "epochs"}
        changed |= {name: value for name, value in self.record["changed"].items() if name == "epochs"}
        [version], step = self.record["code_versions"], self.checkpoints.step
        versions = [old for old in run_identity.get_code_versions(stored) if old["from_epoch"] < step]
        if not versions or versions[-1]["digest"] != version["digest"]:
            versions.append(version | {"from_epoch": step})
        return self.record | {"id": stored["id"], "changed": changed, "code_versions": versions}
