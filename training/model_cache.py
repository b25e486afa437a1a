"""Gets each seed's model: from the run directory, from the shared cache, or by fitting it."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import marshal
import shutil
import sys
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from edge_of_reach.common import ModelTrainer
from edge_of_reach.errors import UserError
from edge_of_reach.training import provenance, storage
from edge_of_reach.training.devices import get_cache_directory
from edge_of_reach.training.logs import logger
from edge_of_reach.training.model_fitting import METRIC_PREFIX, fit_models
from edge_of_reach.training.run import Run
from edge_of_reach.training.run_identity import Record

Arrays = dict[str, np.ndarray]


def build_stored_model(trainer: ModelTrainer, arrays: Arrays) -> Any:
    """The model in the arrays of a model.npz."""
    weights = {name: array for name, array in arrays.items() if not name.startswith(METRIC_PREFIX)}
    weights = {name: array for name, array in weights.items() if name not in ("format_version", "epochs", "cache_key")}
    return trainer.build_model(unflatten_dict(weights, sep="-"))


def describe_trainer(trainer: ModelTrainer) -> list:
    """A trainer's class, fields and code, for the cache key."""
    cls, files, interactive_code = type(trainer), [], []
    if vars(trainer).keys() - {field.name for field in dataclasses.fields(trainer)}:
        raise UserError(f"{cls.__name__} has attributes that are not dataclass fields, so its model cannot be cached.")
    try:
        fields = json.dumps(dataclasses.asdict(trainer))
    except TypeError as error:
        raise UserError(
            f"The fields of {cls.__name__} must be numbers, strings or dataclasses of them: {error}"
        ) from error
    if "<locals>" in cls.__qualname__:
        raise UserError(f"Define {cls.__name__} at the top level of a file, and pass its hyperparameters as fields.")
    for base in cls.__mro__[: cls.__mro__.index(ModelTrainer) + 1]:
        files.append(Path(getattr(sys.modules.get(base.__module__), "__file__", None) or ""))
        methods = [inspect.unwrap(value) for name, value in vars(base).items() if not name.startswith("__")]
        for code in (method.__code__ for method in methods if inspect.isfunction(method)):
            if Path(code.co_filename).is_file():
                files.append(Path(code.co_filename))
            else:  # defined in a notebook
                interactive_code.append(marshal.dumps(code).hex())
    hashes = sorted(map(provenance.hash_source, provenance.find_dependencies(files)))
    return [cls.__qualname__, fields, hashes, interactive_code]


class ModelCache:
    """A cached model is keyed by the arrays that it is fitted to, its trainer's fields and code, and its seed."""

    def __init__(self, run: Run, trainer: ModelTrainer, data: Any) -> None:
        self.run, self.trainer, self.data = run, trainer, data

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256(storage.to_json([describe_trainer(self.trainer), self.run.config.precision]).encode())
        for array in map(np.ascontiguousarray, jax.tree.leaves(self.data)):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def load_models(self) -> list[Any]:
        """The model of each of `run.pending_seeds`. Once an agent has trained on a model, it keeps that one."""
        missing = []
        for member, seed in self.run.pending_seeds:
            path = member.directory.get_seed_path(seed) / "model.npz"
            if not path.exists() or not (
                member.checkpoints.step
                or storage.read_arrays(path).get("cache_key") in (None, self._get_path(seed).stem)
            ):
                missing.append((member, seed))
        self._fill_cache({seed: member.stored_record for member, seed in missing})
        models, messages = [], {}
        for member, seed in self.run.pending_seeds:
            path = member.directory.get_seed_path(seed) / "model.npz"
            if (member, seed) in missing:
                storage.write_arrays(path, storage.read_arrays(self._get_path(seed)))
            arrays = storage.read_arrays(path)
            models.append(build_stored_model(self.trainer, arrays))
            metrics = {
                name.removeprefix(METRIC_PREFIX): x for name, x in arrays.items() if name.startswith(METRIC_PREFIX)
            }
            if summary := "".join(f", {name} {value:.4g}" for name, value in metrics.items()):
                messages[seed] = f"Seed {seed}: the model trained for {arrays['epochs']} epochs{summary}."
        for message in messages.values():
            logger.info(message)
        return models

    def _get_path(self, seed: int) -> Path:
        return get_cache_directory() / "models" / f"{provenance.compute_digest([self._digest, seed], 24)}.npz"

    def _fill_cache(self, stored_records: dict[int, Record | None]) -> None:
        """Fit the models of these seeds that the cache lacks."""
        paths = {seed: self._get_path(seed) for seed in sorted(stored_records)}  # a fixed lock order prevents deadlock
        with contextlib.ExitStack() as locks:
            for seed, path in paths.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(path.with_suffix(".lock"))
                try:
                    locks.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    logger.info(f"Waiting for another run that is fitting the same model ({path}).")
                    locks.enter_context(lock.acquire())
                if path.exists():
                    logger.info(f"Seed {seed}: using the cached model {path}.")
                else:
                    self._adopt_format_1_fit(stored_records[seed], seed, path.with_suffix(".fitting"))
            if missing_paths := {seed: path for seed, path in paths.items() if not path.exists()}:
                fit_models(self.trainer, self.data, missing_paths, self.run.config.checkpoint_seconds)
            for path in paths.values():
                shutil.rmtree(path.with_suffix(".fitting"), ignore_errors=True)

    @staticmethod
    def _adopt_format_1_fit(record: Record | None, seed: int, directory: Path) -> None:
        """Move the interrupted fit of a format 1 run, which was keyed by its dataset and config, to `directory`."""
        if record and record["format_version"] == 1 and not directory.exists():
            settings = record["settings"]
            model = {
                name.removeprefix("model."): value for name, value in settings.items() if name.startswith("model.")
            }
            for class_name in ("ModelConfig", "WorldModelConfig"):
                key = provenance.compute_digest(
                    [record["data"]["sha256"], [class_name, model, settings["precision"]], seed], 24
                )
                if (old_directory := directory.with_stem(key)).exists():
                    old_directory.rename(directory)
