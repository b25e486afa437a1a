"""Atomic writes of JSON and .npz files, which carry a format version and hold no pickle."""

import contextlib
import json
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.errors import UserError
from edge_of_reach.training.formats import FORMAT_VERSION, check_format_version


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary path, for a file or a flat directory, that replaces `path` once written without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary_path
        for written in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None) -> str:
    """Valid JSON, in which a number that is not finite is null."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            item = item.tolist()
        if isinstance(item, Mapping):
            return {key: convert(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [convert(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(convert(value), indent=indent, default=repr) + "\n"


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(to_json({"format_version": FORMAT_VERSION, **value}, indent=1))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    check_format_version(value, path)
    return value


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **{"format_version": FORMAT_VERSION, **arrays})


def read_arrays(path: Path, foreign_key: str | None = None) -> dict[str, np.ndarray]:
    """Read an .npz file. One that has `foreign_key` is in another project's format, and needs no version."""
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged, or is not an .npz file of plain arrays.") from error
    if foreign_key not in arrays:
        check_format_version(arrays, path)
    return arrays
