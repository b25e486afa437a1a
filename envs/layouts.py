"""Recognizes how a source arranges its arrays: one flat table, or one table per episode."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from edge_of_reach.envs.keys import KEYS
from edge_of_reach.errors import UserError

Table = dict[str, Any]  # array-likes by key; nested keys are joined with "/"
MAX_DEPTH = 8  # HDF5 links can form cycles


def flatten_mapping(mapping: Mapping[Any, Any], prefix: str = "") -> Table:
    table: Table = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            if prefix.count("/") < MAX_DEPTH:
                table |= flatten_mapping(value, f"{prefix}{key}/")
        elif value is not None:
            table[f"{prefix}{key}"] = value
    return table


def split_source(source: Any, origin: str) -> Table | list[Table]:
    """The flat table in `source`, or a table for each of its episodes."""
    if isinstance(source, Mapping):
        table = flatten_mapping(source)
        if any(key in table for key in KEYS["actions"]):
            return _split_ragged_lists(table, origin) or table
        return _split_numbered_keys(table) or _split_groups(table) or table
    episodes = getattr(source, "episodes", source)  # d3rlpy's ReplayBuffer
    if not isinstance(episodes, list | tuple | Iterator):
        raise UserError(
            f"Cannot read a dataset of type {type(source).__name__}. Pass a path, a dict of arrays, a list of "
            "episodes or a MinariDataset."
        )
    tables = [_convert_episode(episode, index, origin) for index, episode in enumerate(episodes)]
    if not tables:
        raise UserError(f"{origin} has no episodes.")
    return tables


def _convert_episode(episode: Any, index: int, origin: str) -> Table:
    if isinstance(episode, Mapping):
        return flatten_mapping(episode)
    if not hasattr(episode, "observations"):  # Minari's EpisodeData and d3rlpy's Episode have it
        raise UserError(f"{origin}: episode {index} has type {type(episode).__name__}. Expected a dict of arrays.")
    names = [*getattr(episode, "__dict__", ()), *(key for keys in KEYS.values() for key in keys)]
    return flatten_mapping({name: getattr(episode, name, None) for name in names})


def _is_list(value: Any) -> bool:
    is_object_array = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim == 1
    return is_object_array or isinstance(value, list | tuple)


def _split_ragged_lists(table: Table, origin: str) -> list[Table]:
    """Split `{key: [episode 0, episode 1, ...]}`. Per-step rewards have one value each, and episodes more."""
    rewards = next((table[key] for key in KEYS["rewards"] if key in table), None)
    if rewards is None or not _is_list(rewards) or not len(rewards) or np.ndim(rewards[0]) == 0:
        return []
    if all(np.size(episode_rewards) == 1 for episode_rewards in rewards):
        return []
    count, known_keys = len(rewards), {key for keys in KEYS.values() for key in keys}
    lists, shared = {}, {}
    for key, value in table.items():
        length = len(value) if _is_list(value) or np.ndim(value) else None
        if length == count:
            lists[key] = value
        elif key.partition("/")[0] in known_keys:
            raise UserError(f"{origin}: {key!r} must list {count} episodes, as the rewards do.")
        else:
            shared[key] = value
    return [shared | flatten_mapping({key: value[index] for key, value in lists.items()}) for index in range(count)]


def _split_numbered_keys(table: Table) -> list[Table]:
    """Split d3rlpy's dump: `{key}_{episode}`, or `{key}_{episode}_{element}` for tuple observations."""
    if "actions_0" not in table:
        return []
    episodes: dict[int, Table] = {}
    for key, value in table.items():
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", key):
            name, episode, element = match.groups()
            episodes.setdefault(int(episode), {})[f"{name}/{element:0>6}" if element else name] = value
    return [episodes[index] for index in sorted(episodes)]


def _split_groups(table: Table) -> list[Table]:
    """Split numbered groups, such as Minari's `episode_0/` and robomimic's `data/demo_0/`, in numeric order."""
    groups: dict[tuple[str, int, str], Table] = {}
    for key, value in table.items():
        if match := re.fullmatch(r"(.*?)(\d+)/(.+)", key):
            prefix, number, name = match.groups()
            groups.setdefault((prefix, int(number), number), {})[name] = value
    prefixes = {name[0] for name, group in groups.items() if any(key in group for key in KEYS["actions"])}
    return [groups[name] for name in sorted(groups) if name[0] in prefixes]
