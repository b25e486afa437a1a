"""MuJoCo with the masses that D4RL was recorded with, as a Gymnasium task and as a batch stepper."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast
from xml.etree import ElementTree

import gymnasium
import mujoco
import mujoco.rollout
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv, half_cheetah_v4, hopper_v4, walker2d_v4

from edge_of_reach.envs.locomotion import HORIZON, LOCOMOTION_SPECS
from edge_of_reach.errors import UserError

MAX_SEGMENT_LENGTH = 100  # steps whose states `Simulator.compute_returns` holds at once
MAX_CHUNK_SIZE = 64  # states per job of MuJoCo's thread pool; with larger jobs, threads idle while the last one runs


@functools.cache
def _compile_d4rl_model(path: str, total_mass: float | None) -> mujoco.MjModel:
    """The old MuJoCo gave a capsule the mass of a cylinder that is half a radius longer at each end."""
    root = ElementTree.parse(path).getroot()
    for compiler in root.iter("compiler"):
        compiler.attrib.pop("settotalmass", None)  # deprecated in MuJoCo; `total_mass` replaces it
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    stock, cylinders = spec.compile(), []
    for geom in list(spec.geoms):
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.margin = 0
        elif geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            compiled_geom = stock.geom(geom.name)
            radius, half_length = compiled_geom.size[:2]
            geom.density = 0
            cylinder = geom.parent.add_geom(
                type=mujoco.mjtGeom.mjGEOM_CYLINDER,
                size=[radius, half_length + radius / 2, 0],
                pos=compiled_geom.pos,
                quat=compiled_geom.quat,
                density=1000,
                contype=0,
                conaffinity=0,
                group=5,  # not rendered
            )
            cylinders.append(cylinder)
    if total_mass is not None:
        density = 1000 * total_mass / spec.compile().body_mass.sum()
        for cylinder in cylinders:
            cylinder.density = density
    return spec.compile()


class _D4RLPhysics(MujocoEnv):
    total_mass: float | None = None

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = _compile_d4rl_model(self.fullpath, self.total_mass).__copy__()
        model.vis.global_.offwidth = max(model.vis.global_.offwidth, self.width)
        model.vis.global_.offheight = max(model.vis.global_.offheight, self.height)
        return model, mujoco.MjData(model)


class Hopper(hopper_v4.HopperEnv, _D4RLPhysics):
    pass


class Walker2d(walker2d_v4.Walker2dEnv, _D4RLPhysics):
    pass


class HalfCheetah(half_cheetah_v4.HalfCheetahEnv, _D4RLPhysics):
    total_mass = 14.0


def make_env(name: str, **kwargs: Any) -> gymnasium.Env:
    if name not in LOCOMOTION_SPECS:
        raise UserError(f"No task is called {name!r}. Choose from {', '.join(LOCOMOTION_SPECS)}.")
    gym_name = LOCOMOTION_SPECS[name].gym_name
    spec = gymnasium.envs.registration.EnvSpec(
        f"{gym_name}D4RL-v0", entry_point=f"{__name__}:{gym_name}", max_episode_steps=HORIZON
    )
    return gymnasium.make(spec, **kwargs)


@dataclasses.dataclass
class Simulator:
    """Steps many states [B, 2 × joints] of one task at once, on `threads` threads. A state is (qpos, qvel)."""

    name: str
    threads: int = 1

    def __post_init__(self) -> None:
        self.body = LOCOMOTION_SPECS[self.name]
        self.env = cast(Any, make_env(self.name).unwrapped)
        self.joints = self.env.model.nq
        self._obs_high = np.repeat([np.inf, self.body.velocity_limit], [self.joints - 1, self.joints])
        self._obs_low = -self._obs_high
        self._thread_data = [mujoco.MjData(self.env.model) for _ in range(self.threads)]
        self._pool = mujoco.rollout.Rollout(nthread=self.threads if self.threads > 1 else 0)
        self._lock = threading.Lock()

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        states = []
        for seed in seeds:
            self.env.reset(seed=int(seed))
            states.append(self.env.state_vector())
        return np.array(states)

    def observe(self, state: np.ndarray) -> np.ndarray:
        if self.body.velocity_limit == np.inf:
            return state[:, 1:].copy()
        return np.minimum(np.maximum(state[:, 1:], self._obs_low), self._obs_high)  # `clip` is slower on small arrays

    def step(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next states and the rewards [B]."""
        action = action.astype(np.float64)
        next_state = self._make_step_fn(len(state))(state, action)
        return next_state, self._compute_reward(state, action, next_state)

    def compute_returns(self, action_fn: Callable, seeds: Sequence[int], horizon: int) -> np.ndarray:
        """The rewards of `evaluation.run_episodes` summed over each episode, bit for bit, in fewer NumPy calls.

        Within a segment no episode ends, so buffers are reused and all its rewards are computed at once.
        """
        returns, episodes, state = np.zeros(len(seeds)), np.arange(len(seeds)), self.reset(seeds)
        remaining_steps = horizon
        while remaining_steps and len(episodes):
            max_length, step_fn = min(remaining_steps, MAX_SEGMENT_LENGTH), self._make_step_fn(len(episodes))
            states = np.empty((max_length + 1, *state.shape))
            actions = np.empty((max_length, len(episodes), self.body.action_size))
            states[0], obs = state, self.observe(state)
            for length in range(1, max_length + 1):
                actions[length - 1] = action = action_fn(obs, episodes)
                states[length] = state = step_fn(state, action)
                obs = self.observe(state)
                if np.count_nonzero(is_terminal := self.body.termination_fn(obs)):
                    break
            rewards = self._compute_reward(states[:length], actions[:length], states[1 : length + 1])
            returns[episodes] = np.vstack([returns[episodes], rewards]).cumsum(axis=0)[-1]  # `sum` may reorder
            episodes, state, remaining_steps = episodes[~is_terminal], state[~is_terminal], remaining_steps - length
        return returns

    def _compute_reward(self, state: np.ndarray, action: np.ndarray, next_state: np.ndarray) -> np.ndarray:
        speed = (next_state[..., 0] - state[..., 0]) / self.env.dt
        return speed + self.body.alive_bonus - self.body.control_cost * np.sum(action**2, axis=-1)

    def _make_step_fn(self, batch_size: int) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """A function from states and actions to next states. Each call overwrites the previous result."""
        frame_skip, models = self.env.frame_skip, [self.env.model] * batch_size
        # MuJoCo's states start with the time. Copying into these buffers makes its slow argument checks redundant.
        initial_states = np.zeros((batch_size, 1 + 2 * self.joints))
        substep_states = np.empty((batch_size, frame_skip, 1 + 2 * self.joints))
        controls = np.empty((batch_size, frame_skip, self.body.action_size))
        state_view, action_view, next_state = initial_states[:, 1:], controls.swapaxes(0, 1), substep_states[:, -1, 1:]
        chunk_size = max(1, min(batch_size // (10 * self.threads), MAX_CHUNK_SIZE))

        def step_fn(state: np.ndarray, action: np.ndarray) -> np.ndarray:
            state_view[:], action_view[:] = state, action
            with self._lock:
                self._pool.rollout(
                    models,
                    self._thread_data,
                    initial_states,
                    controls,
                    skip_checks=True,
                    nstep=frame_skip,
                    state=substep_states,
                    chunk_size=chunk_size,
                )
            return next_state

        return step_fn
