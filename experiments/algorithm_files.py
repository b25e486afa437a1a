"""Imports an algorithm: one of the package's by name, or a user's copy from its file."""

import importlib
import importlib.util
import sys
import uuid
from pathlib import Path
from types import ModuleType

from edge_of_reach.__main__ import COMMANDS
from edge_of_reach.errors import UserError
from edge_of_reach.training import provenance
from edge_of_reach.training.run_identity import Record, get_code_versions

BUILTIN_ALGORITHMS = tuple(COMMANDS["algorithms"])
TABLE3_ALGORITHMS = ("bc", "cql", "edac", "mopo", "combo", "rambo", "mobile", "ravl")


def import_algorithm(name: str) -> ModuleType:
    """`name` is an algorithm's name, or the path of a Python file."""
    if (builtin_name := name.replace("-", "_")) in BUILTIN_ALGORITHMS:
        return importlib.import_module(f"edge_of_reach.algorithms.{builtin_name}")
    path = Path(name).expanduser().resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{name!r} is not a Python file, nor one of {', '.join(BUILTIN_ALGORITHMS)}.")
    if provenance.is_builtin_algorithm(path):
        return import_algorithm(path.stem)
    spec = importlib.util.spec_from_file_location(f"edge_of_reach_copy_{uuid.uuid4().hex}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Its sibling modules are imported anew: a loaded module of the same name may be another project's, or outdated.
    siblings = {
        file.relative_to(path.parent).parts[0].removesuffix(".py")
        for file in find_user_files(path)
        if file.is_relative_to(path.parent)
    }
    displaced = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in siblings}
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
        sys.modules.update(displaced)
    if not hasattr(module, "Config"):
        raise UserError(f"{path} is not an algorithm file: it defines no `Config`.")
    return module


def find_user_files(algorithm_file: Path) -> list[Path]:
    return [path for path in provenance.find_dependencies([algorithm_file]) if not provenance.is_package_file(path)]


def import_run_algorithm(
    run_directory: Path, record: Record, algorithm_file: str | None, allow_code_change: bool
) -> ModuleType:
    """The algorithm that trained a run. A copy is `algorithm_file`, by default ./ALGORITHM.py."""
    name = record["algorithm"]
    if algorithm_file is None and not record["code"] and name in BUILTIN_ALGORITHMS:
        return import_algorithm(name)
    path = Path(algorithm_file or f"{Path(name).name}.py").expanduser().resolve()
    if not path.is_file() or path.is_relative_to(run_directory.resolve()):
        raise UserError(
            f"{run_directory} was trained by {name}.py, and code in a run directory is never executed. "
            "Pass the path of your own file as --algorithm-file, or as `algorithm_file` to `load_run`."
        )
    stored_hashes = "".join(get_code_versions(record)[-1]["files"].values())
    changed_files = [file.name for file in find_user_files(path) if provenance.hash_source(file) not in stored_hashes]
    if changed_files and not allow_code_change:
        raise UserError(
            f"{', '.join(sorted(changed_files))} changed since {run_directory} was trained. If the networks are "
            "the same, pass --allow-code-change, or `allow_code_change=True` to `load_run`."
        )
    return import_algorithm(str(path))
