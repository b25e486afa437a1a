"""The pixel agent's step on embeddings that were computed once, and one that encodes its images anew."""

from functools import partial

import jax
import numpy as np
from flax import struct
from jax import Array

from edge_of_reach.algorithms import ravl_pixels
from edge_of_reach.benchmarks.implementations import Implementation, compile_workload
from edge_of_reach.dreamer import Frames, FrozenModel, WorldModel
from edge_of_reach.dreamer.offline import embed_images
from edge_of_reach.dreamer.world_model import make_world_model
from edge_of_reach.envs import Task
from edge_of_reach.training.devices import jit

TASK = Task("none", 64 * 64 * 3, (-1.0,) * 6, (1.0,) * 6)


class Reencoded(struct.PyTreeNode):
    """Replaces the embeddings, and runs the encoder on every batch, as V-D4RL's code does."""

    model: WorldModel
    image: Array

    def __getitem__(self, index: Array) -> Array:
        return self.model.embed(self.image[index])


def make_agent_step(small: bool, num_critics: int, effort: float, variant: str) -> Implementation:
    """On random frames. At the paper's sizes a CPU takes an eighth of the batch, to save time."""
    overrides: dict = {"batch_size": 8} if not small and jax.default_backend() == "cpu" else {}
    count = max(1, round(effort * (20 if small else 0.5)))
    sizes: dict = dict(small=small, num_critics=num_critics, updates_per_epoch=count) | overrides
    config = ravl_pixels.Config(env="walker-walk-medium", **sizes)
    rng, num_frames, key = np.random.default_rng(0), 512, jax.random.PRNGKey(0)
    image = jax.device_put(rng.integers(256, size=(num_frames, 64, 64, 3), dtype=np.uint8))
    steps = (
        rng.uniform(-1, 1, (num_frames, 6)),
        rng.random(num_frames),
        np.arange(num_frames - config.model.sequence_length),
    )
    model = jit(partial(make_world_model, config.model, TASK.action_size))(key)
    frozen = FrozenModel._make(
        [model, jit(embed_images)(model, image) if variant == "ours" else Reencoded(model, image)]
    )
    state, frames = jit(partial(ravl_pixels.init, config, TASK))(key), Frames(*jax.device_put((None, *steps)))
    return compile_workload(partial(ravl_pixels.epoch, config), state, frames, frozen, count=count)
