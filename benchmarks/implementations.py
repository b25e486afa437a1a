"""One implementation in a comparison, ready to be timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from edge_of_reach.training.devices import SeedSharding, jit


class Implementation(NamedTuple):
    run: Callable[[], Any]  # returns once the work is done
    units: int  # the updates, steps or epochs in one run
    memory: int | None = None  # bytes of arguments and temporaries, where the compiler reports them


def compile_workload(
    function: Callable, state: Any, *arguments: Any, count: int, seed_count: int = 1
) -> Implementation:
    """Repeats `state, _ = function(state, *arguments)`, compiled and donated as in training.

    With `seed_count` above 1, copies of `state` train as one program, and times are per copy.
    """
    jitted = jit(function, donate_argnums=0)
    if seed_count > 1:
        sharding = SeedSharding(seed_count)
        state = sharding.shard(jax.tree.map(lambda x: jax.numpy.stack([x] * seed_count), state))
        jitted = sharding.compile(lambda state, shared, _: function(state, *shared))
        arguments = sharding.replicate(arguments), None
    program, states = jitted.lower(state, *arguments).compile(), [state]
    stats = program.memory_analysis()

    def run() -> Any:
        states[0] = jax.block_until_ready(program(states[0], *arguments))[0]
        return states[0]

    return Implementation(run, count * seed_count, stats and stats.argument_size_in_bytes + stats.temp_size_in_bytes)
