"""Reads a policy on state vectors, and checks that it fits its task."""

from pathlib import Path

import numpy as np

from edge_of_reach.envs import Task
from edge_of_reach.envs.evaluation import Policy
from edge_of_reach.errors import UserError
from edge_of_reach.training import storage
from edge_of_reach.training.policies import CUSTOM_ACTOR_KEY

# Our layer names, and those of D4RL's and the DOPE benchmark's policies.
D4RL_LAYERS = {"0": "fc0", "1": "fc1", "_mean": "last_fc", "_log_std": "last_fc_log_std"}


def read_behavior_policy(path: Path) -> dict[str, np.ndarray]:
    """The weights under `metadata/policy` of a D4RL file."""
    import h5py

    keys = [f"{layer}/{part}" for layer in D4RL_LAYERS.values() for part in ("weight", "bias")]
    with h5py.File(path, "r", locking=False) as file:
        group = file.get("metadata/policy", {})
        if not all(key in group for key in (*keys, "nonlinearity", "output_distribution")):
            raise UserError(
                f"{path} has no behavior policy under metadata/policy. D4RL's medium and expert files have one."
            )
        architecture = [group[key].asstr()[()] for key in ("nonlinearity", "output_distribution")]
        if architecture != ["relu", "tanh_gaussian"] or "fc2" in group:
            raise UserError(f"The policy in {path} is not a tanh Gaussian with two ReLU layers.")
        return {key: group[key][()] for key in keys}


def read_policy(path: Path, task: Task) -> Policy:
    """Read our policy.npz, a DOPE benchmark policy (`fc0/weight`, …), or a D4RL file's behavior policy."""
    is_dataset = path.suffix in (".hdf5", ".h5")
    policy = read_behavior_policy(path) if is_dataset else storage.read_arrays(path, foreign_key="fc0/weight")
    if "fc0/weight" in policy:
        policy = {
            **{f"w{name}": policy[f"{layer}/weight"].T for name, layer in D4RL_LAYERS.items()},
            **{f"b{name}": policy[f"{layer}/bias"] for name, layer in D4RL_LAYERS.items()},
            "depth": np.array(2),
            "action_low": np.array(task.action_low),
            "action_high": np.array(task.action_high),
        }
    if CUSTOM_ACTOR_KEY in policy:
        raise UserError(
            f"{path} holds a custom actor. Only `evaluate` and `load_run` can run it, in its run directory."
        )
    if "w_mean" not in policy:
        raise UserError(f"{path} is not a policy.npz that maps state vectors to continuous actions.")
    sizes = len(policy["w0"]), len(policy["b_mean"])
    if sizes != (task.obs_size, task.action_size):
        raise UserError(
            f"{path} maps {sizes[0]} observations to {sizes[1]} actions, and {task.name} has "
            f"{task.obs_size} and {task.action_size}."
        )
    return policy
