"""Converts the tables of any source to validated columns under D4RL's names."""

import math
from collections.abc import Sized
from typing import Any

import numpy as np

from edge_of_reach.envs import layouts
from edge_of_reach.envs.keys import (
    FLAG_COLUMNS,
    KEYS,
    OBSERVATION_COLUMNS,
    STATE_COLUMNS,
    TERMINAL_COLUMNS,
    find_similar_column,
)
from edge_of_reach.envs.layouts import Table
from edge_of_reach.errors import UserError
from edge_of_reach.system import require_memory

# Always `observations`, `actions`, `rewards` and `terminals`. If the source gives them: `next_observations`,
# `timeouts`, `qpos`, `qvel`, `episode_ends` (where a terminal need not end its episode), and `dones` (where
# the terminals may include timeouts).
Columns = dict[str, np.ndarray]
Sizes = tuple[int, int]  # of the task's observations and actions
Selection = dict[str, Table]  # the arrays of each column by key; only dict observations have several


def read_columns(source: Any, origin: str, sizes: Sizes | None, states: bool) -> Columns:
    """Read a mapping or a list of episodes. `origin` names it in errors, and `states` adds qpos and qvel."""
    layout = layouts.split_source(source, origin)
    is_episodic = isinstance(layout, list)
    tables = layout if isinstance(layout, list) else [layout]
    labels = [f"{origin}, episode {index}" for index in range(len(tables))] if is_episodic else [origin]
    selections = [_select_arrays(table, label, states) for table, label in zip(tables, labels, strict=True)]
    expected_sizes = sizes or (_get_width(selections[0]["observations"]), _get_width(selections[0]["actions"]))
    for selection, label in zip(selections, labels, strict=True):
        _check_shapes(selection, label, expected_sizes, is_episodic)
    arrays = (array for selection in selections for table in selection.values() for array in table.values())
    require_load_memory(sum(math.prod(array.shape) for array in arrays), origin)

    parts = [_read_selection(selection, label) for selection, label in zip(selections, labels, strict=True)]
    columns = _concatenate_episodes(parts, labels) if is_episodic else parts[0]
    _check_continuous_actions(columns["actions"], tables[0], origin, has_task=sizes is not None)
    return _resolve_flags(columns, is_episodic)


def require_load_memory(value_count: int, origin: str) -> None:
    remedy = "Use fewer transitions, or a machine with more memory."
    require_memory(2 * 4 * value_count, f"Loading {origin}", remedy)


def _as_array(value: Any, key: str, origin: str) -> Any:
    """`value` with a shape and a dtype. An array in a file stays unread."""
    if isinstance(getattr(value, "dtype", None), np.dtype) and getattr(value, "shape", None) is not None:
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{origin}: {key!r} cannot be converted to an array: {error}") from error


def _select_arrays(table: Table, origin: str, states: bool) -> Selection:
    selection: Selection = {}
    for column, names in KEYS.items():
        keys = [name for name in names if name in table]
        if column in OBSERVATION_COLUMNS:
            candidates = ([key for key in table if name in (key, key.partition("/")[0])] for name in names)
            keys = sorted(next(filter(None, candidates), []), key=lambda key: key.split("/"))
        elif column in FLAG_COLUMNS and len(keys) > 1:
            first, *others = (np.ravel(_as_array(table[key], key, origin)) for key in keys)
            if not all(np.array_equal(first, other) for other in others):
                raise UserError(f"{origin}: the keys {keys} all mean {column!r}, and differ. Keep one.")
            keys = keys[:1]
        else:
            keys = keys[:1]
        if keys and (states or column not in STATE_COLUMNS):
            selection[column] = {key: _as_array(table[key], key, origin) for key in keys}
    if not all(column in selection for column in STATE_COLUMNS):
        selection = {column: arrays for column, arrays in selection.items() if column not in STATE_COLUMNS}

    missing = [column for column in ("observations", "actions", "rewards") if column not in selection]
    if not any(column in selection for column in TERMINAL_COLUMNS):
        missing.append("terminals")
    if missing:
        found = ", ".join(list(table)[:20]) or "no arrays"
        raise UserError(f"{origin} has no key {missing[0]!r}. It has: {found}.")
    _check_unknown_keys(table, selection, origin)
    return selection


