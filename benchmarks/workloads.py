"""Each workload of the benchmark, as our code and as each baseline does it, on the same random data."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from edge_of_reach.algorithms import bc, combo, cql, dr3, edac, mbpo_offline, mobile, mopo, morel, rambo, ravl, tandem
from edge_of_reach.benchmarks import jax_baselines, pixel_workloads, reference
from edge_of_reach.benchmarks.evaluation_workloads import make_evaluation
from edge_of_reach.benchmarks.implementations import Implementation, compile_workload
from edge_of_reach.common import (
    EnsembleDynamics,
    EnsembleTrainer,
    ModelConfig,
    Normalizer,
    RolloutContext,
    State,
    add_rollouts,
)
from edge_of_reach.common.dynamics_training import DataSplit, DynamicsTrainState
from edge_of_reach.envs import datasets, evaluation, make_env
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.ranges import PositiveInt
from edge_of_reach.training import make_rollout_context
from edge_of_reach.training.devices import jit
from edge_of_reach.training.formats import to_named_arrays
from edge_of_reach.training.policies import ActorRunner
from edge_of_reach.training.population import Population


@dataclasses.dataclass(frozen=True)
class Shape:
    obs_size: PositiveInt = 17  # Observation size.
    action_size: PositiveInt = 6  # Action size.
    batch_size: PositiveInt = 256  # Batch size of an update, and of a dynamics step.
    width: PositiveInt = 256  # Hidden layer size of the actor and critics.


TRAINER = EnsembleTrainer(ModelConfig())


def run_rollouts(module: Any, config: Any, state: State, context: RolloutContext, model: Any) -> tuple:
    """The first half of `module.epoch`."""
    key, rollout_key = jax.random.split(state.key)
    step_fn = partial(module.rollout_step, config, context, model)
    buffer, metrics = add_rollouts(
        rollout_key, context, state, step_fn, config.rollouts_per_epoch, config.rollout_length
    )
    return state._replace(buffer=buffer, key=key), metrics


def split_data(context: RolloutContext) -> DataSplit:
    assert context.data and context.has_next_obs is not None
    return TRAINER.prepare((context.data, context.has_next_obs), 0)


def make_untrained_model(split: DataSplit) -> EnsembleDynamics:
    params, bounds = jit(TRAINER.init)(split, jax.random.PRNGKey(0)).weights
    return EnsembleDynamics(params, bounds, split.scaler, TRAINER.make_network(bounds.shape[1]), TRAINER.config.elites)


class Benchmark:
    """Each public method returns one implementation: `ours`, or the baseline of that name."""

    def __init__(self, shape: Shape, effort: float, full: bool) -> None:
        self.shape, self.effort, self.full = shape, effort, full
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        rng, rows = np.random.default_rng(0), 100_000
        obs = rng.standard_normal((rows, shape.obs_size))
        arrays = {
            "observations": obs,
            "actions": rng.uniform(-1, 1, (rows, shape.action_size)),
            "rewards": rng.standard_normal(rows),
            "next_observations": obs + 0.1 * rng.standard_normal(obs.shape),
            "terminals": np.zeros(rows),
        }
        task, data = datasets.load_dataset("none", arrays)
        assert data
        self.data, self.context = data, make_rollout_context(task, data, Normalizer(), real_ratio=0.5)
        self.split = split_data(self.context)

    def update(self, module: Any, members: int, variant: str, seed_count: int = 1) -> Implementation:
        """Whole epochs without rollouts, so sampling and gathering the batches is counted."""
        size = members * self.shape.batch_size * self.shape.width**2 / 256**3
        copies = seed_count if variant == "ours" else 1
        count = 2 * max(1, round(self.effort * {"ours": 150, "jacrev": 15}.get(variant, 50) / size / copies))
        config, state = self._start(module, num_critics=members, real_ratio=1.0, updates_per_epoch=count)
        if variant in ("eager", "tuned"):
            agent = self._torch_agent(config, state, variant)
            return Implementation(
                lambda: self._torch_updates(agent, [(self._torch_data, config.batch_size)], count), count
            )
        if variant != "ours":
            critics = {"autodiff": jax_baselines.Autodiff, "jacrev": jax_baselines.Jacrev}[variant]
            state = state._replace(agent=state.agent.replace(critics=critics(state.agent.critics.trunk, members)))
        if seed_count == 1:
            return compile_workload(partial(module.epoch, config), state, self.context, None, count=count)
        population = Population([config, dataclasses.replace(config, eta=2 * config.eta)])

        def run_member_epoch(carry: tuple[State, jax.Array], context: RolloutContext) -> tuple:
            state, metrics = module.epoch(population.make_view({"eta": carry[1]}), carry[0], context, None)
            return (state, carry[1]), metrics

        carry = state, jax.numpy.float32(config.eta)
        return compile_workload(run_member_epoch, carry, self.context, count=count, seed_count=seed_count)

    def preset_update(self, module: Any, num_updates: int, variant: str) -> Implementation:
        """Whole epochs with few rollouts and no pretraining. RAMBO's has a model update for each update."""
        count, has_model = 4 * max(1, round(self.effort * num_updates / 4)), hasattr(module, "rollout_step")
        values = {"rollouts_per_epoch": 64, "rollout_length": 1, "pretrain_epochs": 0, "model_updates_per_epoch": count}
        settings: dict[str, Any] = {name: value for name, value in values.items() if hasattr(module.Config, name)}
        config, state = self._start(module, updates_per_epoch=count, **settings)
        model = (
            jit(morel.calibrate)(self.context, self._model) if module is morel else self._model if has_model else None
        )
        return compile_workload(partial(module.epoch, config), state, self.context, model, count=count)

    def rollouts(self, variant: str) -> Implementation:
        """One epoch's 50,000 one-step rollouts, into the buffer."""
        config, state = self._start(mbpo_offline, rollout_length=1)
        if variant == "eager":
            return Implementation(self._torch_rollouts(config, self._torch_agent(config, state, variant))[0], 1)
        return compile_workload(partial(run_rollouts, mbpo_offline, config), state, self.context, self._model, count=1)

    def dynamics(self, variant: str, seed_count: int = 1) -> Implementation:
        count = max(2, round(self.effort * 60 * 256 / self.shape.batch_size / (seed_count if variant == "ours" else 1)))
        index = np.random.default_rng(0).integers(
            len(self.data.transitions.obs), size=(count, 7, self.shape.batch_size)
        )

        def run_steps(carry: tuple[DynamicsTrainState, jax.Array], split: DataSplit) -> tuple:
            state, indices = carry  # the indices are in the carry so that each seed gathers its own batches
            state, _ = lax.scan(lambda state, index: (TRAINER.train_step(state, split, index), None), state, indices)
            return (state, indices), None

        if variant == "ours":
            carry = jit(TRAINER.init)(self.split, jax.random.PRNGKey(0)), jax.device_put(index)
            return compile_workload(run_steps, carry, self.split, count=count, seed_count=seed_count)
        model = self._torch_model()
        x, target = self._tensors(self.split.get_examples(jax.numpy.arange(len(self.data.transitions.obs)))[:2])
        return Implementation(lambda: [model.train_step(x[batch], target[batch]) for batch in index], count)

    def epoch(self, variant: str) -> Implementation:
        """A tenth of a walker2d-medium-expert epoch, or a whole one. The walker goes on after a fall.

        At another shape the policy is shown padded or truncated observations, so the simulator's work is the same.
        """
        from edge_of_reach.envs.physics import Simulator

        tenths, obs_size, action_size = 10 if self.full else 1, self.shape.obs_size, self.shape.action_size
        sizes = {"updates_per_epoch": 100 * tenths, "rollouts_per_epoch": 5000 * tenths}
        config, state = self._start(ravl, env="walker2d-medium-expert", **sizes)
        if variant == "eager":
            agent = self._torch_agent(config, state, variant)
            env = make_env("walker2d", terminate_when_unhealthy=False)
            roll_out, buffer = self._torch_rollouts(config, agent)
            real = int(config.real_ratio * config.batch_size)

            def step(action: np.ndarray) -> np.ndarray:
                return np.resize(env.step(np.resize(action, 6))[0], obs_size)

            def eager() -> None:
                roll_out()
                self._torch_updates(agent, [(self._torch_data, real), (buffer, config.batch_size - real)], 100 * tenths)
                for _ in range(tenths):
                    agent.run_episode(np.resize(env.reset(seed=0)[0], obs_size), step, 1000)

            return Implementation(eager, 1)

        policy = ActorRunner(state.agent, self.context.task, Normalizer()).export(
            jax.tree.map(np.array, state.agent.actor.params), 0
        )
        train = compile_workload(partial(ravl.epoch, config), state, self.context, self._model, count=1)
        simulator = Simulator("walker2d")

        def ours() -> None:
            # As in training, evaluation runs beside the epoch.
            with concurrent.futures.ThreadPoolExecutor(1) as device:
                pending, states = device.submit(train.run), simulator.reset(range(tenths))
                for _ in range(1000):
                    action = evaluation.compute_action(policy, simulator.observe(states)[:, np.arange(obs_size) % 17])
                    states = simulator.step(states, action[:, np.arange(6) % action_size])[0]
                pending.result()

        return train._replace(run=ours)

    def product(self, variant: str) -> Implementation:
        """One hidden layer of ten critics, which gives the arithmetic lower bound of the other workloads."""
        count, (rows, width) = 200, (self.shape.batch_size, self.shape.width)
        weights = jax.numpy.broadcast_to(jax.numpy.eye(width), (10, width, width))

        def layers(x: jax.Array, weights: jax.Array) -> tuple:
            return lax.scan(lambda x, _: (x @ weights, None), x, length=count, unroll=2)

        return compile_workload(layers, jax.numpy.ones((10, rows, width)), weights, count=count)

    def tandem(self, variant: str) -> Implementation:
        """Both agents' update with the game's step, at the default CartPole sizes. It has no baseline."""
        config = tandem.Config()
        state = jit(partial(tandem.init, config))(jax.random.PRNGKey(0))
        return compile_workload(partial(tandem.epoch, config), state, count=config.updates_per_epoch)

    def _start(self, module: Any, env: str = "none", **settings: Any) -> tuple[Any, State]:
        config = module.Config(env=env, batch_size=self.shape.batch_size, width=self.shape.width, **settings)
        return config, jit(partial(module.init, config, self.context.task))(jax.random.PRNGKey(0))

    @functools.cached_property
    def _model(self) -> EnsembleDynamics:
        return make_untrained_model(self.split)

    def _tensors(self, arrays: Any) -> list:
        import torch

        return [torch.tensor(np.asarray(x, np.float32), device=self.device) for x in arrays]

    @functools.cached_property
    def _torch_data(self) -> list:
        return self._tensors(self.data.transitions)

    def _torch_agent(self, config: Any, state: State, variant: str) -> Any:
        from edge_of_reach.benchmarks import torch_eager, torch_tuned

        return (torch_eager if variant == "eager" else torch_tuned).Agent(
            config, reference.get_weights(state.agent), self.device
        )

    def _torch_model(self) -> Any:
        from edge_of_reach.benchmarks import torch_eager

        model = self._model
        weights = {"members": model.member_params, "bounds": model.logvar_bounds}
        weights |= {"centre": model.scaler.input_mean, "scale": model.scaler.input_std}
        return torch_eager.Dynamics(jax.tree.map(np.array, to_named_arrays(weights)), model.num_elites, self.device)

    def _torch_updates(self, agent: Any, sources: list[tuple[list, int]], count: int) -> None:
        from edge_of_reach.benchmarks import torch_eager

        for _ in range(count):
            logs = agent.update(*torch_eager.sample_batch(sources))
        float(logs["critic_loss"])  # waits for the device

    def _torch_rollouts(self, config: Any, agent: Any) -> tuple[Callable[[], None], list]:
        import torch

        model, obs, count = self._torch_model(), self._torch_data[0], config.rollouts_per_epoch
        buffer = [column.new_zeros(count * config.rollout_length, *column.shape[1:]) for column in self._torch_data]

        def run() -> None:
            model.roll_out(agent, obs[torch.randint(len(obs), (count,))], config.rollout_length, buffer)
            float(buffer[2][0])  # waits for the device

        return run, buffer


