"""Trains any pure `epoch` function for all seeds at once, and for all members of a population."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from edge_of_reach.envs import Task
from edge_of_reach.errors import UserError
from edge_of_reach.training import run_identity
from edge_of_reach.training.checkpoints import CheckpointGroup
from edge_of_reach.training.config import RunConfig
from edge_of_reach.training.devices import InsufficientMemory, SeedSharding, configure_process, count_fitting_copies
from edge_of_reach.training.logs import format_config, logger, make_progress_bar
from edge_of_reach.training.loop import catch_stop_signals, run_training_loop
from edge_of_reach.training.member import Member
from edge_of_reach.training.policies import PolicyAdapter
from edge_of_reach.training.population import MEMBER_FIELDS, NotBatchable, Population
from edge_of_reach.training.program import Program
from edge_of_reach.training.recorder import EvaluationPool, Recorder, get_scores
from edge_of_reach.training.run_directory import Result, RunDirectory

MEMORY_REMEDY = "Use fewer rollouts, critics or seeds, or smaller networks."


def describe_task(task: Task) -> dict[str, Any]:
    """What config.json stores of a task: enough to rebuild the networks without the dataset or the simulator."""
    return {name: getattr(task, name) for name in ("name", "obs_size", "action_low", "action_high")}


def add_seed_axis(shapes: Any, num_seeds: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((num_seeds, *x.shape), x.dtype), shapes)


@dataclasses.dataclass
class Run:
    """A context manager that locks the run directory, and checks that it belongs to this config, data and code.

    `config` may be the view of a population. `init` and `epoch` must therefore use the config that they are passed.
    """

    config: RunConfig
    algorithm_file: str  # its stem names the run
    init: Callable[[Any, Array], Any]  # from a config and a key to one seed's state
    make_policy: Callable[[Any], PolicyAdapter]  # from a member's config
    data: Any = None  # a `Dataset` or `Episodes`
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)  # further entries of config.json

    def __enter__(self) -> Self:
        if self.config.tensorboard and not importlib.util.find_spec("tensorboardX"):
            raise UserError('--tensorboard needs pip install -e ".[tensorboard]".')
        self._population = self.config.population or Population([self.config])
        configs = self._population.configs
        policies = [self.make_policy(config) for config in configs]
        self._program = Program(self._population, self.init, policies[0].get_params)
        self._shapes = self._program.carry_shapes
        purpose = "The buffer with the networks"
        self._max_members = count_fitting_copies(self._shapes, self.config.num_seeds, purpose, MEMORY_REMEDY)
        self.members: list[Member] = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(configure_process(self.config.precision))
            for index, (config, policy) in enumerate(zip(configs, policies, strict=True)):
                try:
                    self.members.append(self._open_member(config, policy, stack))
                except UserError as error:
                    if not self.config.population:
                        raise
                    self._population.errors[index] = error
            self._cleanup = stack.pop_all()
        self.pending_members = [member for member in self.members if not member.is_complete]
        messages = [format_config(member.record) for member in self.members[:1]]
        messages += [self.config.note or "", self.data.summarize() if self.data else ""]
        for message in filter(
            None, [*messages, *(f"Run directory: {member.directory.path}" for member in self.members)]
        ):
            logger.info(message)
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._cleanup.__exit__(*exception_info)

    def _open_member(self, config: RunConfig, policy: PolicyAdapter, stack: contextlib.ExitStack) -> Member:
        directory = RunDirectory(run_identity.get_run_directory(self.algorithm_file, config))
        stack.enter_context(directory.acquire_lock())
        record = run_identity.make_record(Path(self.algorithm_file), config, self.data and self.data.describe())
        member = Member(
            config, directory, policy, record | self.metadata, add_seed_axis(self._shapes, config.num_seeds)
        )
        member.open(Path(self.algorithm_file))
        if len(self.members) >= self._max_members:  # it is read again when its turn comes
            member.restored_carry = None
        return member

    @property
    def pending_seeds(self) -> list[tuple[Member, int]]:
        """Each seed of each member that is not complete, in the order of `per_seed`'s leading axis."""
        return [(member, seed) for member in self.pending_members for seed in member.seeds]

    def train(self, epoch_fn: Callable, shared: Any = None, per_seed: Any = None) -> list[Result]:
        """Repeat `state, metrics = epoch_fn(config, state, shared, per_seed)`. `per_seed` follows `pending_seeds`.

        A seed diverges when its policy, or a metric whose name ends in `loss`, is not finite.
        """
        if self.pending_members:
            self._train(epoch_fn, shared, per_seed)
        elif self.members:
            logger.info("This run is complete. More --epochs would extend it.")
        results: Any = [
            member.directory.read_result(seed, self.config.epochs) for member in self.members for seed in member.seeds
        ]
        for result in results:
            if result["status"] == "finished":
                scores = "".join(f", {name} {value:.1f}" for name, value in get_scores(result).items())
                logger.info(f"Seed {result['seed']} finished {result['epoch']} epochs{scores}.")
        return results

    def _train(self, epoch_fn: Callable, shared: Any, per_seed: Any) -> None:
        """Train as many members as fit until one of them finishes, and repeat."""
        seed_members = [member for member, _ in self.pending_seeds]
        if any(len(leaf) != len(seed_members) for leaf in jax.tree.leaves(per_seed)):
            if self.config.population:
                raise NotBatchable(*self._population.get_varying_names())
            raise ValueError(f"`per_seed` needs a leading axis of {len(seed_members)} seeds.")
        recorders = [Recorder(member) for member in self.pending_members]
        for index, recorder in enumerate(recorders):
            carry = recorder.member.take_carry()
            recorder.recover(carry and carry.policy_params)
            recorder.member.restored_carry, carry = carry if index < self._max_members else None, None
        while active := [recorder for recorder in recorders if recorder.running_seeds][: self._max_members]:
            indices = [index for index, member in enumerate(seed_members) if any(member is r.member for r in active)]
            try:
                self._train_members(
                    active, epoch_fn, shared, jax.tree.map(lambda x, indices=indices: x[np.array(indices)], per_seed)
                )
            except InsufficientMemory:
                if len(active) == 1:
                    raise
                self._max_members = len(active) // 2

    def _get_hyperparameters(self, members: list[Member]) -> dict[str, np.ndarray]:
        names = [name for name in self._population.get_varying_names() if name not in MEMBER_FIELDS]
        return {
            name: np.array([getattr(m.config, name) for m in members for _ in m.seeds], np.float32) for name in names
        }

    def _load_leaves(self, members: list[Member], sharding: SeedSharding) -> list[Array]:
        """The members' carries on the devices, from their checkpoints or from `init`."""
        carries, size = [member.take_carry() for member in members], self.config.num_seeds
        if not all(carries):
            keys = np.array([jax.random.PRNGKey(seed) for member in members for seed in member.seeds])
            leaves = sharding.compile(self._program.init_leaves)(
                None, None, sharding.shard((self._get_hyperparameters(members), keys))
            )
            if not any(carries):
                return leaves
            leaves = sharding.copy_to_host(leaves)
            carries = [
                carry or [x[index * size : (index + 1) * size] for x in leaves] for index, carry in enumerate(carries)
            ]
        return sharding.shard([np.concatenate(parts) for parts in zip(*map(jax.tree.leaves, carries), strict=True)])

    def _train_members(self, recorders: list[Recorder], epoch_fn: Callable, shared: Any, per_seed: Any) -> None:
        members, size = [recorder.member for recorder in recorders], self.config.num_seeds
        sharding, start_steps = SeedSharding(len(members) * size), [member.checkpoints.step for member in members]
        slices = [slice(index * size, (index + 1) * size) for index in range(len(members))]
        shared, inputs = sharding.replicate(shared), sharding.shard((self._get_hyperparameters(members), per_seed))
        leaves = self._load_leaves(members, sharding)
        run_epoch = sharding.compile_checked(
            functools.partial(self._program.run_epoch, epoch_fn), (leaves, shared, inputs), "An epoch", MEMORY_REMEDY
        )
        if len(members) > 1:
            logger.info(f"Training {len(members)} runs as one program.")
        for step in sorted({*start_steps} - {0}):
            logger.info(f"Resuming after epoch {step}.")

        def report(step: int, output: Any, seconds: float) -> None:
            for recorder, start_step, index in zip(recorders, start_steps, slices, strict=True):
                recorder.report(start_step + step, jax.tree.map(lambda x, index=index: x[index], output), seconds)
            latest = [values for recorder in recorders for values in recorder.latest_values.values()]
            names = dict.fromkeys(name for values in latest for name in values)
            progress_bar.set_postfix(
                {name: f"{np.mean([v[name] for v in latest if name in v]):.4g}" for name in names}, refresh=False
            )
            progress_bar.update()

        def flush() -> None:
            for recorder in recorders:
                recorder.flush()

        with contextlib.ExitStack() as stack:
            stop_requests = stack.enter_context(catch_stop_signals())
            evaluations = stack.enter_context(EvaluationPool(stop_requests, len(members) * size))
            for recorder in recorders:
                recorder.start(evaluations, stack)
            name = Path(self.algorithm_file).stem
            progress_bar = stack.enter_context(make_progress_bar(name, max(start_steps), self.config.epochs))
            checkpoints = [member.checkpoints for member in members]
            run_training_loop(
                lambda leaves: run_epoch(leaves, shared, inputs),
                leaves,
                CheckpointGroup(checkpoints, slices, jax.tree.structure(self._shapes)),
                stop_requests,
                copy_to_host=sharding.copy_to_host,
                is_last=lambda step, output: max(start_steps) + step == self.config.epochs or not output[2].any(),
                report=report,
                flush=flush,
            )
