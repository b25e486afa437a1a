"""Fingerprints of the first-party code that affects a run: this package, and the user's own modules."""

import ast
import functools
import hashlib
import importlib.util
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edge_of_reach.__main__ import COMMANDS
from edge_of_reach.training import storage

PACKAGE_ROOT = Path(__file__).resolve().parents[1]
PACKAGE_ENTRIES = ("common", "dreamer", "envs", "training", "__main__.py", "errors.py", "ranges.py", "system.py")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def compute_digest(value: Any, length: int = 16) -> str:
    return hashlib.sha256(storage.to_json(value).encode()).hexdigest()[:length]


@functools.cache
def _parse_source(source: bytes) -> tuple[str, list[tuple[int, str]]]:
    """A hash that ignores comments and formatting, and each import as (relative level, dotted name)."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16], imports


def hash_source(path: Path) -> str:
    return _parse_source(path.read_bytes())[0]


def is_builtin_algorithm(path: Path) -> bool:
    return path.resolve().parent == PACKAGE_ROOT / "algorithms" and path.stem in COMMANDS["algorithms"]


def is_package_file(path: Path) -> bool:
    """Whether a file is the package's own. A user's copy may be inside the checkout too."""
    top_level = path.relative_to(PACKAGE_ROOT).parts[0] if path.is_relative_to(PACKAGE_ROOT) else None
    return top_level in PACKAGE_ENTRIES or is_builtin_algorithm(path)


@functools.cache
def _find_import_root(name: str) -> Path | None:
    """The directory that holds the top-level module `name`, unless that is a third-party library."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    locations = spec and (spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else None))
    if not locations:
        return None
    path = Path(next(iter(locations))).resolve()
    is_library = path.is_relative_to(STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(path.parts)
    return None if is_library else path.parent


def find_module_files(dotted_name: str, directory: Path | None) -> Iterator[Path]:
    """The first-party files that importing `dotted_name` runs. A module in `directory` takes precedence."""
    parts = dotted_name.split(".")
    path: Path | None
    if parts[0] == "edge_of_reach":
        path, parts = PACKAGE_ROOT, parts[1:]
    elif directory and any((directory / f"{parts[0]}{suffix}").is_file() for suffix in (".py", "/__init__.py")):
        path = directory
    else:
        path = _find_import_root(parts[0]) or directory
    for part in parts if path else ():
        path = Path(path or "", part)
        yield from (file.resolve() for file in (path / "__init__.py", path.with_name(f"{part}.py")) if file.is_file())


def find_dependencies(files: Iterable[Path]) -> set[Path]:
    """`files`, and all first-party files that they import, directly or not."""
    queue, found = [(file.resolve(), file.resolve().parent) for file in files if file.is_file()], set()
    while queue:
        path, script_directory = queue.pop()
        if path not in found:
            found.add(path)
            for level, name in _parse_source(path.read_bytes())[1]:
                is_ours = is_package_file(path) and name.partition(".")[0] != "edge_of_reach"
                directory = path.parents[level - 1] if level else path.parent if is_ours else script_directory
                queue += [(file, script_directory) for file in find_module_files(name, directory)]
    return found


def fingerprint_files(files: Iterable[Path], directory: Path) -> dict[str, str]:
    """The hash of each dependency of `files`, under a name that does not depend on where the project is."""
    hashes: dict[str, str] = {}
    for path in sorted(find_dependencies(files)):
        if is_package_file(path):
            name = f"edge_of_reach/{path.relative_to(PACKAGE_ROOT).as_posix()}"
        else:
            name = path.relative_to(directory).as_posix() if path.is_relative_to(directory) else path.name
        hashes[name] = hashes.get(name, "") + hash_source(path)
    return dict(sorted(hashes.items()))


def fingerprint_run(algorithm_file: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The hashes of an algorithm file, of the modules that --env and --termination name, and of their imports."""
    files = [algorithm_file]
    for name in ("env", "termination"):
        if location := (settings.get(name) or "").rpartition(":")[0]:
            files += [Path(location)] if location.endswith(".py") else find_module_files(location, None)
    return fingerprint_files(files, algorithm_file.resolve().parent)
