"""What `--env` and `--termination` name: a simulator, its sizes and bounds, and when an episode ends."""

import dataclasses
import difflib
import pkgutil
import re
import runpy
from typing import Any

import numpy as np

from edge_of_reach.envs import d4rl, locomotion, point2d
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS, TerminationFn
from edge_of_reach.envs.point2d import Point2D
from edge_of_reach.errors import UserError


@dataclasses.dataclass(frozen=True)
class Task:
    """At most one of `point`, `locomotion_name` and `spec` is set. With none, there is no simulator."""

    name: str
    obs_size: int
    action_low: tuple[float, ...]  # agents act in ±1, which maps onto these bounds
    action_high: tuple[float, ...]
    horizon: int | None = None
    termination_fn: TerminationFn | None = None  # None: not known
    point: Point2D | None = None
    locomotion_name: str | None = None  # a locomotion task with D4RL's physics
    spec: Any = dataclasses.field(default=None, hash=False)  # any other Gymnasium task
    obs_keys: tuple[str, ...] = ()  # the entries of a Dict observation, in the order of the flat one
    score_range: tuple[float, float] | None = None  # a Minari dataset's returns that score 0 and 100

    @property
    def action_size(self) -> int:
        return len(self.action_low)

    @property
    def is_paper_task(self) -> bool:
        """Whether the paper trains on this task, and so on raw observations and rewards."""
        return bool(self.point or self.locomotion_name)

    @property
    def has_simulator(self) -> bool:
        return bool(self.point or self.locomotion_name or self.spec)

    def make_env(self, **options: Any) -> Any:
        """A Gymnasium environment with flat observations."""
        import gymnasium

        from edge_of_reach.envs.wrappers import FlattenSortedObservation

        if self.locomotion_name:
            from edge_of_reach.envs.physics import make_env

            return make_env(self.locomotion_name, **options)
        env = gymnasium.make(self.spec, **options)
        return FlattenSortedObservation(env) if self.obs_keys else env

    def compute_score(self, episode_return: float) -> float | None:
        """The normalized score, if D4RL or a Minari dataset defines reference returns."""
        bounds = LOCOMOTION_SPECS[self.locomotion_name].score_range if self.locomotion_name else self.score_range
        if bounds is None:
            return None
        low, high = bounds
        return 100 * (episode_return - low) / (high - low)


def split_env_name(env: str) -> tuple[str, str]:
    """`walker2d-medexp` gives ("walker2d", "medium-expert"), `hopper` ("hopper", ""), others (env, "")."""
    name = d4rl.canonicalize_name(env)
    task_name, _, dataset_type = name.partition("-")
    return (task_name, dataset_type) if name in d4rl.NAMES else (name, "")


def get_builtin_task(env: str, point: Point2D) -> Task | None:
    name = split_env_name(env)[0]
    if name == "point2d":
        return Task(name, 2, (-1.0,) * 2, (1.0,) * 2, point2d.HORIZON, locomotion.is_never_terminal, point=point)
    if name in LOCOMOTION_SPECS:
        spec = LOCOMOTION_SPECS[name]
        ones = np.ones(spec.action_size)
        bounds = tuple((-ones).tolist()), tuple(ones.tolist())
        return Task(name, spec.obs_size, *bounds, locomotion.HORIZON, spec.termination_fn, locomotion_name=name)
    return None


def find_gymnasium_spec(env: str) -> Any:
    """The registered task of this id, or None. `module:Name-v0` imports `module` first."""
    import gymnasium

    module, _, env_id = env.rpartition(":")
    if module:
        _import_object(module, "--env")
    return gymnasium.registry.get(env_id)


def get_base_name(env_id: str) -> str:
    """`Hopper-v5`, `HopperD4RL-v0` and `hopper` all give `hopper`."""
    return re.sub(r"(D4RL)?-v\d+$", "", env_id).lower()


def get_install_hint(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("gymnasium_robotics"):
        return 'It needs the robotics extra: pip install ".[robotics]" in the checkout. '
    return ""


def make_task_from_spaces(name: str, observations: Any, actions: Any) -> Task:
    from gymnasium.spaces import Box, Dict

    from edge_of_reach.envs.wrappers import get_sorted_leaves

    if not (isinstance(actions, Box) and len(actions.shape) == 1):
        raise UserError(f"{name} has the action space {actions}. Actions must be in flat Box spaces.")
    is_dict, leaves = isinstance(observations, Dict), get_sorted_leaves(observations)
    if not all(
        isinstance(space, Box) and (len(space.shape) == 1 or (is_dict and space.dtype != np.uint8))
        for space in leaves.values()
    ):
        raise UserError(
            f"{name} has the observation space {observations}. Expected a flat Box, or a Dict of Box spaces "
            "without images."
        )
    if not actions.is_bounded():
        raise UserError(f"{name} has unbounded actions. The policy is a tanh, so give its action space bounds.")
    obs_size = sum(space.low.size for space in leaves.values())
    bounds = tuple(actions.low.tolist()), tuple(actions.high.tolist())
    return Task(name, obs_size, *bounds, obs_keys=tuple(leaves) if is_dict else ())


def make_gymnasium_task(spec: Any) -> Task:
    import gymnasium

    try:
        env = gymnasium.make(spec)
    except (gymnasium.error.Error, ImportError) as error:
        raise UserError(f"Gymnasium cannot make {spec.id}: {error}") from error
    with env:
        task = make_task_from_spaces(spec.id, env.observation_space, env.action_space)
    # Stock and recorded MuJoCo tasks terminate as D4RL's do, unless they have options.
    name = get_base_name(spec.id)
    is_locomotion = name in LOCOMOTION_SPECS and set(spec.kwargs) <= {"render_mode"}
    termination_fn = LOCOMOTION_SPECS[name].termination_fn if is_locomotion else None
    return dataclasses.replace(task, horizon=spec.max_episode_steps, termination_fn=termination_fn, spec=spec)


def is_minari_id(name: str) -> bool:
    return bool(re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name))


def make_unknown_env_error(env: str) -> UserError:
    import gymnasium

    names = ["point2d", "none", *LOCOMOTION_SPECS, *d4rl.NAMES, *gymnasium.registry]
    matches = difflib.get_close_matches(env, names, n=1) or difflib.get_close_matches(env.lower(), names, n=1)
    return UserError(
        f"No task or dataset is called {env!r}."
        + (f" Did you mean {matches[0]}?" if matches else "")
        + "\n--env takes point2d, a D4RL v2 name such as walker2d-medium-expert, a Minari id, a Gymnasium id, "
        "or none."
    )


def load_termination_fn(name: str) -> TerminationFn:
    """`never`, a locomotion task's name, `module:function` or `file.py:function`."""
    if name == "never":
        return locomotion.is_never_terminal
    if name in LOCOMOTION_SPECS:
        return LOCOMOTION_SPECS[name].termination_fn
    termination_fn = _import_object(name, "--termination")
    if not callable(termination_fn):
        raise UserError(f"--termination {name} is not a function. Write it as file.py:function.")
    return termination_fn


def _import_object(name: str, flag: str) -> Any:
    file, _, attribute = name.rpartition(":")
    try:
        return runpy.run_path(file)[attribute] if file.endswith(".py") else pkgutil.resolve_name(name)
    except (OSError, ImportError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        message = f"{flag}: cannot load {name!r} ({type(error).__name__}: {error}). {get_install_hint(error)}"
        raise UserError(message.strip()) from error
