"""Flat observations for Gymnasium tasks with a Dict observation space."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np


def get_sorted_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of a nested dict or Dict space by path, in the order in which datasets are flattened."""
    if not isinstance(tree, Mapping):
        return {prefix.removesuffix("/"): tree}
    leaves: dict[str, Any] = {}
    for key in sorted(tree):
        leaves |= get_sorted_leaves(tree[key], f"{prefix}{key}/")
    return leaves


def _concatenate(arrays: Any) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


class FlattenSortedObservation(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs):
    """Concatenates entries by sorted key. Gymnasium's own wrapper uses an order that files do not keep."""

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.ObservationWrapper.__init__(self, env)
        boxes = get_sorted_leaves(env.observation_space).values()
        low, high = _concatenate(box.low for box in boxes), _concatenate(box.high for box in boxes)
        self.observation_space = gymnasium.spaces.Box(low, high, dtype=low.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        return _concatenate(get_sorted_leaves(observation).values())
