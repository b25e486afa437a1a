"""A JAX reproduction of *The Edge-of-Reach Problem in Offline Model-Based RL*."""

import importlib
from typing import Any

from edge_of_reach.errors import UserError

__all__ = ["UserError", "load_run"]


def __getattr__(name: str) -> Any:
    if name == "load_run":  # imported on first use, since it loads JAX
        return importlib.import_module("edge_of_reach.experiments.loading").load_run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
