"""Checksummed checkpoints, written by orbax."""

import contextlib
import dataclasses
import logging
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.errors import UserError
from edge_of_reach.training import formats
from edge_of_reach.training.logs import logger


def compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays.keys() - {"checksum"}):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


@contextlib.contextmanager
def open_checkpointer() -> Iterator[Any]:
    """An orbax checkpointer, with its logging silenced: `Checkpoints` reports each failure once."""
    absl_logger = logging.getLogger("absl")
    level, root_handlers = absl_logger.level, list(logging.root.handlers)
    absl_logger.setLevel(logging.CRITICAL)
    try:
        import orbax.checkpoint as ocp

        array_handler = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)  # they are copies already
        registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, array_handler))
        yield ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=registry))
    finally:
        absl_logger.setLevel(level)
        logging.root.handlers = root_handlers  # absl calls `logging.basicConfig`


def read_all_files(directory: Path) -> None:
    """Raise `OSError` if any file under `directory` cannot be read."""
    for path in directory.iterdir():
        if path.is_dir():
            read_all_files(path)
        else:
            with path.open("rb") as file, open(os.devnull, "wb") as sink:
                shutil.copyfileobj(file, sink)


@dataclasses.dataclass
class Checkpoints:
    """The two newest states, in `directory/<step>`. Only one process may use a directory."""

    directory: Path
    interval_seconds: float = 0.0
    step: int = 0  # of the newest valid checkpoint

    def restore(self, template: Any) -> Any:
        """The newest undamaged state as host arrays, or None. An unreadable checkpoint is an error, not damage."""
        try:
            names = os.listdir(self.directory) if self.directory.exists() else []
            for step in sorted((int(name) for name in names if name.isdecimal()), reverse=True):
                path = self.directory.resolve() / str(step)
                if arrays := self._read(path):
                    formats.check_format_version(arrays, path)
                    arrays, self.step = (formats.migrate_checkpoint(arrays, formats.to_named_arrays(template)), step)
                    return formats.from_named_arrays(template, arrays, path)
                read_all_files(path)
                logger.warning(f"{path} is damaged, and is skipped.")
        except OSError as error:
            raise UserError(
                f"Cannot read the checkpoint: {error}. Nothing was changed. Fix access, and rerun."
            ) from error
        return None

    @staticmethod
    def _read(path: Path) -> dict[str, np.ndarray] | None:
        with open_checkpointer() as checkpointer:
            try:
                arrays = {name: np.asarray(array) for name, array in checkpointer.restore(path).items()}
                return arrays if arrays["checksum"] == compute_checksum(arrays) else None
            except MemoryError:
                raise
            except Exception:  # damage raises any of orbax's, tensorstore's or json's errors
                return None

    def save(self, step: int, state: Any) -> None:
        """Delete all but the newest valid checkpoint, which also frees disk space, then add this one."""
        for path in self.directory.glob("*"):
            if path.name != str(self.step):
                shutil.rmtree(path, ignore_errors=True)
        arrays = formats.to_named_arrays(state) | {"format_version": np.asarray(formats.FORMAT_VERSION)}
        arrays["checksum"] = np.asarray(compute_checksum(arrays))
        try:
            with open_checkpointer() as checkpointer:
                checkpointer.save(self.directory.resolve() / str(step), arrays)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not save to {self.directory}: {str(error)[:300]}\n"
                f"Is the disk full? The same command resumes from epoch {self.step}."
            ) from error
        self.step = step


@dataclasses.dataclass
class CheckpointGroup:
    """Saves the parts of a batched state, given as leaves, to their own checkpoints. `step` counts from now."""

    parts: list[Checkpoints]
    indices: Sequence[int | slice]  # of each part along the leading axis
    structure: Any  # of one part's pytree
    step: int = 0

    @property
    def interval_seconds(self) -> float:
        return self.parts[0].interval_seconds

    def save(self, step: int, leaves: list[np.ndarray]) -> None:
        for part, index in zip(self.parts, self.indices, strict=True):
            part.save(part.step + step - self.step, self.structure.unflatten([np.asarray(x[index]) for x in leaves]))
        self.step = step
