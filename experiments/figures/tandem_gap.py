"""The tandem gap: the active agent's final return minus the passive agent's, under each variation."""

import dataclasses
from typing import Any

import numpy as np

from edge_of_reach.algorithms import tandem
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import Experiment, run_figure_cli
from edge_of_reach.experiments.seed_statistics import bootstrap_interval


def get_variations(base: tandem.Config) -> dict[str, dict[str, Any]]:
    return {
        "plain": {},
        "active-values": {"bootstrap": "values"},
        "active-policy": {"bootstrap": "policy"},
        "active-both": {"bootstrap": "both"},
        "more-updates": {"passive_updates": 4},
        "regression": {"regression": True},
        "wider": {"width": 2 * base.width},
        "deeper": {"depth": 2 * base.depth},
        "shared-layers": {"shared_layers": base.depth},
        "dr3-0.001": {"dr3_weight": 0.001},
        "dr3-0.03": {"dr3_weight": 0.03},
    }


@dataclasses.dataclass(frozen=True)
class GameOptions:
    env: str = "cartpole"  # cartpole, or a MinAtar game.
    epochs: int | None = None  # By default, the game's preset.
    seed: int = 10  # First seed.
    num_seeds: int = 6  # Seeds of each variation.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.


@dataclasses.dataclass(frozen=True)
class Options(GameOptions):
    variations: tuple[str, ...] = tuple(get_variations(tandem.Config()))  # Which to run.


def train_tandem(options: GameOptions, **settings: Any) -> Experiment:
    epochs = options.epochs or tandem.Config(env=options.env).epochs
    shared = dict(env=options.env, seed=options.seed, num_seeds=options.num_seeds, epochs=epochs)
    return Experiment.create(tandem, options.runs, **shared | settings).train()


def plot_pair(axes: Any, run: Experiment) -> None:
    for agent, color in zip(("active", "passive"), plotting.COLORS, strict=False):
        plotting.plot_seeds(axes, run.read_curves(f"{agent}_return"), agent, color)


def summarize_gap(values: np.ndarray) -> dict[str, Any]:
    return {"mean": values.mean(), "interval": bootstrap_interval(values, lambda x: x.mean(axis=-1)), "seeds": values}


def create_figure(options: Options) -> None:
    variations_by_name = get_variations(tandem.Config(env=options.env))
    if not options.variations or {*options.variations} - {*variations_by_name}:
        raise UserError(f"--variations takes some of: {', '.join(variations_by_name)}.")
    columns = min(4, len(options.variations))
    figure, panels = plotting.make_figure(-(-len(options.variations) // columns), columns, (3.2, 2.4), sharey=True)
    numbers = {}
    for name, axes in zip(options.variations, panels.flat, strict=False):
        run = train_tandem(options, **variations_by_name[name])
        active, passive = (run.read_curves(f"{agent}_return") for agent in ("active", "passive"))
        # One evaluation of a DQN is noisy, so the gap is also averaged over the second half of training.
        second_half_gap = summarize_gap(np.nanmean((active - passive)[:, run.config.epochs // 2 :], axis=1))
        final_returns = {
            f"final_{agent}": np.array(run.read_final_values(f"{agent}_return")) for agent in ("active", "passive")
        }
        gaps = {
            "final_gap": summarize_gap(final_returns["final_active"] - final_returns["final_passive"]),
            "second_half_gap": second_half_gap,
        }
        numbers[name] = run.describe() | final_returns | gaps
        plot_pair(axes, run)
        axes.set_title(
            "{}: gap {:.1f} [{:.1f}, {:.1f}]".format(name, second_half_gap["mean"], *second_half_gap["interval"])
        )
    for axes in panels.flat[len(options.variations) :]:
        axes.remove()
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.supxlabel("epoch. Gaps are means over the second half,\nwith 95% intervals over seeds", fontsize=9)
    figure.supylabel(f"return on {options.env}", fontsize=9)
    plotting.save_outputs(options.out, f"tandem_gap_{options.env.lower()}", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
