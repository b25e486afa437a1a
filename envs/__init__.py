"""Tasks, physics, termination functions, datasets and evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

from edge_of_reach.envs.datasets import Dataset, Source, Transitions, load_dataset
from edge_of_reach.envs.point2d import Point2D, is_edge
from edge_of_reach.envs.tasks import Task

if TYPE_CHECKING:
    from edge_of_reach.envs.games import Episodes as GameEpisodes
    from edge_of_reach.envs.games import Game, compute_mean_return, make_game, start_episodes, step_episodes
    from edge_of_reach.envs.true_dynamics import step_true_dynamics

__all__ = [
    "Dataset",
    "Game",
    "GameEpisodes",
    "Point2D",
    "Source",
    "Task",
    "Transitions",
    "compute_mean_return",
    "is_edge",
    "load_dataset",
    "make_env",
    "make_game",
    "start_episodes",
    "step_episodes",
    "step_true_dynamics",
]


def __getattr__(name: str) -> Any:
    """Import the names that need JAX on first use, so that a worker process starts without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{'true_dynamics' if name == 'step_true_dynamics' else 'games'}")
    return getattr(module, "Episodes" if name == "GameEpisodes" else name)


def make_env(name: str, **kwargs: Any) -> Any:
    """The Gymnasium environment `hopper`, `walker2d` or `halfcheetah`, with D4RL's physics."""
    from edge_of_reach.envs import physics

    return physics.make_env(name, **kwargs)
