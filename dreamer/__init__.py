"""DreamerV2's world model and layers, and the setup of an offline run on images."""

from edge_of_reach.dreamer.layers import (
    TruncatedNormal,
    apply_actor,
    apply_mlp,
    compute_features,
    make_mlp,
    make_optimizer,
)
from edge_of_reach.dreamer.offline import FrozenModel, fit_world_models, load_frames, open_pixel_run
from edge_of_reach.dreamer.world_model import WorldModel, WorldModelConfig
from edge_of_reach.dreamer.world_model_training import Frames, WorldModelTrainer
from edge_of_reach.envs.episodes import Source as EpisodeSource
from edge_of_reach.envs.pixel_tasks import POINT as POINT2D_PIXELS
from edge_of_reach.envs.pixel_tasks import canonicalize_name as canonicalize_pixel_env
from edge_of_reach.envs.pixel_tasks import get_task_name as get_pixel_task_name

__all__ = [
    "POINT2D_PIXELS",
    "EpisodeSource",
    "Frames",
    "FrozenModel",
    "TruncatedNormal",
    "WorldModel",
    "WorldModelConfig",
    "WorldModelTrainer",
    "apply_actor",
    "apply_mlp",
    "canonicalize_pixel_env",
    "compute_features",
    "fit_world_models",
    "get_pixel_task_name",
    "load_frames",
    "make_mlp",
    "make_optimizer",
    "open_pixel_run",
]
