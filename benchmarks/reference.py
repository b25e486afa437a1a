"""Reads the recorded updates of the authors' code, and moves weights between their names and an `Agent`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from edge_of_reach.common import Agent, Batch, TrainState
from edge_of_reach.training.policies import LAYER_KEYS


def name_weights(params: Any, prefix: str) -> dict[str, np.ndarray]:
    """An actor's or ensemble's weights as `prefix/<layer>/w` and `/b`. A critic's head is its last layer."""
    layers = params["trunk"] | {key: params[key] for key in ("mean", "log_std") if key in params}
    layers |= {str(len(layers)): params["head"]} if "head" in params else {}
    return {
        f"{prefix}/{name}/{short}": np.array(layer[part])
        for name, layer in layers.items()
        for short, part in LAYER_KEYS.items()
    }


def get_weights(agent: Agent) -> dict[str, np.ndarray]:
    return (
        name_weights(agent.actor.params, "actor")
        | name_weights(agent.critic.params, "critic")
        | name_weights(agent.target_params, "target")
    )


def load_params(params: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> Any:
    def load_leaf(path: Any, _: Any) -> np.ndarray:
        layer = len(params["trunk"]) if path[-2].key == "head" else path[-2].key
        return arrays[f"before/{prefix}/{layer}/{'w' if path[-1].key == 'kernel' else 'b'}"]

    return jax.tree.map_with_path(load_leaf, params)


def load_train_state(state: TrainState, arrays: Mapping[str, np.ndarray], prefix: str) -> TrainState:
    return TrainState.create(apply_fn=state.apply_fn, params=load_params(state.params, arrays, prefix), tx=state.tx)


def load_weights(agent: Agent, arrays: Mapping[str, np.ndarray]) -> Agent:
    """`agent` with the `before/…` weights of a reference file, and new optimizer states."""
    return agent.replace(
        actor=load_train_state(agent.actor, arrays, "actor"),
        critic=load_train_state(agent.critic, arrays, "critic"),
        target_params=load_params(agent.target_params, arrays, "target"),
    )


def read_batches(arrays: Mapping[str, np.ndarray]) -> list[Batch]:
    return [Batch(*columns) for columns in zip(*(arrays[f"batch/{name}"] for name in Batch._fields), strict=True)]
