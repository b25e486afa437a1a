"""Replays a dataset's transitions in our simulator, and prints the error against the recorded ones."""

import dataclasses

import numpy as np
import tyro

from edge_of_reach.envs import Transitions, load_dataset
from edge_of_reach.envs.true_dynamics import find_known_states
from edge_of_reach.errors import UserError
from edge_of_reach.ranges import PositiveInt
from edge_of_reach.system import count_cores
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import validate_fields


@dataclasses.dataclass(frozen=True)
class Options:
    env: str  # A D4RL name, such as hopper-medium.
    dataset: str | None = None  # Check this file instead.
    rows: PositiveInt = 20_000  # Replay at most this many transitions, evenly spaced.


def replay_dataset(options: Options) -> dict[str, float]:
    """An error is the largest over an observation's coordinates, on non-terminal transitions with a known state."""
    from edge_of_reach.envs.physics import Simulator

    validate_fields(options)
    task, data = load_dataset(options.env, options.dataset, states=True)
    indices, states = find_known_states(task, data)
    assert data and task.locomotion_name and task.termination_fn
    selected = np.flatnonzero(data.has_next_obs[indices] & ~data.transitions.terminal[indices])
    if not len(selected):
        raise UserError(f"{data.source} has no non-terminal transition with a known state and a next observation.")
    selected = selected[:: -(-len(selected) // options.rows)]
    transitions = Transitions(*(column[indices[selected]] for column in data.transitions))
    simulator = Simulator(task.locomotion_name, count_cores())
    next_states, reward = simulator.step(states[selected], transitions.action)
    error = np.abs(simulator.observe(next_states) - transitions.next_obs).max(axis=1)

    terminals = np.flatnonzero(data.transitions.terminal[indices])
    terminal_actions = data.transitions.action[indices[terminals]]
    terminal_states = simulator.step(states[terminals], terminal_actions)[0] if len(terminals) else next_states[:0]
    false_terminals, true_terminals = (
        task.termination_fn(simulator.observe(x)).sum() for x in (next_states, terminal_states)
    )
    return {
        "transitions": len(data.transitions.obs),
        "known_states": len(indices),
        "rows": len(selected),
        "error_median": float(np.median(error)),
        "error_99": float(np.quantile(error, 0.99)),
        "reward_error_99": float(np.quantile(np.abs(reward - transitions.reward), 0.99)),
        "terminal_rows": len(terminals),
        "flags_that_differ": int(false_terminals + len(terminals) - true_terminals),
    }


def main() -> None:
    with exit_on_user_error():
        for name, value in replay_dataset(tyro.cli(Options, description=__doc__)).items():
            print(f"{name}: {value if isinstance(value, int) else format(value, '.5g')}")


if __name__ == "__main__":
    main()
