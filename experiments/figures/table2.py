"""Table 2: MBPO's rewards in model rollouts, beside the simulator's for the same states and actions."""

import textwrap

import numpy as np

from edge_of_reach.algorithms import mbpo_offline
from edge_of_reach.envs.true_dynamics import recover_states
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.rollout_study import Options, sample_rollouts
from edge_of_reach.system import count_cores


def create_figure(options: Options) -> None:
    from edge_of_reach.envs.physics import Simulator

    figure, [panels] = plotting.make_figure(1, len(options.from_runs or options.envs), (3.8, 3.8))
    numbers: dict[str, dict] = {}
    for study, axes in zip(sample_rollouts(mbpo_offline, options), panels, strict=True):
        assert study.task.locomotion_name
        indices, states = recover_states(study.task.locomotion_name, study.transitions.obs)
        model_reward = study.transitions.reward[indices]
        _, true_reward = Simulator(study.task.locomotion_name, count_cores()).step(
            states, study.transitions.action[indices]
        )
        summary = "model {:.2f} ± {:.2f}, true {:.2f} ± {:.2f}".format(
            *(statistic(reward) for reward in (model_reward, true_reward) for statistic in (np.mean, np.std))
        )
        paper = (
            "paper, {dataset}:\nmodel {model_reward} ± {model_reward_deviation}, "
            "true {true_reward} ± {true_reward_deviation}"
        )
        axes.scatter(true_reward, model_reward, s=2, alpha=0.2, color=plotting.COLORS[0], linewidths=0)
        axes.axline((true_reward.mean(),) * 2, slope=1, color="black", linewidth=0.8)
        axes.set(xlabel=f"true reward\n\nhere: {summary}\n{paper.format(**study.published)}", ylabel="model reward")
        axes.set_title(textwrap.fill(study.label, 45, break_on_hyphens=False), fontsize=8)
        numbers[study.label + (f" ({len(numbers) + 1})" if study.label in numbers else "")] = study.description | {
            "rows": len(indices),
            "model_reward": [model_reward.mean(), model_reward.std()],
            "true_reward": [true_reward.mean(), true_reward.std()],
            "mean_absolute_error": np.abs(model_reward - true_reward).mean(),
            "published": study.published,
        }
        print(f"{study.label}: {summary}")
    plotting.save_outputs(options.out, "table2", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
