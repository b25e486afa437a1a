"""The stored format: its version, the key names of stored pytrees, and migrations from earlier versions."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from edge_of_reach.errors import UserError

FORMAT_VERSION = 2

# The stored name of each field of our pytrees. A field that is not listed, such as a user's, keeps its own name.
STORED_NAMES = {
    **{"state": "state", "policy_params": "policy", "is_finite": "healthy", "key": "key"},  # Carry
    **{"params": "params", "opt_state": "moments", "step": "step"},  # TrainState
    **{"agent": "agent", "actor": "actor", "critic": "critic", "target_params": "target"},  # State, Agent
    **{"log_alpha": "log_alpha", "alpha": "alpha", "extra": "extra"},
    **{"buffer": "buffer", "transitions": "rows", "insert_index": "cursor", "size": "size"},  # Buffer
    **{"weights": "weights", "best_params": "best", "best_error": "best_error"},  # DynamicsTrainState
    **{"learning_rate": "rate", "epochs_since_improvement": "stale", "epoch": "epoch"},
    **{"model": "model", "encoder": "encoder", "cell": "cell", "posterior": "posterior"},  # the world model
    **{"priors": "priors", "decoder": "decoder", "reward_head": "reward_head"},
    **{"active": "active", "passive": "passive", "online": "online", "episodes": "episodes"},  # tandem.py
    **{"num_updates": "updates"},
}


def check_format_version(stored: Any, path: Path) -> None:
    version = stored.get("format_version") if isinstance(stored, Mapping) else None
    if not isinstance(version, int | np.ndarray):
        raise UserError(f"{path} was not written by edge-of-reach: it has no format version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade edge-of-reach."
        )


def to_named_arrays(tree: Any) -> dict[str, Any]:
    """A pytree's leaves under their stored keys, such as `state-agent-actor-params-mean-bias`."""

    def get_name(entry: Any) -> str:
        name = jax.tree_util.keystr((entry,), simple=True)
        return STORED_NAMES.get(name, name) if isinstance(entry, jax.tree_util.GetAttrKey) else name

    return {"-".join(map(get_name, path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_named_arrays(template: Any, arrays: Mapping[str, Any], path: Path) -> Any:
    """The inverse of `to_named_arrays`: a pytree with the structure and shapes of `template`."""
    expected = to_named_arrays(template)
    for name, leaf in expected.items():
        if name not in arrays or arrays[name].shape != leaf.shape:
            raise UserError(f"{path} does not match this program: it has no {name!r} of shape {leaf.shape}.")
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in expected])


def migrate_checkpoint(arrays: dict[str, np.ndarray], expected_names: Collection[str]) -> dict[str, np.ndarray]:
    """A checkpoint's arrays under the keys of the current format."""
    if arrays["format_version"] > 1:
        return arrays
    migrated = dict(arrays)
    for name, array in arrays.items():
        if re.search(r"-log_alpha-(params|.*-mu|.*-nu)$", name):  # version 1 stored a bare scalar
            migrated[f"{name}-value"] = array
        elif match := re.fullmatch(r"policy-([wb])(\d+|_\w+)", name):  # and the actor under policy.npz's keys
            layer = match[2][1:] if match[2].startswith("_") else f"trunk-{match[2]}"
            migrated[f"policy-{layer}-{'kernel' if match[1] == 'w' else 'bias'}"] = array
        elif match := re.fullmatch(r"(.*)-moments-.*count", name):  # and no step counter but the optimizer's
            migrated[f"{match[1]}-step"] = array
    return {name: migrated[name] for name in expected_names if name in migrated}
