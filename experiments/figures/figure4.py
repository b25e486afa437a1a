"""Figure 4: SAC collapses on the 2-D task with true dynamics. The oracle patch and RAVL do not."""

import numpy as np

from edge_of_reach.envs import evaluation, point2d
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.point2d_study import (
    AGENT_COLORS,
    AGENTS,
    Options,
    draw_plane,
    get_stage_policy_path,
    make_grid,
    sample_trajectories,
    train_agent,
)
from edge_of_reach.training import storage


def create_figure(options: Options) -> None:
    runs = {agent: train_agent(options, agent) for agent in AGENTS}
    config = runs["SAC"].config
    optimal, max_value = config.point2d.compute_optimal_return(), 1 / (1 - config.gamma)
    figure, axes = plotting.make_figure(2, 3)
    (reward, *policies), (returns, values) = axes.flat[:4], axes.flat[4:]

    limit = draw_plane(reward, config, "(a) Reward")
    image = reward.imshow(
        config.point2d.reward(make_grid(limit, 200)), extent=(-limit, limit) * 2, origin="lower", cmap="Greys"
    )
    figure.colorbar(image, shrink=0.8)
    numbers: dict = {"optimal_return": optimal, "largest_true_value": max_value}
    for (agent, run), panel, letter, color in zip(runs.items(), policies, "bcd", AGENT_COLORS, strict=True):
        draw_plane(panel, config, f"({letter}) {agent}")
        states = make_grid(limit - 1, 14).reshape(-1, 2)
        actions = evaluation.compute_action(storage.read_arrays(get_stage_policy_path(run, options.epochs)), states)
        panel.quiver(*states.T, *actions.T, color="0.65", angles="xy", scale_units="xy", scale=0.8)
        episodes = sample_trajectories(run, options.epochs, point2d.HORIZON, 12, sampled=False)
        panel.plot(episodes[..., 0], episodes[..., 1], color=color, linewidth=0.9)
        plotting.plot_seeds(returns, run.read_curves("eval_return"), agent, color)
        plotting.plot_seeds(values, run.read_curves("q_mean"), agent, color)
        final_values = {
            name: run.read_final_values(name) for name in ("eval_return", "q_mean", "spread_last", "spread_earlier")
        }
        numbers[agent] = run.describe() | final_values | {"peak_q_mean": np.nanmax(run.read_curves("q_mean"), axis=1)}
        numbers[f"{agent}, by epoch"] = {name: run.read_curves(name) for name in ("eval_return", "q_mean")}
        print(f"{agent}: return {np.round(final_values['eval_return'], 1)}, mean Q {np.round(final_values['q_mean'])}")

    numbers["share_patched"] = np.nanmean(runs["SAC with the oracle patch"].read_curves("edge_share"), axis=1)
    policies[1].set_xlabel(f"{numbers['share_patched'].mean():.3%} of targets patched")
    returns.axhline(optimal, color="black", linestyle=":", linewidth=1)
    returns.set(title="(e) Return (dotted: optimal)", xlabel="epoch")
    values.axhline(max_value, color="black", linestyle=":", linewidth=1)
    values.set(title="(f) Mean Q (dotted: largest true value)", xlabel="epoch")
    plotting.set_log_scale(values)
    values.set_ylim(bottom=1)
    values.legend(loc="lower right")
    plotting.save_outputs(options.out, "figure4", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
