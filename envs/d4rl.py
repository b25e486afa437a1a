"""D4RL v2 locomotion datasets by name: spelling, checksums and downloads."""

import csv
import functools
import os
import re
from pathlib import Path

from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.errors import UserError

DATASET_TYPES = ("random", "medium", "medium-replay", "medium-expert", "expert", "full-replay")
NAMES = [f"{task}-{dataset_type}" for task in LOCOMOTION_SPECS for dataset_type in DATASET_TYPES]
SOURCES = (
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/gym_mujoco_v2",
    "https://huggingface.co/datasets/imone/D4RL/resolve/main",
)


def canonicalize_name(name: str) -> str:
    """`Walker2d_medexp-v2` becomes `walker2d-medium-expert`. A name that is not D4RL's stays as it is."""
    normalized = name.strip().lower().replace("_", "-")
    short = re.sub("medexp$", "medium-expert", re.sub("mixed$", "medium-replay", normalized.removesuffix("-v2")))
    return short if short in NAMES else normalized if normalized in (*LOCOMOTION_SPECS, "point2d", "none") else name


def file_name(name: str) -> str:
    task, dataset_type = name.split("-", 1)
    return f"{task}_{dataset_type.replace('-', '_')}-v2.hdf5"


@functools.cache
def checksums() -> dict[str, tuple[int, str]]:
    """Size in bytes and SHA-256 of each file, by dataset name."""
    with Path(__file__).with_name("d4rl_checksums.tsv").open() as table:
        rows = {row["file"]: (int(row["bytes"]), row["sha256"]) for row in csv.DictReader(table, delimiter="\t")}
    return {name: rows[file_name(name)] for name in NAMES}


def identify_file(path: Path) -> str | None:
    """The D4RL dataset that a file is, byte for byte, if any."""
    import pooch

    for name, (size, sha256) in checksums().items():
        if path.stat().st_size == size and pooch.file_hash(str(path)) == sha256:
            return name
    return None


def are_downloads_allowed() -> bool:
    return os.environ.get("EDGE_OF_REACH_OFFLINE", "0").lower() in ("", "0", "false", "no")


def fetch(name: str) -> Path:
    """The verified file of a dataset, downloaded if D4RL's own directory does not hold it yet."""
    path = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser() / file_name(name)
    if not path.exists() and _download_file(name, path):
        return path
    if identify_file(path) != name:
        raise UserError(
            f"{path} does not match the checksum of D4RL's {name}. If it is a truncated download, delete it and "
            "run again. If it is your own data, pass it with --dataset."
        )
    return path


def _download_file(name: str, path: Path) -> bool:
    """Whether this process downloaded the file; another that started at the same time may have."""
    import filelock
    import pooch

    (size, sha256), failures = checksums()[name], []
    advice = f"Put the file at {path} ({size:,} bytes), or name a mirror in EDGE_OF_REACH_MIRRORS."
    if not are_downloads_allowed():
        raise UserError(f"{name} is not on this machine, and EDGE_OF_REACH_OFFLINE forbids downloads. {advice}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"):
        if path.exists():
            return False
        for source in os.environ.get("EDGE_OF_REACH_MIRRORS", "").split() or SOURCES:
            url = f"{source.rstrip('/')}/{path.name}"
            try:
                pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, progressbar=True)
                return True
            except (OSError, ValueError) as error:
                failures.append(f"\n  {url}: {' '.join(str(error).split())[:200]}")
    raise UserError(f"Could not download {name}. Tried:{''.join(failures)}\n{advice}")