def _check_unknown_keys(table: Table, selection: Selection, origin: str) -> None:
    """Refuse a per-step array that may be an optional column under another name."""
    if "valids" in table:
        raise UserError(
            f"{origin} has 'valids', so some of its entries are not transitions. Load OGBench data with "
            "compact_dataset=False, or remove the invalid entries and that key."
        )
    step_shape = next(iter(selection["actions"].values())).shape[:1]
    for key, value in table.items():
        column = find_similar_column(key)
        if column is None or column in selection or column in STATE_COLUMNS:
            continue
        if column in FLAG_COLUMNS and "timeouts" in selection:
            continue
        shape = getattr(value, "shape", (len(value),) if isinstance(value, Sized) else ())
        if shape and shape[:1] == step_shape:
            raise UserError(
                f"{origin} has an unknown key {key!r}, and no {KEYS[column][0]!r}. Ignoring it could change "
                f"the meaning of the data: store it as {KEYS[column][0]!r} if it holds that, or remove it."
            )


def _get_width(arrays: Table) -> int:
    return sum(math.prod(array.shape[1:]) for array in arrays.values())


def _check_shapes(selection: Selection, origin: str, sizes: Sizes, is_episode: bool) -> None:
    obs_size, action_size = sizes
    expected_widths = dict.fromkeys(OBSERVATION_COLUMNS, obs_size) | {"actions": action_size}
    expected_widths |= dict.fromkeys(STATE_COLUMNS, (obs_size + 1) // 2)
    obs_key, obs = next(iter(selection["observations"].items()))
    step_shape = obs.shape[:1]
    has_final_obs = (
        is_episode
        and "next_observations" not in selection
        and step_shape == tuple(size + 1 for size in next(iter(selection["actions"].values())).shape[:1])
    )
    for column, arrays in selection.items():
        for key, array in arrays.items():
            if array.dtype.kind not in "biuf":
                kind = "pickled objects" if array.dtype.hasobject else f"type {array.dtype}"
                raise UserError(f"{origin}: {key!r} holds {kind}. Save it as a numeric array.")
            if is_episode and column in FLAG_COLUMNS and not array.shape:
                continue
            is_matrix_entry = column in OBSERVATION_COLUMNS and "/" in key and array.dtype.kind == "f"
            if not array.shape or 0 in array.shape or (len(array.shape) > 2 and not is_matrix_entry):
                raise UserError(
                    f"{origin}: {key!r} has shape {array.shape}. Expected [steps] or [steps, size]. "
                    "Give separate episodes as a list, and leave out images."
                )
            lengths = {step_shape[0]}
            if has_final_obs and column != "observations":
                lengths = {step_shape[0] - 1} | (lengths if column in STATE_COLUMNS else set())
            if array.shape[0] not in lengths:
                raise UserError(f"{origin}: {key!r} has length {array.shape[0]}, and {obs_key!r} has {step_shape[0]}.")
        if (width := _get_width(arrays)) != expected_widths.get(column, 1):
            raise UserError(
                f"{origin}: {', '.join(map(repr, arrays))} has size {width} per step, expected "
                f"{expected_widths.get(column, 1)}. Check that --env names the task that the data came from."
            )


def _read_array(array: Any, column: str, key: str, origin: str, step_count: int) -> np.ndarray:
    with np.errstate(over="ignore"):  # a value beyond float32 is reported below as not finite
        dtype = np.float64 if column in STATE_COLUMNS else np.float32
        values = np.asarray(array).astype(dtype, copy=isinstance(array, np.ndarray))
    if not values.ndim:  # an episode's single flag describes its last step
        values = np.append(np.full(step_count - 1, column == "masks", dtype), values)
    values = values.reshape(len(values), -1)
    is_flag = column in FLAG_COLUMNS
    is_valid = (values == 0) | (values == 1) if is_flag else np.isfinite(values)
    if not is_valid.all():
        index, coordinate = np.argwhere(~is_valid)[0]
        expected = "0 or 1" if is_flag else "a finite number"
        raise UserError(f"{origin}: {key!r} holds {values[index, coordinate]} in row {index}. Expected {expected}.")
    return values[:, 0].astype(bool) if is_flag else values[:, 0] if column == "rewards" else values


def _read_selection(selection: Selection, origin: str) -> Columns:
    step_count = next(iter(selection["actions"].values())).shape[0]
    columns: Columns = {}
    for column, arrays in selection.items():
        parts = [_read_array(array, column, key, origin, step_count) for key, array in arrays.items()]
        columns[column] = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    if len(columns["observations"]) > step_count:
        columns["next_observations"] = columns["observations"][1:]
    return {column: values if len(values) == step_count else values[:step_count] for column, values in columns.items()}


def _concatenate_episodes(episodes: list[Columns], labels: list[str]) -> Columns:
    has_timeouts = any("timeouts" in episode for episode in episodes)
    for episode, label in zip(episodes, labels, strict=True):
        is_last = np.arange(len(episode["rewards"])) == len(episode["rewards"]) - 1
        episode["episode_ends"] = episode.get("episode_ends", is_last) | is_last
        if has_timeouts:
            episode.setdefault("timeouts", np.zeros_like(is_last))
        if difference := episode.keys() ^ episodes[0].keys():
            raise UserError(f"{label} and episode 0 differ in whether they give {sorted(difference)}.")
    return {column: np.concatenate([episode.pop(column) for episode in episodes]) for column in list(episodes[0])}


def _check_continuous_actions(actions: np.ndarray, table: Table, origin: str, has_task: bool) -> None:
    """d3rlpy's `discrete_action` decides. Otherwise the task's action space does, and without one the values."""
    evidence = None
    if "discrete_action" in table:
        evidence = "'discrete_action' is true" if np.asarray(table["discrete_action"]).any() else None
    elif not has_task and not (actions[:1000] % 1).any() and not (actions % 1).any():
        is_one_hot = actions.shape[1] > 1 and (actions.sum(axis=1) == 1).all()
        if (actions.shape[1] == 1 or is_one_hot) and 0 <= actions.min() < actions.max():
            evidence = (
                "every action is a category index or a one-hot vector; if they are continuous values, add "
                "discrete_action=False to the data"
            )
    if evidence:
        raise UserError(f"{origin} has discrete actions ({evidence}). Only continuous actions are supported.")


def _resolve_flags(columns: Columns, is_episodic: bool) -> Columns:
    """Reduce each library's flags to `terminals` and `timeouts`."""
    flags = {column: columns.pop(column) for column in FLAG_COLUMNS if column in columns}
    none = np.zeros(len(columns["rewards"]), bool)
    timeouts = flags.get("timeouts", none)
    ends = flags.get("episode_ends", none) | timeouts
    if "episode_starts" in flags:
        ends |= np.append(flags["episode_starts"][1:], True)
    has_explicit_ends = is_episodic
    if "masks" in flags:  # as in OGBench, `terminals` then marks the end of every trajectory
        terminals = ~flags["masks"] & (~timeouts | flags.get("terminals", none))
        ends |= flags.get("terminals", none) | flags.get("dones", none)
        has_explicit_ends |= bool(flags.keys() & {"terminals", "dones", "episode_ends"})
    elif "terminals" in flags:
        terminals = flags["terminals"]
        ends |= flags.get("dones", none) & ~terminals
    else:
        terminals = flags["dones"] & ~timeouts
    if "timeouts" not in flags and len(flags.keys() & set(TERMINAL_COLUMNS)) == 1 and "terminals" not in flags:
        columns["dones"] = terminals
    columns["terminals"] = terminals
    # Flags that only repeat the terminals say nothing about timeouts.
    if "timeouts" in flags or is_episodic or (ends & ~terminals).any():
        columns["timeouts"] = timeouts | (ends & ~terminals)
        if has_explicit_ends:
            columns["episode_ends"] = ends
    return columns
