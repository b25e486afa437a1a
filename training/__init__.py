"""Configs and the command line, the training loop, devices, run directories, checkpoints and the model cache."""

from edge_of_reach.ranges import (
    Discount,
    EpisodeCount,
    Fraction,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Static,
)
from edge_of_reach.training.cli import run_cli
from edge_of_reach.training.config import Preset, RunConfig, with_presets
from edge_of_reach.training.logs import logger
from edge_of_reach.training.offline import fit_dynamics_models, make_rollout_context, map_seeds, open_actor_critic_run
from edge_of_reach.training.policies import PolicyAdapter, arrays_to_layers, layers_to_arrays
from edge_of_reach.training.presets import POINT2D_PRESET, get_dataset_preset
from edge_of_reach.training.run import Result, Run
from edge_of_reach.training.run_identity import apply_stored_preset

__all__ = [
    "POINT2D_PRESET",
    "Discount",
    "EpisodeCount",
    "Fraction",
    "LayerCount",
    "NonNegativeFloat",
    "NonNegativeInt",
    "PolicyAdapter",
    "PositiveFloat",
    "PositiveInt",
    "Preset",
    "Range",
    "Result",
    "Run",
    "RunConfig",
    "Static",
    "apply_stored_preset",
    "arrays_to_layers",
    "fit_dynamics_models",
    "get_dataset_preset",
    "layers_to_arrays",
    "logger",
    "make_rollout_context",
    "map_seeds",
    "open_actor_critic_run",
    "run_cli",
    "with_presets",
]
