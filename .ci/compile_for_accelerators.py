"""Compiles every algorithm's epoch for an H100 without one, alone and as a population, and lowers it for a TPU.

    pip install -e . "jax[cuda13]"    # Python 3.12 or newer
    python .ci/compile_for_accelerators.py [ALGORITHM ...]

It prints the kernels of one update and the program's memory. h100_target_config.txt is XLA's description of that GPU.
"""

import dataclasses
import functools
import math
import os
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import topologies

from edge_of_reach import dreamer
from edge_of_reach.common import Normalizer, RolloutContext
from edge_of_reach.envs import Point2D, Task, Transitions, tasks
from edge_of_reach.experiments.algorithm_files import BUILTIN_ALGORITHMS, import_algorithm
from edge_of_reach.training.devices import get_compiler_options
from edge_of_reach.training.population import Population
from edge_of_reach.training.program import KEY_SHAPE, Program
from edge_of_reach.training.run import add_seed_axis

POPULATION_SIZE = 12
NUM_UPDATES = 992  # no other loop has this trip count, or a fraction of it left by unrolling
NUM_TRANSITIONS = 2_000_000
FREE_OPERATIONS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


def count_update_kernels(hlo: str, num_updates: int) -> float:
    """The kernels that the loop over updates launches, per update."""
    computations = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M))

    def get_trip_count(line: str) -> int:
        return int(match[1]) if (match := re.search(r'known_trip_count":\{"n":"(\d+)', line)) else 1

    def count_kernels(line: str) -> int:
        operation = re.search(r"[\]})] ([a-z-]+)\(", line)
        if not operation or operation[1] in FREE_OPERATIONS or operation[1].endswith("-done"):
            return 0
        callee = re.search(r"(?:body|to_apply)=%?([\w.-]+)", line) if operation[1] in ("while", "call") else None
        return get_trip_count(line) * sum(map(count_kernels, computations[callee[1]].splitlines())) if callee else 1

    trip_counts = {num_updates // unroll for unroll in (1, 2, 4)}
    [loop] = [line for line in hlo.splitlines() if get_trip_count(line) in trip_counts]
    return count_kernels(loop) / num_updates


def make_shape(*shape: int, dtype: Any = np.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def make_inputs(name: str, module: Any) -> tuple[Any, Any, Any, Any]:
    """The preset's config, `init`, and the shapes of an epoch's shared and per-seed inputs."""
    if name == "tandem":
        return module.Config(), module.init, None, None
    task: Any = tasks.get_builtin_task("walker2d", Point2D())
    if name == "ravl_pixels":
        config, size = module.Config(env="walker-walk-medium"), 100_000
        task = Task("walker-walk", math.prod((64, 64, 3)), task.action_low, task.action_high)
        frames = dreamer.Frames(None, make_shape(size, 6), make_shape(size), make_shape(size, dtype=np.int32))
        model = jax.eval_shape(module.make_model_trainer(config, task).init, (frames, None), KEY_SHAPE).model.params
        inputs = (
            frames,
            dreamer.FrozenModel(model._replace(encoder=None, decoder=None), make_shape(size, config.model.hidden)),
        )
    else:
        config, model = module.Config(env="walker2d-medium-expert"), None
        data = Transitions(
            *(np.zeros((9, *shape), np.float32) for shape in ((17,), (6,), (), (17,))), np.zeros(9, bool)
        )
        shapes = jax.tree.map(lambda x: make_shape(NUM_TRANSITIONS, *x.shape[1:], dtype=x.dtype), data)
        context = RolloutContext(task, shapes, shapes.terminal, Normalizer(*[make_shape()] * 4), make_shape())
        if hasattr(module, "make_model_trainer"):
            trainer = module.make_model_trainer(config, task)
            split = trainer.prepare((data, ~data.terminal), 0)
            output = jax.eval_shape(
                lambda split, key: trainer.train_epoch(trainer.init(split, key), split)[1], split, KEY_SHAPE
            )
            model = trainer.build_model(output.weights)
            model = jax.eval_shape(module.calibrate, context, model) if name == "morel" else model
        elif (
            name == "oracle_mbpo"
        ):  # a callback to the simulator cannot be compiled without its device, so there are no rollouts
            config = dataclasses.replace(config, real_ratio=1.0)
        inputs = context, model
    return config, lambda config, key: module.init(config, task, key), *inputs


def make_epoch(name: str, size: int) -> tuple[Any, tuple]:
    """The function that training compiles for `size` runs that differ in γ and a learning rate, and its arguments."""
    module = import_algorithm(name)
    config, init, shared, per_seed = make_inputs(name, module)
    names = [name for name in ("gamma", "learning_rate", "actor_lr", "eta") if hasattr(config, name)]
    configs = [
        dataclasses.replace(
            config, updates_per_epoch=NUM_UPDATES, **{name: getattr(config, name) / (1 + index) for name in names}
        )
        for index in range(size)
    ]

    def get_params(state: Any) -> Any:
        return module.get_policy_arrays(state) if name == "tandem" else getattr(state, "agent", state).actor.params

    program = Program(Population(configs), init, get_params)
    function, leaves = functools.partial(program.run_epoch, module.epoch), jax.tree.leaves(program.carry_shapes)
    if size == 1:
        return function, (leaves, shared, ({}, per_seed))
    inputs = add_seed_axis((dict.fromkeys(names, make_shape()), per_seed), size)
    return jax.vmap(function, (0, None, 0)), (add_seed_axis(leaves, size), shared, inputs)


def compile_for_h100(function: Any, arguments: tuple) -> Any:
    target_config = Path(__file__).with_name("h100_target_config.txt").read_text()
    [device] = topologies.get_topology_desc(platform="cuda", target_config=target_config, topology="1x1x1").devices
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return jax.jit(function, donate_argnums=0, compiler_options=get_compiler_options("gpu")).lower(*arguments).compile()


def main() -> None:
    print(f"{'algorithm':14}{'runs':>5}{'kernels per update':>20}{'memory, GB':>12}   TPU")
    for name in sys.argv[1:] or BUILTIN_ALGORITHMS:
        for size in (1, POPULATION_SIZE):
            with mock.patch("jax.default_backend", return_value="gpu"), jax.default_matmul_precision("tensorfloat32"):
                function, arguments = make_epoch(name, size)
                compiled = compile_for_h100(function, arguments)
                jax.export.export(jax.jit(lambda *args, f=function: jax.tree.leaves(f(*args))), platforms=["tpu"])(
                    *arguments
                )
            num_updates = NUM_UPDATES // getattr(import_algorithm(name).Config, "rollout_rounds", 1)
            kernels, stats = count_update_kernels(compiled.as_text(), num_updates), compiled.memory_analysis()
            gigabytes = (stats.argument_size_in_bytes + stats.temp_size_in_bytes) / 1e9
            print(f"{name:14}{size:5}{kernels:20.1f}{gigabytes:12.2f}   lowered", flush=True)


if __name__ == "__main__":
    main()
