"""Tasks with 64 × 64 image observations: dm_control's, and the 2-D task drawn with NumPy."""

import contextlib
import difflib
from collections.abc import Callable, Iterator

import numpy as np

from edge_of_reach.envs import control_suite, point2d
from edge_of_reach.envs.control_suite import ACTION_REPEAT, IMAGE_SHAPE
from edge_of_reach.errors import UserError

POINT = "point2d-pixels"
PLANE = point2d.Point2D(goal=(5.0, 5.0), box=8.0)  # the walls keep the point in the image
DOMAINS = {
    "acrobot": "swingup",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse",
    "cheetah": "run",
    "finger": "spin turn_easy turn_hard",
    "hopper": "stand hop",
    "humanoid": "stand walk run",
    "pendulum": "swingup",
    "point_mass": "easy",
    "reacher": "easy hard",
    "walker": "stand walk run",
}
SUITE = {
    f"{domain}-{task}".replace("_", "-"): (domain, task) for domain, tasks in DOMAINS.items() for task in tasks.split()
}
DATASET_TYPES = ("random", "medium-replay", "medium", "medium-expert", "expert")
VD4RL = {
    f"{task}-{dataset_type}": (task, dataset_type)
    for task in ("walker-walk", "cheetah-run")
    for dataset_type in DATASET_TYPES
}
NAMES = (POINT, *SUITE, *VD4RL)

Episode = dict[str, np.ndarray]  # index t holds image t, with the action and the reward that led to it
Act = Callable[[np.ndarray], np.ndarray]  # from each image of one episode, in turn, to an action in ±1


def canonicalize_name(name: str) -> str:
    """`Walker_Walk_medexp` becomes `walker-walk-medium-expert`. Any other name stays as it is."""
    normalized = name.strip().lower().replace("_", "-")
    normalized = normalized.replace("-medexp", "-medium-expert").replace("-mixed", "-medium-replay")
    return normalized if normalized in (*NAMES, "none") else name


def is_pixel_task(env: str) -> bool:
    return canonicalize_name(env) in NAMES


def get_task_name(env: str) -> str:
    """The simulator behind a name: `walker-walk` for `walker-walk-medium`."""
    if not is_pixel_task(name := canonicalize_name(env)):
        suggestion = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(env, NAMES, n=1))
        raise UserError(
            f"No pixel task is called {env!r}.{suggestion}\nUse {POINT}, a V-D4RL name such as walker-walk-medium, "
            f"none, or one of {', '.join(SUITE)}."
        )
    return VD4RL[name][0] if name in VD4RL else name


def get_horizon(task: str) -> int:
    """The number of actions in an episode."""
    return point2d.HORIZON if task == POINT else 1000 // ACTION_REPEAT


def compute_score(task: str, episode_return: float) -> float | None:
    """V-D4RL's score, which is at most 100."""
    return episode_return / 10 if task in (*SUITE, *VD4RL) else None


class PointSimulator:
    """A Gaussian blob on a dark plane. It is wide, since a small world model learns to ignore a small spot."""

    action_size = 2

    def __init__(self, seed: int) -> None:
        self.state, self.time = np.random.default_rng(seed).uniform(-point2d.START, point2d.START, 2), 0

    def image(self) -> np.ndarray:
        x, y = np.exp(-((np.linspace(-10, 10, IMAGE_SHAPE[0]) - self.state[:, None]) ** 2) / 18)
        return (np.outer(y[::-1], x)[..., None] * (255, 200, 80)).astype(np.uint8)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """The reward, and whether the episode ended."""
        self.state, reward = PLANE.step(self.state, action)
        self.time += 1
        return float(reward), self.time == point2d.HORIZON


Simulator = PointSimulator | control_suite.Simulator | control_suite.WorkerSimulator


@contextlib.contextmanager
def open_simulator(task: str, seed: int) -> Iterator[Simulator]:
    """A simulator at the start of an episode, which has rendered successfully. Any thread may open one."""
    if task == POINT:
        yield PointSimulator(seed)
    else:
        with control_suite.open_simulator(*SUITE[task], seed) as simulator:
            yield simulator


def get_action_size(task: str) -> int:
    with open_simulator(task, 0) as simulator:
        return simulator.action_size


def run_episode(task: str, act: Act, seed: int) -> Episode:
    """One complete episode, in V-D4RL's layout."""
    with open_simulator(task, seed) as simulator:
        steps, is_last = [(simulator.image(), np.zeros(simulator.action_size), 0.0)], False
        while not is_last:
            action = np.float32(act(steps[-1][0]))
            reward, is_last = simulator.step(action)  # type: ignore[arg-type]
            steps.append((simulator.image(), action, reward))  # type: ignore[arg-type]
    images, actions, rewards = zip(*steps, strict=True)
    time = np.arange(len(steps))
    return {
        "image": np.array(images),
        "action": np.array(actions, np.float32),
        "reward": np.array(rewards, np.float32),
        "discount": np.ones(len(steps), np.float32),
        "is_first": time == 0,
        "is_last": time == time[-1],
        "is_terminal": time < 0,
    }


def make_random_policy(size: int, seed: int) -> Act:
    rng = np.random.default_rng([seed, 1])
    return lambda _: rng.uniform(-1, 1, size)
