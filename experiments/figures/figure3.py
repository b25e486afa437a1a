"""Figure 3: score and mean Q on a locomotion dataset, for five agents that differ only in critics and dynamics."""

import collections
import dataclasses
from typing import Any

import numpy as np

from edge_of_reach.algorithms import mbpo_offline, mopo, oracle_mbpo, ravl
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, get_algorithm_name, run_figure_cli
from edge_of_reach.training.run_identity import get_data_label

AGENTS = ("MBPO", "MOPO", "RAVL", "Oracle MBPO", "RAVL, true dynamics")
MODULES = (mbpo_offline, mopo, ravl, oracle_mbpo)


@dataclasses.dataclass(frozen=True)
class Options:
    env: str = "walker2d-medium-expert"  # A D4RL name.
    dataset: str | None = None  # Train on this file instead.
    epochs: int | None = None  # By default, RAVL's preset.
    model_epochs: int = 2000  # Maximum number of epochs of the dynamics model.
    seed: int = 0  # First seed.
    num_seeds: int = 1  # Number of seeds of each agent.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.
    from_runs: tuple[str, ...] = ()  # Plot these existing run directories, a row for each dataset, and train nothing.


def create_experiments(options: Options) -> list[Experiment]:
    """All take RAVL's number of updates, networks, learning rates, model, k and r."""
    preset = ravl.Config(env=options.env)
    shared = {name: getattr(preset, name) for name in ("rollout_length", "real_ratio", "depth", "actor_lr", "alpha_lr")}
    shared |= {name: getattr(options, name) for name in ("env", "dataset", "seed", "num_seeds")}
    shared["epochs"] = options.epochs or preset.epochs
    model = {"model": dataclasses.replace(preset.model, max_epochs=options.model_epochs)}
    untuned = {"actor_decay_epochs": None, "max_alpha": None, "obs_limit": None}
    overrides: list[dict[str, Any]] = [model, model | untuned, model, untuned, {"dynamics": "true"}]
    return [
        Experiment.create(module, options.runs, **shared, **values)
        for module, values in zip((*MODULES, ravl), overrides, strict=True)
    ]


def get_agent_name(run: Experiment) -> str:
    return AGENTS[-1 if run.module is ravl and run.config.dynamics == "true" else MODULES.index(run.module)]


def plot_dataset(panels: Any, runs: dict[str, Experiment]) -> dict[str, Any]:
    (score_axes, q_axes, std_axes), numbers = panels, {}
    for name, run in runs.items():
        curves = {key: run.read_curves(key) for key in ("eval_score", "q_mean", "spread_last", "spread_earlier")}
        updates = np.arange(1, run.config.epochs + 1) * run.config.updates_per_epoch / 1000
        color = (
            plotting.VARIANT_COLOR if name == AGENTS[-1] else plotting.ALGORITHM_COLORS[get_algorithm_name(run.module)]
        )
        plotting.plot_seeds(score_axes, curves["eval_score"], name, color, updates)
        plotting.plot_seeds(q_axes, curves["q_mean"], name, color, updates)
        plotting.plot_seeds(std_axes, curves["spread_last"] / curves["spread_earlier"], name, color, updates)
        q_bound = run.read_final_values("q_bound")[0]
        numbers[name] = run.describe() | curves | {"q_bound": q_bound}
    q_axes.axhline(q_bound, color="black", linestyle=":", linewidth=1)
    plotting.set_log_scale(q_axes, linear_threshold=10)
    plotting.set_log_scale(std_axes)
    score_axes.set_ylabel("normalized score")
    q_axes.set_ylabel("mean Q\n(dotted: upper bound)")
    std_axes.set_ylabel("critics' standard deviation:\nlast step ÷ earlier steps")
    return numbers


def create_figure(options: Options) -> None:
    runs = [Experiment.load(path, MODULES) for path in options.from_runs]
    runs_by_data: dict[str, dict[str, Experiment]] = collections.defaultdict(dict)
    for run in runs or [run.train() for run in create_experiments(options)]:
        label, name = get_data_label(run.directory.read_record()), get_agent_name(run)
        if not run.directory.read_metrics(run.config.seed):
            raise UserError(f"{run.directory.path} has no metrics yet.")
        if (other := runs_by_data[label].setdefault(name, run)) is not run:
            raise UserError(f"{other.directory.path} and {run.directory.path} are both {name} on {label}. Pass one.")
    figure, panels = plotting.make_figure(len(runs_by_data), 3, (4.2, 3.0))
    numbers, legend = {}, dict[str, Any]()
    for (label, agents), row in zip(runs_by_data.items(), panels, strict=True):
        numbers[label] = plot_dataset(row, agents)
        row[1].set_title(label)
        legend |= {line.get_label(): line for line in row[1].get_legend_handles_labels()[0]}
    figure.legend(handles=list(legend.values()), loc="outside upper center", ncols=len(legend))
    figure.supxlabel("thousand updates", fontsize=9)
    plotting.save_outputs(options.out, "figure3", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
