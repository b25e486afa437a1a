"""Constants of the three D4RL locomotion tasks: sizes, rewards, termination functions and score ranges."""

from collections.abc import Callable
from typing import Any, NamedTuple

# Maps next observations [B, O] to terminal flags [B], on NumPy and JAX arrays alike.
TerminationFn = Callable[[Any], Any]


def is_hopper_terminal(obs: Any) -> Any:
    height, angle = obs[..., 0], obs[..., 1]
    in_range = (abs(obs[..., 1:]) < 100).all(axis=-1) & (height < float("inf"))
    return ~(in_range & (height > 0.7) & (abs(angle) < 0.2))


def is_walker2d_terminal(obs: Any) -> Any:
    height, angle = obs[..., 0], obs[..., 1]
    return ~((height > 0.8) & (height < 2.0) & (abs(angle) < 1.0))


def is_never_terminal(obs: Any) -> Any:
    return obs[..., 0] < -float("inf")


class LocomotionSpec(NamedTuple):
    gym_name: str
    obs_size: int
    action_size: int
    termination_fn: TerminationFn
    alive_bonus: float
    control_cost: float
    velocity_limit: float  # observed velocities are clipped here, so an observation may hide the state
    score_range: tuple[float, float]  # the returns that score 0 and 100


LOCOMOTION_SPECS = {
    "hopper": LocomotionSpec("Hopper", 11, 3, is_hopper_terminal, 1.0, 1e-3, 10.0, (-20.272305, 3234.3)),
    "walker2d": LocomotionSpec("Walker2d", 17, 6, is_walker2d_terminal, 1.0, 1e-3, 10.0, (1.629008, 4592.3)),
    "halfcheetah": LocomotionSpec(
        "HalfCheetah", 17, 6, is_never_terminal, 0.0, 0.1, float("inf"), (-280.178953, 12135.0)
    ),
}
HORIZON = 1000
