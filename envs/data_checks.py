"""Checks columns for padding, and against the task's action bounds and termination function."""

import numpy as np

from edge_of_reach.envs import continuity
from edge_of_reach.envs.boundaries import Boundaries, count_episode_steps
from edge_of_reach.envs.columns import Columns
from edge_of_reach.envs.locomotion import is_never_terminal
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError

# The largest accepted fraction of non-terminal transitions that a termination function may end. Observation
# noise causes some disagreement, and a function from --termination may be stricter than the data on purpose.
TASK_DISAGREEMENT_LIMIT = 0.25
OVERRIDE_DISAGREEMENT_LIMIT = 0.5


def check_no_padding(columns: Columns, origin: str) -> None:
    """Refuse runs of all-zero steps that fill up the data or an episode."""
    obs, next_obs = columns["observations"], columns.get("next_observations")
    ends = columns["terminals"] | columns.get("timeouts", False)
    index = np.flatnonzero(columns["rewards"] == 0)
    for values in (columns["actions"], obs, obs if next_obs is None else next_obs):
        index = index[values[index, 0] == 0]
        index = index[~values[index].any(axis=1)]
    if "episode_ends" not in columns:
        index = index[~ends[index]]
    if len(index) < 2:
        return
    is_run_start = np.diff(index, prepend=-2) > 1
    first, last = index[is_run_start], index[np.roll(is_run_start, -1)]
    is_final = last == len(obs) - 1
    is_padding = (last > first) & (is_final | (ends[first - 1] & obs[(last + 1) % len(obs)].any(axis=1)))
    if next_obs is not None:  # otherwise the system came to rest at the origin
        is_padding &= (first == 0) | ends[first - 1] | next_obs[first - 1].any(axis=1)
    if is_padding.any():
        start, end = first[is_padding][0], last[is_padding][0]
        raise UserError(
            f"{origin} is all zeros from row {start} to row {end}, like the unused part of a replay buffer. "
            "Remove the padding."
        )


def normalize_actions(actions: np.ndarray, task: Task, origin: str) -> np.ndarray:
    """Map `actions` from the task's bounds to ±1."""
    low, high = np.array(task.action_low, np.float32), np.array(task.action_high, np.float32)
    scaled = (actions - (high + low) / 2) / np.where(high > low, (high - low) / 2, 1)
    is_outside = np.abs(scaled) > 1.002  # two steps of float16
    if is_outside.any():
        index, coordinate = np.argwhere(is_outside)[0]
        raise UserError(
            f"{origin}: 'actions' holds {actions[index, coordinate]:g} in row {index}, outside {task.name}'s "
            f"bounds [{low[coordinate]:g}, {high[coordinate]:g}]. Store the actions that the task received."
        )
    return scaled.clip(-1, 1, out=scaled)


def apply_termination_fn(task: Task, next_obs: np.ndarray) -> np.ndarray:
    if task.termination_fn is None:
        return np.zeros(len(next_obs), bool)
    try:
        return np.asarray(task.termination_fn(next_obs), bool).reshape(len(next_obs))
    except Exception as error:  # the user's own function
        raise UserError(
            f"--termination must map observations [batch, {task.obs_size}] to flags [batch]: {error}"
        ) from error


def _never_terminates(task: Task) -> bool:
    """Whether the simulator is known to have no terminal state. The 2-D task accepts data that defines some."""
    return task.termination_fn is is_never_terminal and not task.point


def separate_timeouts(columns: Columns, task: Task) -> Columns:
    """Turn terminal flags that mark the time limit of `task`, before any --termination, into timeouts."""
    terminals, may_be_timeouts = columns["terminals"], "dones" in columns
    if not terminals.any() or not (may_be_timeouts or _never_terminates(task)):
        return columns
    ends = terminals | columns.get("timeouts", False)
    timeouts = terminals & (count_episode_steps(ends) == task.horizon)
    if may_be_timeouts and _never_terminates(task) and terminals.mean() < 0.5:
        timeouts = terminals
    elif "next_observations" in columns and timeouts.any():
        timeouts[timeouts] = ~apply_termination_fn(task, columns["next_observations"][timeouts])
    if not timeouts.any():
        return columns
    return columns | {"terminals": terminals & ~timeouts, "timeouts": timeouts | columns.get("timeouts", False)}


def check_termination_fn(
    task: Task, terminals: np.ndarray, boundaries: Boundaries, is_override: bool, origin: str
) -> None:
    """Refuse terminal flags that contradict `task.termination_fn`, which --termination gave if `is_override`."""
    if task.termination_fn is None or (task.termination_fn is is_never_terminal and (is_override or task.point)):
        return

    def compute_rate(mask: np.ndarray) -> float:
        index = continuity.sample_indices(np.flatnonzero(mask))
        return float(apply_termination_fn(task, boundaries.next_obs[index]).mean()) if len(index) else 0.0

    flag_rate = float(terminals.mean())
    rate_on_terminals = compute_rate(terminals)
    rate_on_others = compute_rate(boundaries.has_next_obs & ~terminals)
    truncations = boundaries.timeouts & boundaries.has_next_obs
    # A low `rate_on_terminals` alone proves nothing: many files store a reset as a terminal's next observation.
    if rate_on_others > (OVERRIDE_DISAGREEMENT_LIMIT if is_override else TASK_DISAGREEMENT_LIMIT):
        cause = "the observations may be normalized, or come from another task"
    elif flag_rate * (1 - rate_on_terminals) > 0.5:
        cause = "the flags may be inverted"
    elif flag_rate and _never_terminates(task):
        cause = "the data may come from another task, or its timeouts may be stored as terminals"
    elif not (flag_rate or is_override) and truncations.sum() > 2 and compute_rate(truncations) > 0.5:
        cause = "most episodes end in a terminal state that is not flagged"
    else:
        return
    function_rate = flag_rate * rate_on_terminals + (1 - flag_rate) * rate_on_others
    function = "--termination" if is_override else f"the termination function of {task.name}"
    raise UserError(
        f"{origin}: {function} disagrees with the terminal flags. It ends {function_rate:.2%} of the "
        f"transitions, and the flags end {flag_rate:.2%}: {cause}. Correct the data or --env, or pass the "
        "data's own function as --termination."
    )
