"""The runs behind a figure, which it trains or reads."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import tyro

from edge_of_reach.errors import UserError
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import restore_config
from edge_of_reach.training.devices import split_cpu_devices
from edge_of_reach.training.run_directory import RunDirectory
from edge_of_reach.training.run_identity import apply_stored_preset, get_default_directory

T = TypeVar("T")


def get_algorithm_name(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One run of one of the package's algorithms."""

    module: ModuleType
    config: Any

    @classmethod
    def create(cls, module: ModuleType, parent_directory: str, **values: Any) -> "Experiment":
        """The run in the directory that the same flags give on the command line."""
        path = get_default_directory(Path(parent_directory), get_algorithm_name(module), module.Config(**values))
        return cls(module, apply_stored_preset(module.Config(**values, run_dir=str(path)), str(module.__file__)))

    @classmethod
    def load(cls, run_directory: str, modules: Sequence[ModuleType]) -> "Experiment":
        """An existing run of one of `modules`, with its stored config."""
        path, modules_by_name = (
            Path(run_directory).expanduser(),
            {get_algorithm_name(module): module for module in modules},
        )
        record = RunDirectory(path).read_record()
        if record["algorithm"] not in modules_by_name or record["code"]:
            actual = f"{'a copy named ' if record['code'] else ''}{record['algorithm']}"
            raise UserError(f"{path} is a run of {actual}. Expected a run of {' or '.join(modules_by_name)}.")
        module = modules_by_name[record["algorithm"]]
        return cls(module, restore_config(module.Config, record["settings"] | {"run_dir": str(path)}))

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(Path(self.config.run_dir))

    @property
    def seeds(self) -> range:
        return range(self.config.seed, self.config.seed + self.config.num_seeds)

    def train(self) -> "Experiment":
        """Train the run, unless it is complete."""
        self.module.train(self.config)
        return self

    def _read_metrics(self, seed: int) -> list[dict[str, Any]]:
        return self.directory.read_metrics(seed)[: self.config.epochs]  # the run may have been extended since

    def read_curves(self, name: str) -> np.ndarray:
        """A metric as [seeds, epochs], with NaN where it has no value."""
        curves = np.full((len(self.seeds), self.config.epochs), np.nan)
        for curve, lines in zip(curves, map(self._read_metrics, self.seeds), strict=True):
            curve[: len(lines)] = np.array([line.get(name) for line in lines], float)
        return curves

    def read_final_values(self, name: str) -> list[float]:
        """Each seed's last value of a metric, also if it diverged early."""
        return np.array([self._read_metrics(seed)[-1].get(name) for seed in self.seeds], float).tolist()

    def describe(self) -> dict[str, Any]:
        record = self.directory.read_record()
        return {
            "algorithm": record["algorithm"],
            "env": self.config.env,
            "epochs": self.config.epochs,
            "changed": record["changed"],
            "seeds": list(self.seeds),
            "data": record["data"] and {key: record["data"][key] for key in ("kind", "name", "rows", "sha256")},
        }


def run_figure_cli(options_class: type[T], make_figure: Callable[[T], None], description: str | None) -> None:
    with exit_on_user_error():
        options = tyro.cli(options_class, description=description)
        split_cpu_devices(getattr(options, "num_seeds", 1))
        make_figure(options)
