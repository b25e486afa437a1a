"""Fits the models of several seeds as one program, each with its own checkpoints and early stopping."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from edge_of_reach.common import ModelEpoch, ModelTrainer
from edge_of_reach.errors import UserError
from edge_of_reach.training import storage
from edge_of_reach.training.checkpoints import CheckpointGroup, Checkpoints
from edge_of_reach.training.devices import InsufficientMemory, SeedSharding, count_fitting_copies, jit
from edge_of_reach.training.logs import make_progress_bar
from edge_of_reach.training.loop import catch_stop_signals, run_training_loop
from edge_of_reach.training.program import KEY_SHAPE

METRIC_PREFIX = "metrics-"
MEMORY_REMEDY = "Use a smaller model, or lower --model.batch-size."


def fit_models(trainer: ModelTrainer, data: Any, paths: dict[int, Path], checkpoint_seconds: float) -> None:
    """Write each seed's model to its path. When one stops, the others go on in a smaller program."""
    inputs = {seed: trainer.prepare(data, seed) for seed in paths}
    shapes = jax.eval_shape(trainer.init, next(iter(inputs.values())), KEY_SHAPE)
    max_seeds = count_fitting_copies(shapes, 1, "The model with its optimizer", MEMORY_REMEDY)
    max_seeds = max_seeds if trainer.supports_vmap else min(max_seeds, jax.local_device_count())
    while seeds := [seed for seed, path in paths.items() if not path.exists()][:max_seeds]:
        seeds = [seed for seed in seeds if get_shapes(inputs[seed]) == get_shapes(inputs[seeds[0]])]
        try:
            fit_until_one_stops(trainer, {seed: inputs[seed] for seed in seeds}, paths, checkpoint_seconds)
        except InsufficientMemory:
            if len(seeds) == 1:
                raise
            max_seeds = len(seeds) // 2


def get_shapes(tree: Any) -> tuple[Any, list]:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def split_shared_leaves(trees: list[Any]) -> tuple[list, list]:
    """The leaves that all `trees` share, and the others stacked. Each list has None in the other's positions."""
    shared, stacked = [], []
    for first, *others in zip(*map(jax.tree.leaves, trees), strict=True):
        is_shared = all(other is first or np.array_equal(other, first) for other in others)
        shared.append(first if is_shared else None)
        stacked.append(None if is_shared else np.stack([first, *others]))
    return shared, stacked


def fit_until_one_stops(
    trainer: ModelTrainer, inputs: dict[int, Any], paths: dict[int, Path], checkpoint_seconds: float
) -> None:
    seeds, sharding = list(inputs), SeedSharding(len(inputs))
    shapes, init = jax.eval_shape(trainer.init, inputs[seeds[0]], KEY_SHAPE), jit(trainer.init)
    checkpoints, states = [Checkpoints(paths[seed].with_suffix(".fitting"), checkpoint_seconds) for seed in seeds], []
    for seed, seed_checkpoints in zip(seeds, checkpoints, strict=True):
        restored = seed_checkpoints.restore(shapes)
        states.append(jax.tree.leaves(init(inputs[seed], jax.random.PRNGKey(seed)) if restored is None else restored))
    start_steps, (shared, per_seed) = [part.step for part in checkpoints], split_shared_leaves(list(inputs.values()))
    arguments = (
        sharding.shard([np.stack(leaves) for leaves in zip(*states, strict=True)]),
        sharding.replicate(shared),
        sharding.shard(per_seed),
    )

    def train_epoch(leaves: list, shared: list, per_seed: list) -> tuple[list, ModelEpoch]:
        input_leaves = [own if common is None else common for common, own in zip(shared, per_seed, strict=True)]
        seed_inputs = jax.tree.unflatten(jax.tree.structure(inputs[seeds[0]]), input_leaves)
        state, output = trainer.train_epoch(jax.tree.unflatten(jax.tree.structure(shapes), leaves), seed_inputs)
        return jax.tree.map(jax.numpy.asarray, (jax.tree.leaves(state), output))

    def report(step: int, output: ModelEpoch, seconds: float) -> None:
        progress_bar.total = max(progress_bar.total, max(start_steps) + step)
        progress_bar.set_postfix(
            {name: f"{values.mean():.4g}" for name, values in output.metrics.items()}, refresh=False
        )
        progress_bar.update()
        for index in np.flatnonzero(output.done):
            seed, seed_output = seeds[index], jax.tree.map(lambda x, index=index: np.asarray(x[index]), output)
            metrics = seed_output.metrics | jax.device_get(jit(trainer.evaluate)(seed_output.weights, inputs[seed]))
            write_model(paths[seed], start_steps[index] + step, seed_output.weights, metrics)

    program = sharding.compile_checked(train_epoch, arguments, "An epoch of the model", MEMORY_REMEDY)
    with (
        make_progress_bar(
            f"model {', '.join(map(str, seeds))}", max(start_steps), trainer.expected_epochs
        ) as progress_bar,
        catch_stop_signals() as stop_requests,
    ):
        run_training_loop(
            lambda leaves: program(leaves, *arguments[1:]),
            arguments[0],
            CheckpointGroup(checkpoints, range(len(seeds)), jax.tree.structure(shapes)),
            stop_requests,
            copy_to_host=sharding.copy_to_host,
            is_last=lambda _, output: bool(output.done.any()),
            report=report,
        )


def write_model(path: Path, epochs: int, weights: dict[str, Any], metrics: dict[str, Any]) -> None:
    if not np.isfinite(list(metrics.values())).all():
        raise UserError("The model's loss is not finite. Lower --model.learning-rate, or rescale the data.")
    for names, array in flatten_dict(weights).items():
        if not isinstance(array, np.ndarray) or any("-" in name for name in names):
            raise UserError(f"A model's weights must be nested dicts of arrays, with no '-' in a key: {names}.")
    arrays = flatten_dict(weights, sep="-") | {METRIC_PREFIX + name: value for name, value in metrics.items()}
    storage.write_arrays(path, arrays | {"epochs": epochs, "cache_key": path.stem})
