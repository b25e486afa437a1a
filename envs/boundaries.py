"""Finds where episodes end and which transitions have a true next observation."""

from typing import NamedTuple

import numpy as np

from edge_of_reach.envs import continuity
from edge_of_reach.envs.columns import Columns
from edge_of_reach.errors import UserError


class Boundaries(NamedTuple):
    """Per-step arrays, before any step is dropped."""

    next_obs: np.ndarray
    has_next_obs: np.ndarray
    continues: np.ndarray  # the following step belongs to the same episode
    timeouts: np.ndarray
    episode_ends: np.ndarray | None  # None if the steps do not form episodes


def count_episode_steps(ends: np.ndarray) -> np.ndarray:
    """The 1-based position of each step in its episode."""
    index = np.arange(len(ends))
    return index - np.maximum.accumulate(np.where(np.roll(ends, 1), index, 0)) + 1


def find_boundaries(columns: Columns, horizon: int | None, origin: str) -> Boundaries:
    find = _compare_next_observations if "next_observations" in columns else _shift_observations
    return find(columns, horizon, origin)


def _count_timeouts(ends: np.ndarray, horizon: int | None) -> np.ndarray:
    """The steps at which an episode reaches `horizon` steps, counting from the previous of `ends`."""
    return count_episode_steps(ends) % horizon == 0 if horizon else np.zeros_like(ends)


def _get_inner_steps(ends: np.ndarray) -> np.ndarray:
    return np.flatnonzero(~ends[:-1])


def _check_no_resets(obs: np.ndarray, next_obs: np.ndarray, ends: np.ndarray, origin: str) -> None:
    jumps = continuity.find_jumps(obs, next_obs, _get_inner_steps(ends))
    if len(jumps):
        raise UserError(
            f"{origin} has no 'timeouts', and its observations jump as at a reset after rows "
            f"{', '.join(map(str, jumps[:5]))}. Add 'timeouts', true at the last step of each truncated episode "
            "(all false if these jumps are part of the dynamics)."
        )


def _check_time_order(columns: Columns, ends: np.ndarray, origin: str) -> None:
    obs, actions = columns["observations"], columns["actions"]
    flagged_lengths = np.diff(np.flatnonzero(columns["terminals"] | columns.get("timeouts", False)), prepend=-1)
    # Shuffling and interleaving both destroy an even spacing of the flags.
    is_evenly_flagged = len(flagged_lengths) > 2 and np.ptp(flagged_lengths[:-1]) == 0 < flagged_lengths[0] - 1
    if is_evenly_flagged or "episode_ends" in columns:
        return
    if lag := continuity.find_interleaving(obs, actions, ends):
        evidence = f"each observation follows the one {lag} rows earlier, as from {lag} parallel environments"
    elif continuity.is_independent_of_predecessor(obs, actions, _get_inner_steps(ends)):
        evidence = "observations are independent of the preceding observation and action"
    else:
        return
    raise UserError(f"{origin} is not in time order: {evidence}. Add 'next_observations', or give a list of episodes.")


def _shift_observations(columns: Columns, horizon: int | None, origin: str) -> Boundaries:
    obs, terminals = columns["observations"], columns["terminals"]
    next_obs = np.roll(obs, -1, axis=0)
    is_last = np.arange(len(obs)) == len(obs) - 1
    _check_time_order(columns, terminals | columns.get("timeouts", False) | is_last, origin)
    if "timeouts" in columns:
        timeouts = columns["timeouts"]
    else:
        period = None if terminals.any() else continuity.find_reset_period(obs, next_obs)
        timeouts = _count_timeouts(terminals, period or horizon)
        _check_no_resets(obs, next_obs, terminals | timeouts, origin)
    next_obs[terminals] = obs[terminals]
    ends = terminals | timeouts
    continues = ~(ends | is_last)
    return Boundaries(next_obs, continues.copy(), continues, timeouts, columns.get("episode_ends", ends))


def _infer_timeouts(
    columns: Columns, is_linked: np.ndarray, breaks: np.ndarray, horizon: int | None, origin: str
) -> np.ndarray:
    """The timeouts of time-ordered data that flags none: its `breaks`, and resets stored as next observations."""
    obs, next_obs, terminals = columns["observations"], columns["next_observations"], columns["terminals"]
    known_ends = terminals | breaks
    period = None if known_ends.any() else continuity.find_reset_period(obs, next_obs)
    counted = _count_timeouts(known_ends, period or horizon) & ~terminals
    candidates = np.flatnonzero(counted & is_linked)
    timeouts = breaks.copy()
    if not len(candidates) or continuity.are_resets(obs, next_obs, candidates, _get_inner_steps(known_ends)):
        timeouts |= counted
    if (breaks & ~counted).any():  # episodes have any length, so the last one is complete as well
        timeouts[-1] = not terminals[-1]
    if not breaks.any():
        _check_no_resets(obs, next_obs, terminals | timeouts, origin)
    return timeouts


def _compare_next_observations(columns: Columns, horizon: int | None, origin: str) -> Boundaries:
    obs, next_obs, terminals = columns["observations"], columns["next_observations"], columns["terminals"]
    is_linked = np.append((next_obs[:-1] == obs[1:]).all(axis=1), False)
    timeouts = columns.get("timeouts", np.zeros_like(terminals))
    flagged_ends = terminals | timeouts
    breaks = ~(is_linked | flagged_ends)
    breaks[-1] = False
    break_count = np.count_nonzero(breaks)
    is_sequential = break_count <= np.count_nonzero(is_linked & ~flagged_ends)

    episode_ends: np.ndarray | None = None
    if is_sequential and "timeouts" not in columns:
        timeouts = _infer_timeouts(columns, is_linked, breaks, horizon, origin)
        episode_ends = terminals | timeouts
    elif is_sequential:
        # More breaks than flagged ends means that steps are missing from the episodes.
        if break_count <= np.count_nonzero(flagged_ends) or not flagged_ends.any():
            timeouts = timeouts | breaks
            episode_ends = columns.get("episode_ends", flagged_ends) | (~is_linked & (terminals | timeouts))
    elif continuity.are_approximately_linked(obs, next_obs, _get_inner_steps(flagged_ends)):
        if "timeouts" not in columns:
            timeouts = _count_timeouts(terminals, horizon)
        episode_ends = columns.get("episode_ends", terminals | timeouts)

    # Many files store the next episode's first observation as the successor of an episode's last step.
    ends = terminals | timeouts
    has_next_obs = ~(ends & is_linked)
    if is_sequential and not terminals[-1]:
        # The last step has no following observation to compare with.
        other_timeouts = np.flatnonzero((timeouts & ~terminals)[:-1])
        follows_pattern = timeouts[-1] and len(other_timeouts) and is_linked[other_timeouts].all()
        if follows_pattern:
            has_next_obs[-1] = not continuity.are_resets(obs, next_obs, other_timeouts, _get_inner_steps(ends))
        elif (next_obs[-1] == obs[0]).all():  # as from np.roll, unless the task revisits that observation
            has_next_obs[-1] = np.count_nonzero((next_obs == obs[0]).all(axis=1) & ~ends) > (not ends[-1])
    return Boundaries(next_obs, has_next_obs, is_linked & ~ends, timeouts, episode_ends)
