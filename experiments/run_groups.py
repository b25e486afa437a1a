"""Finds run directories, and groups their seeds by config, data and code."""

import collections
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from edge_of_reach.errors import UserError
from edge_of_reach.training import provenance
from edge_of_reach.training.run_directory import RunDirectory
from edge_of_reach.training.run_identity import INCIDENTAL_FIELDS, Record, get_code_versions, get_data_label

# Runs that differ only in these form one group.
POOLED_FIELDS = (*INCIDENTAL_FIELDS, "seed", "num_seeds", "eval_every", "diagnostics")


class SeedResult(NamedTuple):
    path: Path
    status: str  # finished, diverged, failed (no finite return), conflict, unfinished or unreadable
    scores: dict[str, float]


class Group(NamedTuple):
    """The seeds of one algorithm with the same config, data and code."""

    record: Record
    seeds: dict[int, SeedResult]
    code_label: str = ""  # set if only the code tells this group from another

    @property
    def algorithm(self) -> str:
        code = self.record["code"]
        return self.record["algorithm"] + (f" (copy {code[:6]})" if code else "") + self.code_label

    @property
    def settings(self) -> str:
        """What differs from the preset, and which preset that is if the data's label does not say."""
        env = self.record["settings"]["env"]
        values = ({} if env in get_data_label(self.record) else {"env": env}) | self.record["changed"]
        return " ".join(f"{name}={value}" for name, value in values.items() if name not in POOLED_FIELDS)

    @property
    def measures(self) -> list[str]:
        """The score if the task has one, else each return. The two never share a column."""
        names = list(dict.fromkeys(name for seed in self.seeds.values() for name in seed.scores))
        return ["eval_score"] if "eval_score" in names else names or [""]


def find_run_directories(roots: tuple[str, ...]) -> Iterator[RunDirectory]:
    visited = set()
    for root in roots:
        if not Path(root).is_dir():
            raise UserError(f"{root} is not a directory.")
        for path, subdirectories, files in os.walk(root, followlinks=True):
            if (real_path := os.path.realpath(path)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories.sort()
            if "config.json" in files:
                subdirectories[:] = [
                    name
                    for name in subdirectories
                    if name not in ("checkpoint", "code", "wandb") and not name.startswith("seed_")
                ]
                yield RunDirectory(Path(path))


def read_seed_result(directory: RunDirectory, seed: int, epochs: int) -> SeedResult:
    path = directory.get_seed_path(seed)
    try:
        if (result := directory.read_result(seed, epochs)) is None:
            return SeedResult(path, "unfinished", {})
        scores = {
            name: value for name, value in result.items() if name.endswith(("_return", "_score")) and value is not None
        }
        # A run without a simulator logs no return. One whose return is not finite logs null.
        last_line = {} if scores else next(iter(directory.read_metrics(seed)[result["epoch"] - 1 :]), {})
        return SeedResult(
            path, "failed" if any(name.endswith("_return") for name in last_line) else result["status"], scores
        )
    except (ValueError, KeyError, OSError):
        return SeedResult(path, "unreadable", {})


def read_records(directory: RunDirectory) -> list[Record]:
    """The run's record. While an extension is unfinished, also that of the last length at which it finished."""
    record = directory.read_record()
    settings, records = record["settings"], [record]
    if not (directory.get_seed_path(settings["seed"]) / "result.json").exists():
        for epochs in directory.list_archived_epochs()[-1:]:
            versions = [version for version in get_code_versions(record) if version["from_epoch"] < epochs]
            overrides = {name: record[name] | {"epochs": epochs} for name in ("settings", "changed")}
            records.append(record | overrides | {"code_versions": versions})
    return records


def get_group_key(record: Record) -> tuple[str, ...]:
    def to_float(value: Any) -> Any:  # 1 and 1.0 are the same value
        return list(map(to_float, value)) if isinstance(value, list) else float(value) if type(value) is int else value

    settings = sorted(
        (name, to_float(value)) for name, value in record["settings"].items() if name not in POOLED_FIELDS
    )
    code = provenance.compute_digest([record["code"], [version["digest"] for version in get_code_versions(record)]])
    return (get_data_label(record), record["algorithm"], (record["data"] or {}).get("sha256", ""), repr(settings), code)


def find_groups(roots: tuple[str, ...]) -> list[Group]:
    groups: dict[tuple[str, ...], Group] = {}
    for directory in find_run_directories(roots):
        try:
            records = {get_group_key(record): record for record in read_records(directory)}
        except (UserError, OSError, KeyError, TypeError) as error:
            print(f"Skipped {directory.path}: {error}", file=sys.stderr)
            continue
        for key, record in records.items():
            seeds, settings = groups.setdefault(key, Group(record, {})).seeds, record["settings"]
            for seed in range(settings["seed"], settings["seed"] + settings["num_seeds"]):
                result, other = read_seed_result(directory, seed, settings["epochs"]), seeds.get(seed)
                if other is None or other.status in ("unfinished", "unreadable"):
                    seeds[seed] = result
                elif result.status not in ("unfinished", "unreadable") and result[1:] != other[1:]:
                    print(
                        f"Conflict: {other.path} and {result.path} are the same seed with different results.",
                        file=sys.stderr,
                    )
                    seeds[seed] = SeedResult(other.path, "conflict", {})
    if not groups:
        raise UserError(f"There are no runs under {', '.join(roots)}.")
    labels = {key: (key[0], group.algorithm, group.settings) for key, group in groups.items()}
    label_counts = collections.Counter(labels.values())
    return [
        groups[key]._replace(code_label=f" (code {key[-1][:6]})" if label_counts[labels[key]] > 1 else "")
        for key in sorted(groups)
    ]
