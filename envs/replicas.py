"""Compares a dataset with D4RL's published statistics, which is what qualifies it as a replica."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS

DATA_DIRECTORY = Path(__file__).with_name("replica_data")
EXPERT_CLONES = {"walker2d-medium-expert": DATA_DIRECTORY / "walker2d_expert_clone.npz"}
NAMES = (*(f"{task}-medium" for task in LOCOMOTION_SPECS), *EXPERT_CLONES)
LABEL_KEY = "metadata/replica"
PART_SIZE = 1_000_000  # transitions in a medium dataset, and in each half of a medium-expert one


class Comparison(NamedTuple):
    statistic: str
    value: float
    d4rl: float
    tolerance: float

    @property
    def matches(self) -> bool:
        return abs(self.value - self.d4rl) <= self.tolerance


def compute_episode_returns(rewards: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """The return of each episode. Transitions after the last end belong to none."""
    return np.diff(np.cumsum(rewards, dtype=np.float64)[episode_ends], prepend=0)


def compare_with_d4rl(name: str, obs: np.ndarray, returns: np.ndarray) -> list[Comparison]:
    """Compare observations [transitions, O] and episode returns with each statistic published for `name`."""
    published = json.loads((DATA_DIRECTORY / "d4rl_statistics.json").read_bytes())[name]
    size = PART_SIZE * (2 if name in EXPERT_CLONES else 1)
    comparisons = [Comparison("transitions", len(obs), size, 0.01 * size)]
    if "episodes" in published:
        return_mean, return_std = (returns.mean(), returns.std()) if len(returns) else (np.nan, np.nan)
        # The standard deviation of halfcheetah's returns depends on a few falls, so it varies most by seed.
        for statistic, value, key, relative_tolerance in (
            ("episodes", len(returns), "episodes", 0.05),
            ("mean return", return_mean, "return_mean", 0.05),
            ("standard deviation of returns", return_std, "return_std", 0.5),
        ):
            expected = published[key]
            comparisons.append(Comparison(statistic, float(value), expected, relative_tolerance * expected))
    mean, std = np.array([(column.mean(dtype=float), column.std(dtype=float)) for column in obs.T]).T
    mean_shift = np.abs((mean - published["obs_mean"]) / published["obs_std"]).max()
    std_change = np.abs(std / published["obs_std"] - 1).max()
    return [
        *comparisons,
        Comparison("largest shift of an observation mean, in standard deviations", float(mean_shift), 0, 0.15),
        Comparison("largest relative change of an observation standard deviation", float(std_change), 0, 0.3),
    ]


def make_label(name: str, columns: Mapping[str, np.ndarray]) -> str:
    """What a replica's file stores under `LABEL_KEY`. The hash invalidates the label of an edited file."""
    digest = hashlib.sha256()
    for key in ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts"):
        digest.update(np.ascontiguousarray(columns.get(key, ())).data)
    return f"{name} {digest.hexdigest()}"


def identify_replica(task_name: str, columns: Mapping[str, np.ndarray]) -> str | None:
    """The D4RL dataset of this task whose statistics `columns` match, if any."""
    returns = compute_episode_returns(columns["rewards"], columns["terminals"] | columns["timeouts"])
    for name in NAMES:
        if name.startswith(f"{task_name}-") and all(
            comparison.matches for comparison in compare_with_d4rl(name, columns["observations"], returns)
        ):
            return name
    return None