class Workload(NamedTuple):
    make_implementation: Callable[[Benchmark, str], Implementation]
    baselines: tuple[str, ...] = ()


def make_update_workload(module: Any, num_critics: int, *baselines: str, seed_count: int = 1) -> Workload:
    return Workload(lambda benchmark, variant: benchmark.update(module, num_critics, variant, seed_count), baselines)


def make_preset_workload(module: Any, num_updates: int) -> Workload:
    return Workload(lambda benchmark, variant: benchmark.preset_update(module, num_updates, variant))


def make_pixel_workload(small: bool, num_critics: int) -> Workload:
    return Workload(
        lambda benchmark, variant: pixel_workloads.make_agent_step(small, num_critics, benchmark.effort, variant),
        ("reencode",),
    )


def make_evaluation_workload(task_name: str) -> Workload:
    return Workload(lambda benchmark, variant: make_evaluation(task_name, benchmark.effort, variant), ("physics",))


WORKLOADS = {
    "product": Workload(Benchmark.product),
    "ravl-10": make_update_workload(ravl, 10, "eager", "tuned", "jacrev", "autodiff"),
    "ravl-50": make_update_workload(ravl, 50, "eager", "tuned"),
    "ravl-10-x12": make_update_workload(ravl, 10, "eager", "tuned", seed_count=12),
    "mbpo": make_update_workload(mbpo_offline, 2, "eager"),
    "mopo": make_update_workload(mopo, 2, "eager"),
    "rollouts": Workload(Benchmark.rollouts, ("eager",)),
    "dynamics": Workload(Benchmark.dynamics, ("eager",)),
    "dynamics-x6": Workload(partial(Benchmark.dynamics, seed_count=6), ("eager",)),
    **{f"evaluation-{name}": make_evaluation_workload(name) for name in LOCOMOTION_SPECS},
    "epoch": Workload(Benchmark.epoch, ("eager",)),
    "pixels-5": make_pixel_workload(False, 5),
    "pixels-5-small": make_pixel_workload(True, 5),
    "pixels-1-small": make_pixel_workload(True, 1),
    "mobile": make_preset_workload(mobile, 20),
    "morel": make_preset_workload(morel, 200),
    "combo": make_preset_workload(combo, 12),
    "rambo": make_preset_workload(rambo, 40),
    "cql": make_preset_workload(cql, 12),
    "edac": make_preset_workload(edac, 32),
    "bc": make_preset_workload(bc, 1000),
    "dr3": make_update_workload(dr3, 2),
    "tandem": Workload(Benchmark.tandem),
}
