"""The forked tandem: halfway, the active agent is frozen, and a copy of it trains on the data that it collects."""

import numpy as np

from edge_of_reach.algorithms import tandem
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.tandem_gap import GameOptions, plot_pair, summarize_gap, train_tandem


def create_figure(options: GameOptions) -> None:
    preset = tandem.Config(env=options.env)
    fork = (options.epochs or preset.epochs) // 2
    run = train_tandem(options, fork_update=fork * preset.updates_per_epoch)
    figure, [[axes]] = plotting.make_figure(1, 1, (5, 3))
    plot_pair(axes, run)
    axes.axvline(fork, color="black", linestyle=":", linewidth=1)
    axes.set(xlabel="epoch (dotted: the fork)", ylabel=f"return on {options.env}")
    axes.legend(loc="upper left")
    frozen, copy = (run.read_curves(f"{agent}_return")[:, fork:] for agent in ("active", "passive"))
    gaps = {
        "final_gap": summarize_gap((frozen - copy)[:, -1]),
        "gap_after_fork": summarize_gap(np.nanmean(frozen - copy, axis=1)),
    }
    plotting.save_outputs(
        options.out, "tandem_fork", {"run": run.describe(), **gaps, "frozen": frozen, "copy": copy}, figure
    )


def main() -> None:
    run_figure_cli(GameOptions, create_figure, __doc__)


if __name__ == "__main__":
    main()
