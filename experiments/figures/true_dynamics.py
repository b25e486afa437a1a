"""Which model-based methods survive the edge of reach? Each on the 2-D task, with the true dynamics."""

import dataclasses
from pathlib import Path

import numpy as np

from edge_of_reach.algorithms import combo, mobile, mopo, morel, ravl
from edge_of_reach.envs import Point2D, point2d
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, run_figure_cli
from edge_of_reach.training import storage

METHODS = {"MOPO": mopo, "MOBILE": mobile, "MOReL": morel, "COMBO": combo, "RAVL": ravl}
PANELS = {"eval_return": "Return (dotted: optimal)", "q_mean": "Mean Q"}
NUM_TRANSITIONS = 10_000


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int = 1000  # First seed.
    num_seeds: int = 4  # Seeds of each method.
    epochs: int = 300  # Epochs of each method.
    cql_weight: float = 0.5  # COMBO's β.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.


def write_dataset(path: Path) -> None:
    """One uniform action from each initial state, so that rollouts start where they do without a dataset."""
    rng = np.random.default_rng(0)
    obs, action = (rng.uniform(-limit, limit, (NUM_TRANSITIONS, 2)) for limit in (point2d.START, 1))
    next_obs, reward = Point2D().step(obs, action)
    arrays = {"observations": obs, "actions": action, "rewards": reward, "next_observations": next_obs}
    storage.write_arrays(path, arrays | {"terminals": np.zeros(len(obs)), "timeouts": np.ones(len(obs))})


def create_figure(options: Options) -> None:
    if not (dataset := Path(options.runs, "initial-states.npz")).exists():
        write_dataset(dataset)
    figure, [panels] = plotting.make_figure(1, len(PANELS))
    shared, numbers = {name: getattr(options, name) for name in ("seed", "num_seeds", "epochs")}, {}
    for label, module in METHODS.items():
        values = {"dataset": str(dataset), "cql_weight": options.cql_weight} if module is combo else {}
        run = Experiment.create(module, options.runs, env="point2d", **shared, **values).train()
        for (name, title), axes in zip(PANELS.items(), panels, strict=True):
            plotting.plot_seeds(axes, run.read_curves(name), label, plotting.ALGORITHM_COLORS[label.lower()])
            axes.set(title=title, xlabel="epoch")
        numbers[label] = run.describe() | {name: run.read_final_values(name) for name in PANELS}
    panels[0].axhline(Point2D().compute_optimal_return(), color="black", linestyle=":", linewidth=1)
    plotting.set_log_scale(panels[1], linear_threshold=10)
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center")
    plotting.save_outputs(options.out, "true_dynamics", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
