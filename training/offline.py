"""Sets up an offline actor-critic's run on state vectors, and refuses what cannot work before compiling."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from edge_of_reach.common import EnsembleTrainer, ModelTrainer, Normalizer, RolloutContext
from edge_of_reach.envs import Dataset, Task
from edge_of_reach.envs.true_dynamics import find_known_states
from edge_of_reach.errors import UserError
from edge_of_reach.system import require_memory
from edge_of_reach.training.config import RunConfig
from edge_of_reach.training.devices import jit
from edge_of_reach.training.logs import logger
from edge_of_reach.training.model_cache import ModelCache
from edge_of_reach.training.policies import ActorRunner, PolicyAdapter
from edge_of_reach.training.program import KEY_SHAPE
from edge_of_reach.training.run import Run, describe_task


def make_rollout_context(
    task: Task, data: Dataset | None, normalizer: Normalizer, real_ratio: float, true_dynamics: bool = False
) -> RolloutContext:
    """Normalize the data and move it to the device. With `true_dynamics`, rollouts use the simulator."""
    if data is None:
        if real_ratio == 1:
            raise UserError(
                f"This run trains on real transitions alone, so it requires --dataset when --env={task.name}."
            )
        if real_ratio > 0:
            raise UserError(f"--real-ratio={real_ratio} requires --dataset when --env={task.name}.")
        return RolloutContext(task, None, None, normalizer, jnp.asarray(normalizer.normalize_reward(1.0)))
    transitions = normalizer.normalize_transitions(data.transitions)
    arrays = jax.device_put((transitions, data.has_next_obs, normalizer, transitions.reward.max()))
    context = RolloutContext(task, *arrays)
    if transitions is data.transitions and jax.default_backend() == "cpu":
        # Replace the host's copy by views of the device's, so that the data is held once.
        object.__setattr__(data, "transitions", transitions := jax.tree.map(np.asarray, context.data))
    if real_ratio == 1:
        return context
    check_termination_fn(task)
    if task.point:
        return context
    if not true_dynamics:
        if data.has_next_obs.sum() < 2:
            raise UserError(f"{data.source} has fewer than two transitions with a next state, too few to fit a model.")
        return context.replace(needs_model=True)
    indices, states = find_known_states(task, data)
    logger.info(
        f"Rollouts start from the {len(indices):,} of {len(transitions.obs):,} transitions "
        "whose simulator state is known, with no clipped velocity."
    )
    return context.replace(start_indices=jnp.asarray(indices), start_states=jnp.asarray(states.view(np.uint32)))


def check_termination_fn(task: Task) -> None:
    termination_fn = task.termination_fn
    if termination_fn is None:
        raise UserError(
            f"The data has terminal transitions, and {task.name} has no termination function for rollouts.\n"
            "Pass --termination file.py:function, or --termination never to roll out through them."
        )
    try:
        jax.eval_shape(lambda obs: jnp.reshape(termination_fn(obs), 3), np.zeros((3, task.obs_size), np.float32))
    except Exception as error:  # the user's own function
        raise UserError(
            f"--termination must map JAX arrays [B, {task.obs_size}] to flags [B], with operators or "
            f"jax.numpy and no `if`: {str(error).splitlines()[0]}"
        ) from error


def open_actor_critic_run(
    config: RunConfig,
    algorithm_file: str,
    init: Callable[[Any, Task, Array], Any],
    context: RolloutContext,
    data: Dataset | None,
) -> Run:
    """The `Run` of an algorithm whose state has an `agent`."""
    task, normalizer = context.task, jax.device_get(context.normalizer)
    samples_per_epoch = config.num_seeds * config.updates_per_epoch * getattr(config, "batch_size", 1)
    remedy = "Use fewer --updates-per-epoch, and more --epochs."
    require_memory(4 * samples_per_epoch * (2 * task.action_size + 1), "Sampling an epoch's batches", remedy)

    def init_state(config: RunConfig, key: Array) -> Any:
        return init(config, task, key)

    def make_policy(config: RunConfig) -> PolicyAdapter:
        runner = ActorRunner(jax.eval_shape(functools.partial(init_state, config), KEY_SHAPE).agent, task, normalizer)
        evaluate = functools.partial(runner.evaluate, config.eval_episodes) if task.has_simulator else None
        return PolicyAdapter(lambda state: state.agent.actor.params, runner.export, evaluate)

    return Run(
        config,
        algorithm_file,
        init_state,
        make_policy,
        data,
        {"task": describe_task(task), "normalizer": normalizer._asdict()},
    )


def map_seeds(function: Callable[[Any, Any], Any], shared: Any, per_seed: Any) -> Any:
    """`function(shared, value)` for each seed's value in turn, jitted. None stays None."""
    return per_seed and jit(lambda shared, values: jax.lax.map(functools.partial(function, shared), values))(
        shared, per_seed
    )


def fit_dynamics_models(run: Run, trainer: ModelTrainer, context: RolloutContext) -> Any:
    """All seeds' models, stacked on the host, or None if rollouts need none."""
    if not context.needs_model or not run.pending_members:
        return None
    if jax.default_backend() == "cpu" and isinstance(trainer, EnsembleTrainer) and trainer.expected_epochs > 20:
        logger.info(
            f"A fit takes at least {trainer.expected_epochs} epochs. On a CPU, --model.max-epochs 20 is faster."
        )
    models = ModelCache(run, trainer, (context.data, context.has_next_obs)).load_models()
    return jax.tree.map(lambda *leaves: np.stack(leaves), *models)
