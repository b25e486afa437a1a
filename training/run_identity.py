"""What identifies a run (its config, its data and its code), and the names that follow from it."""

import dataclasses
import hashlib
import importlib.metadata
import itertools
import re
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import jax

from edge_of_reach.envs import replicas
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.envs.pixel_tasks import VD4RL
from edge_of_reach.envs.tasks import split_env_name
from edge_of_reach.training import provenance, storage
from edge_of_reach.training.config import RunConfig, flatten_config, get_field_defaults, replace_values, to_flag

C = TypeVar("C", bound=RunConfig)
Record = dict[str, Any]  # the contents of a config.json

# These do not affect results. A dataset is identified by its hash, wherever it is.
INCIDENTAL_FIELDS = ("run_dir", "wandb", "tensorboard", "checkpoint_seconds", "allow_code_change", "dataset")
LIBRARIES = ("edge-of-reach", "jax", "jaxlib", "flax", "optax", "numpy", "mujoco", "gymnasium")
MAX_NAME_LENGTH = 120


def sanitize_name(name: str, suffix: str = "") -> str:
    """A portable file name for `name + suffix`. If a character is replaced or dropped, a hash keeps it unique."""
    full_name = name + suffix
    if len(full_name) <= MAX_NAME_LENGTH and re.fullmatch(r"[A-Za-z0-9_.=-]*", full_name):
        return full_name
    name, suffix = (re.sub(r"[^A-Za-z0-9_.=-]+", "-", text) for text in (name, suffix[-MAX_NAME_LENGTH // 2 :]))
    digest = hashlib.sha256(full_name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[: MAX_NAME_LENGTH - len(suffix)]}{suffix}_{digest}"


def sort_names(config: RunConfig, names: Collection[str]) -> list[str]:
    """`names` in the order that run names use."""
    shared_names = [field.name for field in dataclasses.fields(RunConfig)]

    def get_rank(name: str) -> int:
        if name in shared_names:
            return 1 if shared_names.index(name) <= shared_names.index("updates_per_epoch") else 3
        return 0 if name in ("termination", *config.preset_fields) else 4 if "." in name else 2

    return sorted((name for name in flatten_config(config) if name in names), key=get_rank)


def get_changed_values(config: RunConfig) -> dict[str, Any]:
    """The values that differ from the preset and affect the result."""
    cls, values = type(config), flatten_config(config)
    preset = flatten_config(cls(**{name: values[name] for name in cls.preset_fields}))
    preset |= {name: getattr(cls(env=config.env), name) for name in cls.preset_fields}
    names = {name for name in values if name not in INCIDENTAL_FIELDS and values[name] != preset[name]}
    return {name: values[name] for name in sort_names(config, names)}


def format_value(name: str, value: Any) -> str:
    return f"{name}={value:g}" if isinstance(value, float) and float(f"{value:g}") == value else f"{name}={value}"


def has_values(run_directory: Path, values: dict[str, Any]) -> bool:
    stored = storage.read_json(run_directory / "config.json")["settings"]
    return all(stored.get(name) == value for name, value in values.items())


def get_default_directory(parent: Path, algorithm: str, config: RunConfig, varied: Collection[str] = ()) -> Path:
    """The directory of a run under `parent`. A name that is too long keeps its seed and its `varied` fields."""
    values, changed = flatten_config(config), get_changed_values(config)

    def format_name(names: Collection[str], suffix_names: Collection[str] | None = None) -> str:
        parts = {
            name: format_value(name, values[name])
            for name in sort_names(config, names)
            if name not in ("epochs", "seed")
        }
        prefix = [algorithm, config.env, *([Path(values["dataset"]).name] if values.get("dataset") else [])]
        full_name = "_".join([*prefix, *parts.values(), f"seed{config.seed}"])
        if suffix_names is None or len(full_name) <= MAX_NAME_LENGTH:
            return sanitize_name(full_name)
        suffix = "_".join(
            ["", *(parts.pop(name) for name in list(parts) if name in suffix_names), f"seed{config.seed}"]
        )
        return sanitize_name("_".join([*prefix, *parts.values()]), suffix)

    # Format 1 truncated long names, and had other presets, so a flag could be in a name or not.
    explicit_names = [name for name in ("eval_every", "precision") if name in config.explicit_names]
    for count in range(len(explicit_names) + 1):
        for toggled_names in itertools.combinations(explicit_names, count):
            path = parent / format_name(changed.keys() ^ set(toggled_names))
            if (path / "config.json").exists() and (
                not count or has_values(path, {name: values[name] for name in explicit_names})
            ):
                return path
    return parent / format_name(changed, varied)


def get_run_directory(algorithm_file: str, config: RunConfig) -> Path:
    if config.run_dir:
        return Path(config.run_dir).expanduser()
    return get_default_directory(Path("runs"), Path(algorithm_file).stem, config)


def apply_stored_preset(config: C, algorithm_file: str) -> C:
    """If the run exists, take the values left to the preset from its config.json, since presets can change."""
    if config.population:  # its members have theirs already
        return config
    path = get_run_directory(algorithm_file, config)
    if not (path / "config.json").exists():
        return config
    record, requested = storage.read_json(path / "config.json"), flatten_config(config)
    stored = get_field_defaults(type(config)) | record["settings"]
    if record["algorithm"] != Path(algorithm_file).stem or any(
        stored[name] != requested[name] for name in config.preset_fields
    ):
        return config
    explicit_names = {*INCIDENTAL_FIELDS, "epochs", *config.explicit_names}
    values = {
        name: stored[name]
        for name, value in requested.items()
        if stored.get(name, value) != value
        and name not in record["changed"]
        and not explicit_names & {name, name.partition(".")[0]}
    }
    return replace_values(config, values | {"run_dir": str(path)}) if values else config


def make_record(algorithm_file: Path, config: RunConfig, data: dict[str, Any] | None) -> Record:
    settings = flatten_config(config)
    files = provenance.fingerprint_run(algorithm_file, settings)
    is_copy = algorithm_file.is_file() and not provenance.is_builtin_algorithm(algorithm_file)
    return {
        "id": uuid.uuid4().hex[:16],
        "algorithm": algorithm_file.stem,
        "code": provenance.hash_source(algorithm_file) if is_copy else None,
        "settings": settings,
        "changed": get_changed_values(config),
        "data": data,
        "versions": {name: importlib.metadata.version(name) for name in LIBRARIES},
        "device": f"{jax.local_device_count()} × {jax.devices()[0].device_kind}",
        "code_versions": [{"digest": provenance.compute_digest(files), "from_epoch": 0, "files": files}],
    }


def get_code_versions(record: Record) -> list[dict[str, Any]]:
    """Each version of the code that has trained the run. Format 1 fingerprinted only a copied algorithm file."""
    files = {f"{record['algorithm']}.py": record["code"]} if record["code"] else {}
    return record.get("code_versions", [{"digest": None, "from_epoch": 0, "files": files}])


def find_changed_files(record: Record, files: dict[str, str]) -> list[str]:
    """The files whose hashes differ between the stored run and `files`."""
    version = get_code_versions(record)[-1]
    names = version["files"].keys() | (files.keys() if version["digest"] else set())
    return sorted(name for name in names if version["files"].get(name) != files.get(name))


def find_config_differences(record: Record, settings: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """The `settings` that prevent resuming the stored run. A field that it lacks had its value in `defaults`."""
    stored = defaults | record["settings"]
    return [
        f"{to_flag(name)}: stored {stored[name]}, requested {value}"
        for name, value in settings.items()
        if name not in (*INCIDENTAL_FIELDS, "epochs")
        and storage.to_json(stored.get(name, value)) != storage.to_json(value)
        and stored[name] != value
    ]


def find_differences(stored: Record, requested: Record, defaults: dict[str, Any]) -> list[str]:
    """The differences of algorithm, data and config that prevent `requested` from resuming `stored`."""
    differences = []
    if stored["algorithm"] != requested["algorithm"]:
        differences.append(f"algorithm: stored {stored['algorithm']}, requested {requested['algorithm']}")
    stored_data, requested_data = stored["data"] or {}, requested["data"] or {}
    if stored_data.get("sha256") != requested_data.get("sha256"):
        differences.append(
            f"data: stored {stored_data.get('source')}, requested other transitions from {requested_data.get('source')}"
        )
    return differences + find_config_differences(stored, requested["settings"], defaults)


def get_data_label(record: Record) -> str:
    """What a run trained on. Only D4RL's own file is called by a D4RL name alone."""
    env, data = record["settings"]["env"], record["data"]
    if data and data["kind"] == "replica":
        approximate = "approximate " if data["name"] in replicas.EXPERT_CLONES else ""
        return f"{approximate}replica of {data['name']} ({data['sha256'][:6]}, not D4RL)"
    if data is None or (data["kind"] != "file" and data["name"] == env):
        return env
    if data["kind"] == "d4rl":
        return f"{data['name']} (with the preset of {env})"
    if env in VD4RL:
        return f"{VD4RL[env][0]}: {data['name']} ({data['sha256'][:6]}, not checked to be V-D4RL)"
    task_name = split_env_name(env)[0]
    return f"{task_name}: {data['name']} ({data['sha256'][:6]}{', not D4RL' if task_name in LOCOMOTION_SPECS else ''})"
