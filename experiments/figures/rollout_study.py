"""Model rollouts of a trained agent on locomotion datasets, which Table 2 and Figure 6 share."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from edge_of_reach import load_run, results
from edge_of_reach.common import Agent, EnsembleDynamics, roll_out
from edge_of_reach.envs import load_dataset
from edge_of_reach.envs.datasets import Transitions
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.envs.tasks import Task, split_env_name
from edge_of_reach.errors import UserError
from edge_of_reach.experiments.figures.experiment import Experiment
from edge_of_reach.training import make_rollout_context
from edge_of_reach.training.run_identity import get_data_label


@dataclasses.dataclass(frozen=True)
class Options:
    # D4RL names.
    envs: tuple[str, ...] = ("halfcheetah-medium", "hopper-medium-replay", "walker2d-medium-expert")
    datasets: tuple[str, ...] = ()  # Files to train on instead, one for each name or existing run.
    epochs: tuple[int, ...] = ()  # Epochs of the agent, one for each name. By default, its presets.
    model_epochs: int = 2000  # Maximum number of epochs of the dynamics model.
    rollouts: int = 5000  # Number of rollouts.
    seed: int = 0  # Seed of the run and of the rollouts.
    runs: str = "runs"  # Parent directory of the runs, which are reused if they exist.
    out: str = "figures"  # Output directory of the figure and its numbers.
    from_runs: tuple[str, ...] = ()  # Measure these existing run directories, and train nothing.


class Study(NamedTuple):
    label: str
    description: dict[str, Any]
    published: dict[str, str]  # the paper's values for the same task, whichever dataset type it used
    task: Task
    agent: Agent
    model: EnsembleDynamics
    transitions: Transitions


def train_runs(module: Any, options: Options) -> Iterator[Experiment]:
    count = len(options.envs)
    if {len(options.datasets), len(options.epochs)} - {0, count}:
        raise UserError(f"--datasets and --epochs each need one value for each of the {count} --envs.")
    if any(split_env_name(env)[0] not in LOCOMOTION_SPECS for env in options.envs):
        raise UserError(f"--envs takes D4RL names of {', '.join(LOCOMOTION_SPECS)}.")
    for index, env in enumerate(options.envs):
        given = {
            name: values[index]
            for name, values in (("dataset", options.datasets), ("epochs", options.epochs))
            if values
        }
        shared = dict(env=env, seed=options.seed, model={"max_epochs": options.model_epochs})
        yield Experiment.create(module, options.runs, **shared, **given).train()


def load_runs(module: Any, options: Options) -> Iterator[Experiment]:
    if len(options.datasets) not in (0, len(options.from_runs)):
        raise UserError(f"--datasets needs one file for each of the {len(options.from_runs)} --from-runs.")
    for run_directory, dataset in itertools.zip_longest(options.from_runs, options.datasets):
        run = Experiment.load(run_directory, [module])
        if (
            split_env_name(run.config.env)[0] not in LOCOMOTION_SPECS
            or not (run.directory.get_seed_path(run.config.seed) / "model.npz").exists()
        ):
            raise UserError(f"{run_directory} has no dynamics model of {', '.join(LOCOMOTION_SPECS)}.")
        if not run.directory.read_result(run.config.seed, run.config.epochs):
            raise UserError(f"{run_directory} is unfinished. Resume it first.")
        yield Experiment(module, dataclasses.replace(run.config, dataset=dataset or run.config.dataset))


def sample_rollouts(module: Any, options: Options) -> Iterator[Study]:
    """One study for each run, of its first seed."""
    for experiment in (load_runs if options.from_runs else train_runs)(module, options):
        config, record = experiment.config, experiment.directory.read_record()
        task, data = load_dataset(config.env, config.dataset)
        if not data or data.sha256 != record["data"]["sha256"]:
            raise UserError(
                f"{config.dataset or config.env} is not the dataset that {config.run_dir} trained on. "
                "Pass that one with --datasets."
            )
        run = load_run(config.run_dir)
        if config.normalize or run.epoch != config.epochs:
            raise UserError(
                f"{config.run_dir} must be a run without --normalize whose checkpoint is at epoch {config.epochs}."
            )
        context = make_rollout_context(task, data, run.normalizer, config.real_ratio)
        step_fn, key = partial(module.rollout_step, config, context, run.model), jax.random.key(options.seed)
        steps, mask, _ = roll_out(key, context, run.agent, step_fn, options.rollouts, config.rollout_length)
        transitions = Transitions(*(np.asarray(column)[np.asarray(mask)] for column in steps))
        [published] = [row for row in results.published("rollouts") if split_env_name(row["dataset"])[0] == task.name]
        yield Study(get_data_label(record), experiment.describe(), published, task, run.agent, run.model, transitions)
