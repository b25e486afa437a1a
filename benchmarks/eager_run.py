"""Trains a RAVL run again in the eager PyTorch baseline, on the same data and model, to compare what they learn."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from edge_of_reach.algorithms import ravl
from edge_of_reach.benchmarks import reference
from edge_of_reach.envs import evaluation, load_dataset
from edge_of_reach.errors import UserError
from edge_of_reach.training import logger, storage
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import restore_config
from edge_of_reach.training.logs import make_progress_bar
from edge_of_reach.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Options:
    run: tyro.conf.Positional[str]  # A run of ravl.py with a model. Its first seed gives the initial weights.
    out: str  # A new run directory, which `report` reads. It cannot be resumed.
    epochs: int | None = None  # By default, as many as the run has.


def repeat_run(options: Options) -> None:
    import torch

    from edge_of_reach.benchmarks import torch_eager

    original, directory = (RunDirectory(Path(name).expanduser()) for name in (options.run, options.out))
    record = original.read_record()
    settings = record["settings"]
    model_path = original.get_seed_path(seed := settings["seed"]) / "model.npz"
    if record["algorithm"] != "ravl" or not model_path.exists():
        raise UserError(f"{original.path} is not a run of ravl.py with a fitted model.")
    if directory.path.exists():
        raise UserError(f"{directory.path} exists. Choose another --out.")
    overrides: dict[str, Any] = {"epochs": options.epochs or settings["epochs"], "num_seeds": 1, "run_dir": options.out}
    config = restore_config(ravl.Config, record["settings"] | overrides)
    if config.normalize:
        raise UserError(f"{original.path} uses --normalize, which the PyTorch baseline does not implement.")
    (task, data), arrays = (
        load_dataset(config.env, config.dataset, config.termination),
        storage.read_arrays(model_path),
    )
    assert data and task.termination_fn
    if data.sha256 != record["data"]["sha256"]:
        raise UserError(f"{data.source} no longer holds the transitions that {original.path} trained on.")
    directory.write_record(
        record | {"algorithm": "ravl_eager"} | {key: record[key] | overrides for key in ("settings", "changed")}
    )
    directory.get_seed_path(seed).mkdir()

    torch.manual_seed(seed)
    start = jax.jit(functools.partial(ravl.init, config, task))(jax.random.PRNGKey(seed))
    agent = torch_eager.Agent(config, reference.get_weights(start.agent))
    model = torch_eager.Dynamics(arrays, int(arrays["elites"]))
    columns = [torch.tensor(np.float32(column)) for column in data.transitions]
    real = int(config.real_ratio * config.batch_size)
    buffer = [column[:0] for column in columns]
    capacity = config.retain_epochs * config.rollouts_per_epoch * config.rollout_length

    with make_progress_bar("ravl_eager", 0, config.epochs) as bar:
        for epoch in range(1, config.epochs + 1):
            steps = generate_rollouts(config, task.termination_fn, model, agent, columns)
            buffer = [torch.cat(parts)[-capacity:] for parts in zip(buffer, steps, strict=True)]
            sample_batch = functools.partial(
                torch_eager.sample_batch, [(columns, real), (buffer, config.batch_size - real)]
            )
            logs = [agent.update(*sample_batch()) for _ in range(config.updates_per_epoch)]
            line: dict[str, Any] = {"epoch": epoch, "update": epoch * config.updates_per_epoch}
            line |= {name: np.mean([log[name] for log in logs]) for name in ("critic_loss", "alpha")}
            # The baseline logs Q at the actor's action, and ravl.py at the batch's.
            line["q_mean"] = np.mean([agent.q(agent.critic, *sample_batch()[:2]).mean().item() for _ in range(20)])
            if task.has_simulator and (epoch % config.eval_every == 0 or epoch == config.epochs):
                policy = get_policy_arrays(agent.actor) | {"depth": np.array(config.depth)}
                policy |= {"action_low": np.array(task.action_low), "action_high": np.array(task.action_high)}
                line |= evaluation.evaluate_policy(
                    task, config.eval_episodes, evaluation.make_mean_policy(policy), seed, epoch
                )
            directory.append_metrics(seed, line)
            for optimizer in (agent.actor_adam, agent.critic_adam) if epoch == config.slow_from_epoch else ():
                optimizer.param_groups[0]["lr"] /= 10
            bar.update()
    final = {name: line.get(name) for name in ("epoch", "update", "eval_return", "eval_score")}
    storage.write_json(directory.get_seed_path(seed) / "result.json", {"seed": seed, "status": "finished"} | final)
    logger.info(f"Compare the two with: edge-of-reach report {original.path} {directory.path}")


def generate_rollouts(config: ravl.Config, termination_fn: Any, model: Any, agent: Any, columns: list) -> list:
    """One epoch's transitions, up to and including each rollout's terminal step."""
    import torch

    count, length = config.rollouts_per_epoch, config.rollout_length
    steps = [column.new_zeros(count * length, *column.shape[1:]) for column in columns]
    model.roll_out(agent, columns[0][torch.randint(len(columns[0]), (count,))], length, steps)
    steps[4] = torch.tensor(np.float32(termination_fn(steps[3].numpy())))
    ends = steps[4].reshape(length, count)
    return [column[(ends.cumsum(0) == ends).ravel()] for column in steps]


def get_policy_arrays(actor: dict[str, Any]) -> dict[str, np.ndarray]:
    """The baseline's actor under the names of policy.npz: `0/w` is `w0`, and `mean/b` is `b_mean`."""
    names = {name: name.split("/") for name in actor}
    return {
        part + "_" * (not layer.isdigit()) + layer: actor[name].detach().numpy()
        for name, (layer, part) in names.items()
    }


def main() -> None:
    with exit_on_user_error():
        repeat_run(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    main()
