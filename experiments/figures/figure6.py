"""Figure 6: MOPO's penalty against the variance of RAVL's critics, on RAVL's model rollouts."""

import textwrap

import numpy as np

from edge_of_reach.algorithms import mopo, ravl
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.experiments.figures.rollout_study import Options, sample_rollouts


def create_figure(options: Options) -> None:
    figure, [panels] = plotting.make_figure(1, len(options.from_runs or options.envs), (3.8, 3.8))
    numbers: dict[str, dict] = {}
    for study, axes in zip(sample_rollouts(ravl, options), panels, strict=True):
        obs, action = study.transitions.obs, study.transitions.action
        penalty = np.asarray(mopo.compute_uncertainty(mopo.Config(), *study.model.predict(obs, action)))
        variance = np.asarray(study.agent.critics.q(study.agent.critic.params, obs, action).var(axis=0))
        pearson = np.corrcoef(penalty, variance)[0, 1]
        spearman = np.corrcoef(penalty.argsort().argsort(), variance.argsort().argsort())[0, 1]
        paper = "paper, {dataset}: {penalty_correlation}".format(**study.published)
        axes.scatter(penalty, variance, s=2, alpha=0.2, color=plotting.COLORS[2], linewidths=0)
        axes.set(
            xlabel=f"MOPO's penalty\n\nPearson correlation here: {pearson:.2f}\n{paper}", ylabel="critics' variance"
        )
        axes.set_title(textwrap.fill(study.label, 45, break_on_hyphens=False), fontsize=8)
        plotting.set_log_scale(axes)
        measurements = {"rows": len(obs), "pearson": pearson, "spearman": spearman, "published": study.published}
        numbers[study.label + (f" ({len(numbers) + 1})" if study.label in numbers else "")] = (
            study.description | measurements
        )
        print(f"{study.label}: Pearson {pearson:.2f}; {paper}")
    plotting.save_outputs(options.out, "figure6", numbers, figure)


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
