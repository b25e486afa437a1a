"""The three agents of the paper's 2-D study, which Figures 4, 5 and 7 share."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.patches import Rectangle

from edge_of_reach.algorithms import oracle_mbpo, ravl
from edge_of_reach.envs import evaluation, point2d
from edge_of_reach.experiments.figures.experiment import Experiment
from edge_of_reach.experiments.plotting import ALGORITHM_COLORS, VARIANT_COLOR
from edge_of_reach.training import storage

AGENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SAC": (oracle_mbpo, {}),
    "SAC with the oracle patch": (oracle_mbpo, {"oracle_patch": True}),
    "RAVL": (ravl, {}),
}
AGENT_COLORS = (ALGORITHM_COLORS["oracle_mbpo"], VARIANT_COLOR, ALGORITHM_COLORS["ravl"])
STAGES = (0.05, 0.15, 0.5, 1.0)  # fractions of training at which the policy is saved


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = 1000  # First seed.
    num_seeds: int = 6  # Seeds of each agent.
    epochs: int = 300  # Epochs of each agent.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.

    @property
    def stages(self) -> list[int]:
        return sorted({max(1, round(fraction * self.epochs)) for fraction in STAGES})


def get_stage_policy_path(run: Experiment, epoch: int) -> Path:
    return run.directory.get_seed_path(run.config.seed) / f"policy_epoch_{epoch}.npz"


def train_agent(options: Options, agent: str) -> Experiment:
    """Trains by extending the run from stage to stage, and saves the first seed's policy at each."""
    module, settings = AGENTS[agent]
    for epochs in options.stages:
        run = Experiment.create(
            module, options.runs, seed=options.seed, num_seeds=options.num_seeds, epochs=epochs, **settings
        )
        if not get_stage_policy_path(run, epochs).exists():
            result = module.train(run.config)[0]
            with storage.atomic_write(get_stage_policy_path(run, epochs)) as partial:
                shutil.copyfile(result["folder"] / "policy.npz", partial)
    return run


def sample_trajectories(run: Experiment, epoch: int, steps: int, count: int, sampled: bool) -> np.ndarray:
    """States [steps + 1, count, 2] under the first seed's policy of that epoch."""
    policy, rng = storage.read_arrays(get_stage_policy_path(run, epoch)), np.random.default_rng(0)
    states = [rng.uniform(-point2d.START, point2d.START, (count, 2))]
    for _ in range(steps):
        action = evaluation.compute_action(policy, states[-1], rng.standard_normal((count, 2)) if sampled else None)
        states.append(run.config.point2d.step(states[-1], action)[0])
    return np.array(states)


def make_grid(limit: float, points: int) -> np.ndarray:
    axis = np.linspace(-limit, limit, points)
    return np.stack(np.meshgrid(axis, axis), axis=-1)


def draw_plane(axes: Any, config: Any, title: str) -> float:
    """The start box (blue), the edge of reach (from orange to red), and the goal. Returns the axes' limit."""
    reach = point2d.START + config.rollout_length
    for half, color in ((point2d.START, "#0072B2"), (reach - 1, "#E69F00"), (reach, "#D00000")):
        axes.add_patch(Rectangle((-half, -half), 2 * half, 2 * half, fill=False, color=color, zorder=3))
    axes.plot(*config.point2d.goal, marker="*", color="black", markerfacecolor="white", markersize=11, zorder=4)
    axes.set(xlim=(-reach - 2, reach + 2), ylim=(-reach - 2, reach + 2), aspect="equal", title=title)
    return reach + 2
