"""Figure 7: where each agent's k-step rollouts go, through training on the 2-D task."""

from edge_of_reach.envs import point2d
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.point2d_study import (
    AGENT_COLORS,
    AGENTS,
    Options,
    draw_plane,
    sample_trajectories,
    train_agent,
)


def create_figure(options: Options) -> None:
    figure, panels = plotting.make_figure(len(AGENTS), len(options.stages), (2.5, 2.5), sharex=True, sharey=True)
    numbers = {}
    for agent, row, color in zip(AGENTS, panels, AGENT_COLORS, strict=True):
        run, edge_fractions = train_agent(options, agent), {}
        row[0].set_ylabel(agent)
        for epoch, axes in zip(options.stages, row, strict=True):
            states = sample_trajectories(run, epoch, run.config.rollout_length, 1000, sampled=True)
            edge_fractions[epoch] = point2d.is_edge(states[-1], run.config.rollout_length).mean()
            draw_plane(axes, run.config, f"epoch {epoch}\n{edge_fractions[epoch]:.0%} end at the edge")
            axes.plot(states[:, :60, 0], states[:, :60, 1], color=color, linewidth=0.5, alpha=0.6)
        numbers[agent] = run.describe() | {"first_seed_share_ending_at_edge": edge_fractions}
    plotting.save_outputs(options.out, "figure7", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
