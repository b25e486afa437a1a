"""Real frames above a world model's open-loop predictions, and its errors on any episodes."""

import dataclasses
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array, lax

from edge_of_reach.dreamer import WorldModel
from edge_of_reach.dreamer.world_model import preprocess_image
from edge_of_reach.envs import episodes
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.training import storage
from edge_of_reach.training.config import validate_fields
from edge_of_reach.training.run_directory import RunDirectory
from edge_of_reach.training.run_identity import get_data_label

NUM_PLOTTED = 3  # sequences in the figure


@dataclasses.dataclass(frozen=True)
class Options:
    run: tyro.conf.Positional[str]  # The run directory of ravl_pixels.py. Its first seed's model is used.
    dataset: str | None = None  # Episodes to test on: a directory or one file. By default, the training data.
    context: int = 5  # Frames that the model observes, before it has only the actions.
    out: str = "figures"  # Output directory of the figure and its numbers.


@partial(jax.jit, static_argnums=1)
def predict_sequence(model: WorldModel, context: int, key: Array, image: Array, action: Array) -> tuple[Array, Array]:
    """Images [2, T, 64, 64, 3] and rewards [2, T] for one sequence: given all frames, and given only the context."""
    observe_key, key = jax.random.split(key)
    posterior_states, _ = model.observe(observe_key, action[:, None], model.embed(image[:, None]))

    def step(state: Array, inputs: tuple) -> tuple[Array, Array]:
        return (model.imagine_step(inputs[0], state, inputs[1]),) * 2

    future_actions = action[context:, None]
    _, imagined = lax.scan(
        step, posterior_states[context - 1], (jax.random.split(key, len(future_actions)), future_actions)
    )
    states = jnp.stack([posterior_states, jnp.concatenate([posterior_states[:context], imagined])])[:, :, 0]
    return model.decode(states), model.predict_reward(states)


def create_figure(options: Options) -> None:
    validate_fields(options)
    directory = RunDirectory(Path(options.run).expanduser())
    record = directory.read_record()
    settings = record["settings"]
    if "model.sequence_length" not in settings:
        raise UserError(f"{directory.path} is a run of {record['algorithm']}, which has no world model.")
    if options.context >= (length := settings["model.sequence_length"]):
        raise UserError(f"--context must be below the run's sequence length, {length}.")
    arrays = storage.read_arrays(directory.get_seed_path(settings["seed"]) / "model.npz")
    model = jax.device_put(WorldModel.from_arrays(arrays))
    training_source = record["data"]["source"] if settings["dataset"] else None
    data = episodes.load_episodes(settings["env"], options.dataset or training_source)
    if data.action.shape[1] != model.action_size:
        raise UserError(f"{data.source} has {data.action.shape[1]} actions, and the model {model.action_size}.")

    starts, errors, strips = data.get_sequence_starts(length, stride=length), [], []
    plotted_starts = starts[np.linspace(0, len(starts) - 1, NUM_PLOTTED + 2)[1:-1].astype(int)]
    for start in starts:
        image, action, reward = (x[start : start + length] for x in (data.image, data.action, data.reward))
        images, rewards = map(
            np.asarray, predict_sequence(model, options.context, jax.random.PRNGKey(start), image, action)
        )
        predictions = {
            "mean of the training data": (preprocess_image(arrays["mean_image"]), arrays["mean_reward"], 0),
            "reconstruction": (images[0], rewards[0], 0),
            "open loop": (images[1], rewards[1], options.context),
        }
        errors.append(
            [
                [np.mean((x - preprocess_image(image))[first:] ** 2), np.mean((r - reward)[first:] ** 2)]
                for x, r, first in predictions.values()
            ]
        )
        if start in plotted_starts:
            columns = np.unique(np.linspace(0, length - 1, 12).astype(int))
            pair = np.stack([image / 255, (images[1] + 0.5).clip(0, 1)])[:, columns]
            strips.append(np.block([[[frame] for frame in row] for row in pair]))

    figure, panels = plotting.make_figure(len(strips), 1, (9, 1.75), sharex=True)
    for strip, axes in zip(strips, panels.flat, strict=True):
        axes.imshow(strip)
        axes.axvline(64 * np.sum(columns < options.context) - 0.5, color="white")
        axes.set(yticks=[32, 96], yticklabels=["real", "model"], xticks=64 * np.arange(len(columns)) + 32)
        axes.set_xticklabels(columns)
    figure.supxlabel("frame. Right of the white line, the model has only the actions", fontsize=9)
    squared_errors = {
        name: {"image": image, "reward": reward}
        for name, (image, reward) in zip(predictions, np.mean(errors, axis=0), strict=True)
    }
    for name, error in squared_errors.items():
        print("{}: squared error {image:.3g} on pixels, {reward:.3g} on rewards".format(name, **error))
    description = {"trained_on": get_data_label(record), "seed": settings["seed"], "changed": record["changed"]}
    description["changed"].pop("dataset", None)
    tested = {"name": data.name, "rows": len(data.image), "sha256": data.sha256}
    plotting.save_outputs(
        options.out, "open_loop", {"model": description, "tested_on": tested, "squared_error": squared_errors}, figure
    )


def main() -> None:
    run_figure_cli(Options, create_figure, __doc__)


if __name__ == "__main__":
    main()
