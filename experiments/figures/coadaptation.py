"""Feature co-adaptation on locomotion datasets: φ(s, a) · φ(s′, a′) and Q under TD, SARSA and DR3."""

import dataclasses
import textwrap

from edge_of_reach.algorithms import dr3
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, run_figure_cli
from edge_of_reach.training.run_identity import get_data_label

AGENTS: dict[str, dict] = {"TD": {"dr3_weight": 0.0}, "SARSA": {"dr3_weight": 0.0, "sarsa": True}, "DR3": {}}
PANELS = {"feature_dot": "φ(s, a) · φ(s′, a′)", "q_mean": "Mean Q", "effective_rank": "Effective rank"}


@dataclasses.dataclass(frozen=True)
class Options:
    envs: tuple[str, ...] = ("hopper-medium", "walker2d-medium")  # D4RL names.
    datasets: tuple[str, ...] = ()  # Files to train on instead, one for each name.
    epochs: int = 200  # Epochs of each agent.
    width: int = 256  # Units in each hidden layer.
    seed: int = 0  # First seed.
    num_seeds: int = 1  # Seeds of each agent.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.


def create_figure(options: Options) -> None:
    if len(options.datasets) not in (0, len(options.envs)):
        raise UserError("--datasets needs one file for each of the --envs.")
    shared = {name: getattr(options, name) for name in ("epochs", "width", "seed", "num_seeds")} | {"eval_every": 10}
    figure, panels = plotting.make_figure(len(options.envs), len(PANELS), (3.6, 2.6))
    numbers = {}
    for env, dataset, row in zip(options.envs, options.datasets or [None] * len(panels), panels, strict=True):
        for (agent, settings), color in zip(AGENTS.items(), plotting.COLORS, strict=False):
            run = Experiment.create(dr3, options.runs, env=env, dataset=dataset, **shared, **settings).train()
            label = get_data_label(run.directory.read_record())
            curves = {name: run.read_curves(name) for name in (*PANELS, "feature_cosine", "feature_norm")}
            for (name, title), axes in zip(PANELS.items(), row, strict=True):
                plotting.plot_seeds(axes, curves[name], agent, color)
                axes.set_title(title)
            numbers[f"{agent} on {label}"] = (
                run.describe() | curves | {"final_score": run.read_final_values("eval_score")}
            )
        row[0].set_ylabel(textwrap.fill(label, 40, break_on_hyphens=False), fontsize=8)
        for axes in row[:2]:
            plotting.set_log_scale(axes, linear_threshold=10)
    panels[0, 0].legend()
    figure.supxlabel("epoch (1,000 updates each)", fontsize=9)
    plotting.save_outputs(options.out, "coadaptation", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
