"""Figure 5: the variance of RAVL's critics over the plane. It should be highest at the edge of reach."""

import numpy as np
from matplotlib.colors import LogNorm

from edge_of_reach import load_run
from edge_of_reach.envs import point2d
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.point2d_study import Options, draw_plane, make_grid, train_agent


def create_figure(options: Options) -> None:
    run = train_agent(options, "RAVL")
    config, agent = run.config, load_run(run.config.run_dir).agent
    figure, [[axes]] = plotting.make_figure(1, 1, (5, 4))
    limit = draw_plane(axes, config, f"Variance of RAVL's critics, seed {options.seed}")
    states = make_grid(limit, 141)
    flat = states.reshape(-1, 2)
    q = agent.critics.q(agent.critic.params, flat, agent.act(flat, np.zeros_like(flat))[0])
    variance = np.asarray(q.var(axis=0)).reshape(states.shape[:2])
    image = axes.imshow(variance, extent=(-limit, limit) * 2, origin="lower", norm=LogNorm(), cmap="viridis")
    figure.colorbar(image, format="{x:g}")

    edge, beyond = (point2d.is_edge(states, config.rollout_length + extra) for extra in (0, 1))
    regions = {"within reach": ~edge, "edge of reach": edge & ~beyond, "out of reach": beyond}
    medians = {name: np.median(variance[region]) for name, region in regions.items()}
    numbers = {"run": run.describe(), "median_variance": medians, "variance": variance[::5, ::5]}
    plotting.save_outputs(options.out, "figure5", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
