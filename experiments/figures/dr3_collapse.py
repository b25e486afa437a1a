"""Does DR3 prevent the 2-D collapse, as RAVL does? SAC with the DR3 term at several weights."""

import dataclasses

from edge_of_reach.algorithms import dr3
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, run_figure_cli

PANELS = {"eval_return": "Return (dotted: optimal)", "q_mean": "Mean Q", "feature_dot": "φ(s, a) · φ(s′, a′)"}


@dataclasses.dataclass(frozen=True)
class Options:
    weights: tuple[float, ...] = (0.0, 1e-5, 1e-3, 0.03)  # Values of c₀.
    seed: int = 1000  # First seed.
    num_seeds: int = 4  # Seeds at each weight.
    epochs: int = 300  # Epochs at each weight.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.


def create_figure(options: Options) -> None:
    figure, [panels] = plotting.make_figure(1, len(PANELS))
    shared, numbers = {name: getattr(options, name) for name in ("seed", "num_seeds", "epochs")}, {}
    for index, weight in enumerate(options.weights):
        run = Experiment.create(dr3, options.runs, dr3_weight=weight, **shared).train()
        for (name, title), axes in zip(PANELS.items(), panels, strict=True):
            plotting.plot_seeds(
                axes, run.read_curves(name), f"c₀ = {weight:g}", plotting.COLORS[index % len(plotting.COLORS)]
            )
            axes.set(title=title, xlabel="epoch")
        numbers[f"{weight:g}"] = run.describe() | {name: run.read_final_values(name) for name in PANELS}
    panels[0].axhline(dr3.Config().point2d.compute_optimal_return(), color="black", linestyle=":", linewidth=1)
    for axes in panels[1:]:
        plotting.set_log_scale(axes, linear_threshold=10)
    panels[1].legend()
    plotting.save_outputs(options.out, "dr3_collapse", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
