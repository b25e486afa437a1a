"""JAX and compiler settings, and the sharding of seeds across devices."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from edge_of_reach.errors import UserError
from edge_of_reach.system import count_cores, get_available_memory, require_memory


def split_cpu_devices(num_seeds: int) -> None:
    """Make each core a device, which is faster than sharing each matmul. Call it before JAX initializes."""
    is_configured = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if num_seeds > 1 and not is_configured:
        jax.config.update("jax_num_cpu_devices", min(count_cores(), num_seeds))


def get_cache_directory() -> Path:
    import pooch

    return Path(os.environ.get("EDGE_OF_REACH_CACHE") or pooch.os_cache("edge-of-reach")).expanduser()


@contextlib.contextmanager
def override_jax_config(**values: Any) -> Iterator[None]:
    """Set global options, which worker threads see too, unlike those of JAX's own context managers."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield


@contextlib.contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable JAX's persistent compilation cache, unless the user has configured one."""
    with contextlib.ExitStack() as stack:
        if jax.config.values["jax_compilation_cache_dir"] is None:
            stack.callback(compilation_cache.reset_cache)
            stack.enter_context(
                override_jax_config(
                    jax_compilation_cache_dir=str(get_cache_directory() / "compiled"),
                    jax_persistent_cache_min_compile_time_secs=0.2,
                )
            )
            compilation_cache.reset_cache()
        yield


@contextlib.contextmanager
def configure_process(precision: str) -> Iterator[None]:
    """Apply the process-wide settings of a training run, and restore the host's afterwards."""
    environment = dict(os.environ)  # wandb and the renderers add variables
    try:
        # NumPy's threads would spin on the cores that training needs.
        with (
            threadpoolctl.threadpool_limits(1, "blas"),
            override_jax_config(jax_default_matmul_precision=precision),
            use_compilation_cache(),
        ):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def get_compiler_options(backend: str) -> dict[str, Any]:
    """The options that are fastest on ensembles. `XLA_FLAGS` overrides them."""
    options: dict[str, dict[str, Any]] = {
        "cpu": {"xla_cpu_experimental_ynn_fusion_type": ""},
        "gpu": {
            # Independent passes, such as the actor's and the critics', overlap within a CUDA graph.
            "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
            "xla_gpu_enable_dynamic_slice_fusion": False,
            # Autotuning selects kernels by timing them, so one seed would give other results in another process.
            "xla_gpu_autotune_level": 0,
            "xla_gpu_enable_triton_gemm": False,  # without autotuning, its matmuls take twice as long
        },
    }
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.get(backend, {}).items() if name not in flags}


def jit(function: Callable, **options: Any) -> Any:
    """`jax.jit` with our compiler options for the default backend."""
    return jax.jit(function, compiler_options=get_compiler_options(jax.default_backend()), **options)


class InsufficientMemory(UserError):
    """A compiled program needs more temporary memory than is free."""


def get_free_device_memory() -> int:
    """The free bytes of one device. CPU devices share the host's memory."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return get_available_memory() // jax.local_device_count()


def count_fitting_copies(shapes: Any, num_seeds: int, purpose: str, remedy: str) -> int:
    """How many states of `num_seeds` × `shapes` to train at once. Raise `UserError` if one does not fit."""
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    host_copies = 2 if jax.default_backend() == "cpu" else 1  # one is for the checkpoint
    require_memory(host_copies * size * num_seeds, purpose, remedy)
    require_memory(size * SeedSharding(num_seeds).seeds_per_device, purpose, remedy, get_free_device_memory())
    free_bytes = min(get_available_memory() // host_copies, get_free_device_memory() * jax.local_device_count())
    return max(1, free_bytes // (2 * size * num_seeds))  # half is left for the data and for temporaries


def should_run_in_turn(state: Any) -> bool:
    """Whether one seed's ensemble kernels [seeds, members, in, out] fill a CPU core. A vmap is then slower."""
    sizes = [leaf.size // len(leaf) for leaf in jax.tree.leaves(state) if leaf.ndim == 4]
    return jax.default_backend() == "cpu" and max(sizes, default=0) >= 2**15


@dataclasses.dataclass
class SeedSharding:
    """Shards seeds across the devices, and vmaps over those on each. Copies of the last seed are the padding."""

    num_seeds: int

    def __post_init__(self) -> None:
        self.seeds_per_device = -(-self.num_seeds // jax.local_device_count())
        devices = jax.local_devices()[: -(-self.num_seeds // self.seeds_per_device)]
        self.mesh = Mesh(np.array(devices), ("seeds",))

    def shard(self, tree: Any) -> Any:
        """Move host arrays with a leading seed axis to the devices."""
        index = np.minimum(np.arange(self.seeds_per_device * self.mesh.size), self.num_seeds - 1)
        return jax.device_put(jax.tree.map(lambda x: x[index], tree), NamedSharding(self.mesh, PartitionSpec("seeds")))

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))

    def copy_to_host(self, tree: Any) -> Any:
        """Copies, which stay valid after the originals are donated."""
        return jax.tree.map(lambda x: np.array(x)[: self.num_seeds], tree)

    def compile_checked(self, function: Callable, arguments: tuple, purpose: str, remedy: str) -> Callable:
        """`compile(function)` for `arguments`. Raise `InsufficientMemory` if its temporaries do not fit."""
        program = self.compile(function).lower(*arguments).compile()
        try:
            require_memory(program.memory_analysis().temp_size_in_bytes, purpose, remedy, get_free_device_memory())
        except UserError as error:
            raise InsufficientMemory(*error.args) from None
        return program

    def compile(self, function: Callable) -> Any:
        """`function(state, shared, per_seed)` for all seeds as one program. `state` is donated."""

        def run_shard(state: Any, shared: Any, per_seed: Any) -> Any:
            if self.seeds_per_device > 1 and should_run_in_turn(state):
                return jax.lax.map(lambda inputs: function(inputs[0], shared, inputs[1]), (state, per_seed))
            if self.seeds_per_device > 1:
                return jax.vmap(function, (0, None, 0))(state, shared, per_seed)
            # A vmap over one seed would still turn slices into gathers.
            state, per_seed = jax.tree.map(lambda x: x[0], (state, per_seed))
            return jax.tree.map(lambda x: x[None], function(state, shared, per_seed))

        sharded, replicated = PartitionSpec("seeds"), PartitionSpec()
        program = jax.shard_map(
            run_shard, mesh=self.mesh, in_specs=(sharded, replicated, sharded), out_specs=sharded, check_vma=False
        )
        return jit(program, donate_argnums=0)
