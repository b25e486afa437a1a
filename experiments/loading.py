"""Rebuilds a run's networks from its algorithm file, and loads their parameters from its checkpoint."""

import dataclasses
import functools
import os
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from edge_of_reach.common import Agent, Normalizer
from edge_of_reach.envs import Point2D, Task, evaluation, tasks
from edge_of_reach.errors import UserError
from edge_of_reach.experiments.algorithm_files import import_run_algorithm
from edge_of_reach.training import storage
from edge_of_reach.training.checkpoints import Checkpoints
from edge_of_reach.training.config import restore_config
from edge_of_reach.training.model_cache import build_stored_model
from edge_of_reach.training.policies import CUSTOM_ACTOR_KEY, ActorRunner
from edge_of_reach.training.program import KEY_SHAPE, Carry
from edge_of_reach.training.run import add_seed_axis
from edge_of_reach.training.run_directory import RunDirectory


class RunDefinition(NamedTuple):
    """A run's code and config, and the shapes of one seed's state."""

    module: ModuleType
    config: Any
    task: Task | None
    normalizer: Normalizer
    state_shapes: Any


def read_task(directory: RunDirectory, record: dict[str, Any], point: Point2D) -> Task | None:
    """The task's sizes and bounds, without its dataset or any code that the config names."""
    env, stored = record["settings"]["env"], record.get("task")
    if task := tasks.get_builtin_task(env, point):
        return task
    if stored:
        return Task(stored["name"], stored["obs_size"], tuple(stored["action_low"]), tuple(stored["action_high"]))
    if "dataset" not in record["settings"]:
        return None
    policy = storage.read_arrays(directory.get_seed_path(record["settings"]["seed"]) / "policy.npz")  # format 1
    if "w0" in policy:
        return Task(env, len(policy["w0"]), tuple(policy["action_low"].tolist()), tuple(policy["action_high"].tolist()))
    action_size = len(policy["cell-in-kernel"]) - policy["posterior-bias"].size
    return Task(env, 64 * 64 * 3, (-1.0,) * action_size, (1.0,) * action_size)


def load_definition(directory: RunDirectory, algorithm_file: str | None, allow_code_change: bool) -> RunDefinition:
    record = directory.read_record()
    module = import_run_algorithm(directory.path, record, algorithm_file, allow_code_change)
    config = restore_config(module.Config, record["settings"] | {"run_dir": str(directory.path)})
    task = read_task(directory, record, getattr(config, "point2d", Point2D()))
    normalizer = Normalizer(**{name: np.float32(value) for name, value in record.get("normalizer", {}).items()})
    shapes = jax.eval_shape(functools.partial(module.init, config, *filter(None, [task])), KEY_SHAPE)
    if task and hasattr(shapes, "agent") and (path := next(directory.path.glob("seed_*/policy.npz"), None)):
        was_custom, is_custom = (
            CUSTOM_ACTOR_KEY in storage.read_arrays(path),
            not ActorRunner(shapes.agent, task, normalizer).is_relu_actor,
        )
        if was_custom != is_custom and record["format_version"] > 1:
            raise UserError(f"{module.__file__} defines another actor than the one that {directory.path} trained.")
    return RunDefinition(module, config, task, normalizer, shapes)


