"""The simulator as a rollout's dynamics: the states that it can start from, and a step inside a jitted program."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from edge_of_reach.envs.datasets import Dataset
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.envs.tasks import Task
from edge_of_reach.errors import UserError
from edge_of_reach.system import count_cores


def step_true_dynamics(
    task: Task, obs: Array, simulator_state: Array | None, action: Array, running: Array
) -> tuple[Array, Array, Array | None]:
    """Next observations, rewards and simulator states: in JAX for the 2-D task, otherwise by a callback to MuJoCo."""
    if task.point:
        return *task.point.step(obs, action), None
    callback, output_shapes = (
        functools.partial(_step_mujoco, task.locomotion_name),
        (obs, action[:, 0], simulator_state),
    )
    return jax.pure_callback(callback, output_shapes, simulator_state, action, running, vmap_method="broadcast_all")


@functools.cache
def _get_simulator(task_name: str) -> Any:
    from edge_of_reach.envs.physics import Simulator

    return Simulator(task_name, count_cores())


def _step_mujoco(task_name: Any, simulator_state: Any, action: Any, running: Any) -> tuple:
    simulator, action = _get_simulator(task_name), np.asarray(action)
    state, reward = (np.array(simulator_state).view(np.float64), np.full(action.shape[:-1], np.nan, action.dtype))
    mask = np.asarray(running) & np.isfinite(action).all(axis=-1)
    if mask.any():
        state[mask], reward[mask] = simulator.step(state[mask], action[mask])
    obs = simulator.observe(state.reshape(-1, state.shape[-1])).reshape(*reward.shape, -1)
    return obs.astype(action.dtype), reward, state.view(np.uint32)


def recover_states(task_name: str, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of observations with no clipped velocity, and their states. The x position is set to 0."""
    velocities = obs[:, obs.shape[1] // 2 :]
    indices = np.flatnonzero((np.abs(velocities) < LOCOMOTION_SPECS[task_name].velocity_limit).all(axis=1))
    return indices, np.pad(obs[indices].astype(np.float64), [(0, 0), (1, 0)])


def find_known_states(task: Task, data: Dataset | None) -> tuple[np.ndarray, np.ndarray]:
    """The indices of transitions whose full simulator state is known, and those states."""
    if task.locomotion_name is None or data is None:
        raise UserError(
            f"True dynamics need a simulator whose state can be set ({', '.join(LOCOMOTION_SPECS)}), not {task.name}."
        )
    if data.simulator_states is None:
        indices, states = recover_states(task.locomotion_name, data.transitions.obs)
    else:
        # D4RL copied infos/qvel from the clipped observations. A simulated velocity never equals the limit,
        # so the test holds for each transition, also in a file that mixes clipped and unclipped sources.
        velocities = data.simulator_states[:, data.simulator_states.shape[1] // 2 :]
        limit = LOCOMOTION_SPECS[task.locomotion_name].velocity_limit
        indices = np.flatnonzero((np.abs(velocities) != limit).all(axis=1))
        states = data.simulator_states[indices]
    if not len(indices):
        raise UserError(
            f"Every transition of {data.source} has a clipped velocity. "
            "Add 'infos/qpos' and the unclipped 'infos/qvel'."
        )
    return indices, states
