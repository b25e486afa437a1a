"""The keys under which RL libraries store each column of a dataset."""

import difflib
import functools
import re

# Each column and its accepted keys, in order of preference.
KEYS = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminals": ("terminals", "terminations", "terminated", "terminal", "termination"),
    "timeouts": ("timeouts", "truncations", "truncated", "timeout", "truncation"),
    "dones": ("dones", "done"),  # a terminal or a timeout
    "masks": ("masks", "not_dones", "not_done"),  # 0 where values do not bootstrap
    "episode_ends": ("episode_terminals", "dones_float"),
    "episode_starts": ("episode_starts",),
    "qpos": ("infos/qpos",),
    "qvel": ("infos/qvel",),
}
OBSERVATION_COLUMNS = ("observations", "next_observations")
TERMINAL_COLUMNS = ("terminals", "dones", "masks")
FLAG_COLUMNS = (*TERMINAL_COLUMNS, "timeouts", "episode_ends", "episode_starts")
STATE_COLUMNS = ("qpos", "qvel")

_COLUMN_BY_KEY = {key: column for column, keys in KEYS.items() for key in keys}
_PATTERNS = {
    "next_observations": r"(next|new).*(obs|state)|(obs|state)[a-z]*_?(next|2|tp1|prime)",
    "timeouts": r"trunc|time_?out|time_?limit|done|termin|^discounts?$|^mask$|^(is_)?(first|last)$"
    r"|^(episode|ep|traj|trajectory)s?(_(ends?|starts?|ids?|idx|index))?$",
}


@functools.lru_cache(maxsize=1024)
def find_similar_column(key: str) -> str | None:
    """The column that an unknown `key` may be meant as, if any."""
    if key.partition("/")[0] in _COLUMN_BY_KEY:
        return None
    name = key.lower()
    if "/" in name:  # of the nested keys, only Gym's `infos/TimeLimit.truncated` and the like define episodes
        return "timeouts" if re.search(r"truncat|timeout", name) else None
    for column, pattern in _PATTERNS.items():
        if re.search(pattern, name):
            return column
    matches = difflib.get_close_matches(name, _COLUMN_BY_KEY, n=1, cutoff=0.85)
    return _COLUMN_BY_KEY[matches[0]] if matches else None
