"""The error of a run's dynamics model against the simulator at each rollout step, under the run's own policy."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import tyro

from edge_of_reach.envs import evaluation, load_dataset
from edge_of_reach.envs.true_dynamics import find_known_states
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import tables
from edge_of_reach.experiments.loading import load_definition, load_model, load_run
from edge_of_reach.ranges import PositiveInt, Seed
from edge_of_reach.system import count_cores
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import validate_fields
from edge_of_reach.training.policy_files import read_policy
from edge_of_reach.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Options:
    run: tyro.conf.Positional[str]  # The directory of a run on a locomotion task. Its first seed is used.
    dataset: str | None = None  # Start from this file's states. By default, from the training data's.
    rollout_length: PositiveInt | None = None  # Steps per rollout. By default, the run's own k.
    rollouts: PositiveInt = 10_000  # Number of rollouts.
    seed: Seed = 0  # Seed of the initial states and all noise.
    algorithm_file: str | None = None  # For a run of a copied file: that file. By default, ./ALGORITHM.py.
    allow_code_change: bool = False  # Use that file although it has changed since training.


def measure_errors(options: Options) -> list[dict[str, int | float]]:
    """The policy acts in the model, and the simulator replays those actions, until either of them terminates."""
    from edge_of_reach.envs.physics import Simulator

    validate_fields(options)
    directory = RunDirectory(Path(options.run).expanduser())
    definition = load_definition(directory, options.algorithm_file, options.allow_code_change)
    config, normalizer = definition.config, definition.normalizer
    model = load_model(directory, definition, config.seed)
    if hasattr(definition.module, "get_current_model"):  # model.npz is only its initial fit
        model = load_run(directory.path, None, options.algorithm_file, options.allow_code_change).model
    if not hasattr(model, "sample"):
        raise UserError(f"{directory.get_seed_path(config.seed)} holds no dynamics model of state vectors.")
    task, data = load_dataset(config.env, options.dataset or config.dataset, states=True)
    _, known_states = find_known_states(task, data)
    assert task.locomotion_name and task.termination_fn
    print(f"Rollouts start from the {len(known_states):,} simulator states that are known.")
    policy = read_policy(directory.get_seed_path(config.seed) / "policy.npz", task)
    simulator, rng = Simulator(task.locomotion_name, count_cores()), np.random.default_rng(options.seed)
    sample = functools.partial(jax.jit(type(model).sample), model)

    state = known_states[rng.integers(len(known_states), size=options.rollouts)]
    initial_obs = obs = simulator.observe(state)
    running, rows = np.ones(options.rollouts, bool), []
    for step in range(1, (options.rollout_length or config.rollout_length) + 1):
        action = evaluation.compute_action(policy, obs, rng.standard_normal((len(obs), task.action_size)))
        output = jax.device_get(sample(jax.random.key(rng.integers(2**31)), normalizer.normalize_obs(obs), action))
        obs, model_reward = (normalizer.denormalize_obs(output.obs), normalizer.denormalize_reward(output.reward))
        state[running], true_reward = simulator.step(state[running], action[running])
        true_obs, model_obs = simulator.observe(state[running]), obs[running]
        true_terminal, model_terminal = task.termination_fn(true_obs), task.termination_fn(model_obs)
        rows.append(
            {
                "step": step,
                "rollouts": len(true_obs),
                "state error": float(np.mean((model_obs - true_obs) ** 2)),
                "with no change": float(np.mean((initial_obs[running] - true_obs) ** 2)),
                "reward error": float(np.mean((model_reward[running] - true_reward) ** 2)),
                "terminal in both": int(np.sum(true_terminal & model_terminal)),
                "simulator only": int(np.sum(true_terminal & ~model_terminal)),
                "model only": int(np.sum(~true_terminal & model_terminal)),
            }
        )
        running[running] = ~(true_terminal | model_terminal)
        if not running.any():
            break
    return rows


def main() -> None:
    with exit_on_user_error():
        rows = measure_errors(tyro.cli(Options, description=__doc__))
        print(
            tables.to_markdown(
                [{name: f"{x:.3g}" if isinstance(x, float) else x for name, x in row.items()} for row in rows]
            )
        )
        print("Errors are mean squared errors.")


if __name__ == "__main__":
    main()
