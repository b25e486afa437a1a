"""Sets up an offline run on images: loads the episodes, fits each seed's world model, and embeds the images."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from edge_of_reach.common import ModelTrainer, Params
from edge_of_reach.dreamer import policy
from edge_of_reach.dreamer.layers import apply_actor
from edge_of_reach.dreamer.world_model import WorldModel
from edge_of_reach.dreamer.world_model_training import Frames
from edge_of_reach.envs import Task, episodes, pixel_tasks
from edge_of_reach.envs.episodes import Episodes, Source
from edge_of_reach.errors import UserError
from edge_of_reach.training import PolicyAdapter, Run, RunConfig, formats, logger, storage
from edge_of_reach.training.devices import jit
from edge_of_reach.training.model_cache import ModelCache
from edge_of_reach.training.policies import CUSTOM_ACTOR_KEY
from edge_of_reach.training.program import KEY_SHAPE
from edge_of_reach.training.run import describe_task
from edge_of_reach.training.run_directory import RunDirectory
from edge_of_reach.training.run_identity import get_run_directory


class FrozenModel(NamedTuple):
    """One seed's world model, and its embedding of every image."""

    model: WorldModel
    embeddings: Array  # [N, hidden]

    def sample_initial_states(self, key: Array, frames: Frames, batch_size: int, sequence_length: int) -> Array:
        """The posterior states [sequence_length × batch_size, S] along sequences of the data."""
        index_key, key = jax.random.split(key)
        index = frames.sample_indices(index_key, batch_size, sequence_length)
        return self.model.observe(key, frames.action[index], self.embeddings[index])[0].reshape(index.size, -1)


def load_frames(env: str, source: Source | None, sequence_length: int) -> tuple[Task, Frames, Episodes]:
    """Load episodes on the host. The simulator is checked first, since that is fast."""
    task_name = None if env == "none" else pixel_tasks.get_task_name(env)
    expected_size = task_name and pixel_tasks.get_action_size(task_name)
    data = episodes.load_episodes(env, source)
    action_size = data.action.shape[1]
    if expected_size and expected_size != action_size:
        raise UserError(
            f"{data.source} has {action_size} actions, and {task_name} has {expected_size}. Name the data's task "
            "with --env, or use --env none."
        )
    task = Task(task_name or "none", math.prod(pixel_tasks.IMAGE_SHAPE), (-1.0,) * action_size, (1.0,) * action_size)
    return (task, Frames._make([data.image, data.action, data.reward, data.get_sequence_starts(sequence_length)]), data)


def open_pixel_run(
    config: RunConfig, algorithm_file: str, init: Callable[[Any, Task, Array], Any], task: Task, data: Episodes
) -> Run:
    """The `Run` of an algorithm whose state has an `actor`, with `apply_fn(params, state)` giving a distribution."""

    def init_state(config: RunConfig, key: Array) -> Any:
        return init(config, task, key)

    def make_policy(config: RunConfig) -> PolicyAdapter:
        actor_fn = jax.eval_shape(functools.partial(init_state, config), KEY_SHAPE).actor.apply_fn
        directory = RunDirectory(get_run_directory(algorithm_file, config))

        @functools.cache
        def read_inference_arrays(seed: int) -> dict[str, np.ndarray]:
            arrays = storage.read_arrays(directory.get_seed_path(seed) / "model.npz")
            return {name: array for name, array in arrays.items() if name.startswith(policy.INFERENCE_COMPONENTS)}

        def export(params: Params, seed: int) -> dict[str, np.ndarray]:
            marker = {} if actor_fn is apply_actor else {CUSTOM_ACTOR_KEY: np.array(True)}
            return formats.to_named_arrays(params) | read_inference_arrays(seed) | marker

        def evaluate(params: Params, seed: int, epoch: int) -> dict[str, float]:
            return policy.evaluate_policy(task.name, config.eval_episodes, export(params, seed), actor_fn, seed, epoch)

        return PolicyAdapter(
            lambda state: {"actor": state.actor.params}, export, None if task.name == "none" else evaluate
        )

    return Run(config, algorithm_file, init_state, make_policy, data, {"task": describe_task(task)})


def embed_images(model: WorldModel, image: Array) -> Array:
    return lax.map(lambda index: model.embed(image[index]), jnp.arange(len(image)), batch_size=64)


def fit_world_models(run: Run, trainer: ModelTrainer, frames: Frames) -> FrozenModel | None:
    """All seeds' models and embeddings, stacked on the host. The agent then needs no images."""
    if not run.pending_members:
        return None
    if jax.default_backend() == "cpu" and trainer.expected_epochs > 20:
        logger.info("At the paper's sizes, fitting the world model needs a GPU. On a CPU, use --small.")
    frames, embed, frozen_models = jax.device_put(frames), jit(embed_images), []
    for model in ModelCache(run, trainer, frames).load_models():
        frozen_models.append(FrozenModel(model._replace(encoder=None, decoder=None), embed(model, frames.image)))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *frozen_models)