@dataclasses.dataclass(frozen=True)
class LoadedRun:
    """One seed of a run. `actor`, `critics` and `dynamics` use the dataset's units, and take any leading axes.

    `state` and `model` are what the algorithm's `epoch` receives: normalized units, and actions in ±1.
    """

    config: Any
    seed: int
    epoch: int  # of the checkpoint
    task: Task | None
    normalizer: Normalizer
    state: Any
    model: Any  # None if the run has none

    @property
    def agent(self) -> Agent:
        if not hasattr(self.state, "agent"):
            raise UserError(
                "This run is not an actor-critic on state vectors. Its networks are in `state` and `model`."
            )
        return self.state.agent

    def _get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.task
        return np.array(self.task.action_low, np.float32), np.array(self.task.action_high, np.float32)

    def _normalize_obs(self, obs: Any) -> Any:
        return self.normalizer.normalize_obs(np.reshape(np.float32(obs), (-1, np.shape(obs)[-1])))

    def _normalize_action(self, action: Any) -> Any:
        low, high = self._get_bounds()
        return np.reshape(np.float32(action) - (high + low) / 2, (-1, len(low))) / np.where(
            high > low, (high - low) / 2, 1
        )

    def actor(self, obs: Any, noise: Any = None) -> np.ndarray:
        """Actions [..., A] for obs [..., O]: the mean action, or a sample given unit Gaussian `noise` [..., A]."""
        agent, inputs, (low, high) = self.agent, self._normalize_obs(obs), self._get_bounds()
        noise = np.zeros((len(inputs), len(low)), np.float32) if noise is None else np.reshape(noise, (-1, len(low)))
        return evaluation.scale_action(np.asarray(agent.act(inputs, noise)[0]), low, high).reshape(
            *np.shape(obs)[:-1], -1
        )

    def critics(self, obs: Any, action: Any) -> np.ndarray:
        """Q [N, ...] at the scale of the dataset's rewards. It includes any `reward_offset` of the normalizer."""
        if not isinstance(self.agent, Agent):
            raise UserError("This run has no critics.")
        q = self.agent.critics.q(self.agent.critic.params, self._normalize_obs(obs), self._normalize_action(action))
        return np.asarray(q * self.normalizer.reward_scale).reshape(-1, *np.shape(obs)[:-1])

    def dynamics(self, key: jax.Array, obs: Any, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """Sample next observations [..., O] and rewards [...] from the dynamics model, with no penalty."""
        if not hasattr(self.model, "sample"):
            raise UserError("This run has no dynamics model of state vectors.")
        output = self.model.sample(key, self._normalize_obs(obs), self._normalize_action(action))
        next_obs, reward = (
            self.normalizer.denormalize_obs(output.obs),
            self.normalizer.denormalize_reward(output.reward),
        )
        return np.reshape(np.asarray(next_obs), np.shape(obs)), np.reshape(np.asarray(reward), np.shape(obs)[:-1])


def load_model(directory: RunDirectory, definition: RunDefinition, seed: int) -> Any:
    path = directory.get_seed_path(seed) / "model.npz"
    if not path.exists():
        return None
    trainer = definition.module.make_model_trainer(definition.config, definition.task)
    return jax.device_put(build_stored_model(trainer, storage.read_arrays(path)))


def load_run(
    path: str | os.PathLike, seed: int | None = None, algorithm_file: str | None = None, allow_code_change: bool = False
) -> LoadedRun:
    """Load one seed of a run directory, by default its first, as of the newest checkpoint.

    A copied algorithm is imported from `algorithm_file`, by default the file of its name in the working directory.
    """
    directory = RunDirectory(Path(path).expanduser())
    definition = load_definition(directory, algorithm_file, allow_code_change)
    config, checkpoints = definition.config, Checkpoints(directory.path / "checkpoint")
    seeds = range(config.seed, config.seed + config.num_seeds)
    seed = config.seed if seed is None else seed
    if seed not in seeds:
        raise UserError(f"{directory.path} has no seed {seed}. Its seeds are {', '.join(map(str, seeds))}.")
    carry = checkpoints.restore(Carry(add_seed_axis(definition.state_shapes, len(seeds)), None, None))
    if carry is None:
        raise UserError(f"{directory.path} has no checkpoint, from which the networks are read.")
    state = jax.tree.map(lambda x: jax.numpy.asarray(x[seeds.index(seed)]), carry.state)
    model = load_model(directory, definition, seed)
    if hasattr(definition.module, "get_current_model"):  # the algorithm goes on training it
        model = definition.module.get_current_model(state.agent, model)
    return LoadedRun(config, seed, checkpoints.step, definition.task, definition.normalizer, state, model)
