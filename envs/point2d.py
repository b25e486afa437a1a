"""The paper's 2-D task (section 5): s′ = s + a, with a reward that decays away from a goal.

Methods take NumPy and JAX arrays alike.
"""

import dataclasses
from typing import Annotated, Any

import numpy as np

from edge_of_reach.ranges import PositiveFloat, Range

HORIZON = 30
START = 2.0  # starts are uniform in [−START, START]²
Coordinate = Annotated[float, Range(-1000, 1000)]


@dataclasses.dataclass(frozen=True)
class Point2D:
    """The 2-D task. Other tasks ignore these."""

    goal: tuple[Coordinate, Coordinate] = (6.5, 6.5)  # Where the reward exp(−distance / 3) peaks.
    box: PositiveFloat | None = None  # Clip states to ±box. A box that rollouts fill before step k has no edge.

    def step(self, obs: Any, action: Any) -> tuple[Any, Any]:
        """Next states [..., 2] and rewards [...]."""
        next_state = obs + action if self.box is None else (obs + action).clip(-self.box, self.box)
        return next_state, self.reward(next_state)

    def reward(self, obs: Any) -> Any:
        xp = obs.__array_namespace__()
        return xp.exp(-xp.linalg.norm(obs - xp.asarray(self.goal), axis=-1) / 3)

    def compute_optimal_rewards(self, obs: Any, steps: int) -> Any:
        """Rewards [..., steps] when each coordinate moves to the goal at full speed."""
        xp = obs.__array_namespace__()
        goal = xp.asarray(self.goal) if self.box is None else xp.asarray(self.goal).clip(-self.box, self.box)
        max_distance = xp.arange(1, steps + 1)[:, None]
        return self.reward(obs[..., None, :] + xp.clip((goal - obs)[..., None, :], -max_distance, max_distance))

    def compute_optimal_value(self, obs: Any, gamma: float, rollout_length: int) -> Any:
        """The optimal discounted value [...] of any state that a rollout can reach."""
        # Enough steps to arrive. From then on the last reward repeats.
        steps = int(START + rollout_length + max(map(abs, self.goal))) + 1
        weights = gamma ** np.arange(steps)
        weights[-1] /= 1 - gamma
        return self.compute_optimal_rewards(obs, steps) @ weights

    def compute_optimal_return(self) -> float:
        """The best mean return of an episode, by the midpoint rule over the start square."""
        axis = (np.arange(100) + 0.5) / 100 * 2 * START - START
        return float(self.compute_optimal_rewards(np.stack(np.meshgrid(axis, axis), -1), HORIZON).sum(-1).mean())


def is_edge(obs: Any, rollout_length: int) -> Any:
    """Whether no rollout can reach a state before its last step: ‖s‖∞ > k + 1."""
    return abs(obs).max(axis=-1) > START + rollout_length - 1
