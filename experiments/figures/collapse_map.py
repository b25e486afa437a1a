"""Where SAC collapses on the 2-D task: a grid over goal, depth and k, and a control with no edge."""

import dataclasses
import itertools

import numpy as np

from edge_of_reach.algorithms import oracle_mbpo
from edge_of_reach.envs.point2d import Point2D
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, run_figure_cli


@dataclasses.dataclass(frozen=True)
class Options:
    goals: tuple[float, ...] = (4.0, 6.5, 8.0)  # Each g puts the goal at (g, g).
    depths: tuple[int, ...] = (2, 3)  # Hidden layers.
    lengths: tuple[int, ...] = (5, 10, 30)  # Rollout lengths k.
    box: float = 9.0  # The control clips states to ±box at k = 10. All are reachable before step k.
    seed: int = 0  # First seed.
    num_seeds: int = 2  # Seeds of each setting.
    epochs: int = 300  # Epochs of each setting.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.


def classify_outcome(return_fraction: np.ndarray, peak_q: float, bound: float) -> str:
    """One seed's outcome, from its return by epoch as a fraction of the optimal one."""
    return_fraction = return_fraction[np.isfinite(return_fraction)]
    if return_fraction[-1] >= 0.5:
        return "learns"
    outcome = "collapses" if peak_q > 2 * bound else "fails"
    return f"improves, then {outcome}" if return_fraction.max() >= 0.5 else outcome


def create_figure(options: Options) -> None:
    rows = list(itertools.product(options.goals, options.depths))
    columns = [(length, None) for length in options.lengths] + [(10, options.box)]
    figure, panels = plotting.make_figure(len(rows), len(columns), (2.9, 1.8), sharex=True, sharey=True)
    numbers = {}
    for ((goal, depth), (length, box)), axes in zip(itertools.product(rows, columns), panels.flat, strict=True):
        point = Point2D((goal, goal), box)
        shared = dict(slow_from_epoch=None, seed=options.seed, num_seeds=options.num_seeds, epochs=options.epochs)
        run = Experiment.create(
            oracle_mbpo, options.runs, point2d=point, depth=depth, rollout_length=length, **shared
        ).train()
        return_fractions = run.read_curves("eval_return") / point.compute_optimal_return()
        peaks = np.nanmax(run.read_curves("q_mean"), axis=1)
        outcomes = [
            classify_outcome(*seed, 1 / (1 - run.config.gamma)) for seed in zip(return_fractions, peaks, strict=True)
        ]
        name = f"goal {goal:g}, depth {depth}, k = {length}{', no edge' if box else ''}"
        for return_fraction, peak, outcome in zip(return_fractions, peaks, outcomes, strict=True):
            axes.plot(
                return_fraction,
                color=plotting.COLORS[2 if outcome == "learns" else 3],
                linewidth=0.8,
                label=f"peak Q {peak:,.0f}",
            )
        axes.set(title=name, ylim=(0, 1.05))
        axes.legend(fontsize=7, loc="center right")
        numbers[name] = {
            "seeds": list(run.seeds),
            "outcome": outcomes,
            "final_share": np.array(run.read_final_values("eval_return")) / point.compute_optimal_return(),
            "best_share": np.nanmax(return_fractions, axis=1),
            "final_q_mean": run.read_final_values("q_mean"),
            "peak_q_mean": peaks,
            "edge_share": np.nanmean(run.read_curves("edge_share"), axis=1),
        }
    figure.supxlabel("epoch")
    figure.supylabel("SAC's return as a share of the optimal one (red: ends below half)")
    plotting.save_outputs(options.out, "collapse_map", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
