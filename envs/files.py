"""Opens HDF5 and `.npz` datasets without reading an array before its shape is checked."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.envs.columns import Columns, Sizes, read_columns
from edge_of_reach.errors import UserError


class NpzArray:
    """A member of an `.npz` archive, with the lazy interface of an HDF5 dataset."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self.archive, self.member = archive, member
        npy = np.lib.format
        with archive.open(member) as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, _, self.dtype = read_header(file)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self.archive.open(self.member) as file:
            return np.lib.format.read_array(file)


def read_file(path: Path, sizes: Sizes | None, states: bool) -> Columns:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    with path.open("rb") as file:
        magic = file.read(2)
    if not magic:
        raise UserError(f"{path} is empty.")
    if magic[0] == 0x80:
        raise UserError(f"{path} is a pickle, which can run code when read. Save its arrays with numpy.savez.")
    try:
        with (_open_npz if magic == b"PK" else _open_hdf5)(path) as arrays:
            return read_columns(arrays, str(path), sizes, states)
    except UserError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is truncated, corrupt, or neither HDF5 nor .npz ({error}).") from error


def read_text(path: Path, key: str) -> str:
    """The byte string under `key` in a file that `read_file` accepts, or an empty string."""
    import h5py

    with h5py.File(path, "r", locking=False) if h5py.is_hdf5(path) else np.load(path) as file:
        return bytes(np.asarray(file[key][()])[()]).decode(errors="replace") if key in file else ""


def _open_hdf5(path: Path) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[Mapping[str, NpzArray]]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        yield {member.removesuffix(".npy"): NpzArray(archive, member) for member in members}
