"""Compares a dataset with D4RL's published statistics. The exit status is 1 if any is out of tolerance."""

import dataclasses

import tyro

from edge_of_reach.envs import d4rl, datasets, replicas
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import tables
from edge_of_reach.training.cli import exit_on_user_error


@dataclasses.dataclass(frozen=True)
class Options:
    env: str  # hopper-medium, walker2d-medium, halfcheetah-medium or walker2d-medium-expert.
    dataset: str | None = None  # The file or Minari directory to check. By default, D4RL's own file.


def compare_dataset(options: Options) -> list[replicas.Comparison]:
    name = d4rl.canonicalize_name(options.env)
    if name not in replicas.NAMES:
        raise UserError(f"--env={options.env} has no statistics. Choose from {', '.join(replicas.NAMES)}.")
    _, data = datasets.load_dataset(name, options.dataset)
    assert data
    return replicas.compare_with_d4rl(name, data.transitions.obs, data.episode_returns)


def format_comparisons(comparisons: list[replicas.Comparison]) -> str:
    def format_number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.3g}"

    return tables.to_markdown(
        [
            {
                "statistic": comparison.statistic,
                "dataset": format_number(comparison.value),
                "D4RL": format_number(comparison.d4rl),
                "tolerance": format_number(comparison.tolerance),
                "matches": "yes" if comparison.matches else "no",
            }
            for comparison in comparisons
        ]
    )


def main() -> None:
    with exit_on_user_error():
        options = tyro.cli(Options, description=__doc__)
        comparisons = compare_dataset(options)
        print(format_comparisons(comparisons))
        if not all(comparison.matches for comparison in comparisons):
            raise UserError(f"The dataset does not match the published statistics of {options.env}.")


if __name__ == "__main__":
    main()
