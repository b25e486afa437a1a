"""Times this project against PyTorch and plain JAX, in turn and at equal precision.

A ratio is the baseline's median time over ours. Run it on a quiet machine.
"""

import dataclasses
import importlib.metadata
import importlib.util
import resource
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import threadpoolctl
import tyro

from edge_of_reach.benchmarks.workloads import WORKLOADS, Benchmark, Shape
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.ranges import PositiveFloat, PositiveInt
from edge_of_reach.training import storage
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.config import Precision, validate_fields

BASELINES = ("eager", "tuned", "jacrev", "autodiff", "reencode", "physics")
DEFAULT_WORKLOADS = (
    *("product", "ravl-10", "ravl-10-x12", "mbpo", "mopo", "rollouts", "dynamics-x6"),
    *(name for name in WORKLOADS if name.startswith("evaluation")),
)
TORCH_PRECISION = {"float32": "highest", "tensorfloat32": "high", "bfloat16": "medium"}


@dataclasses.dataclass(frozen=True)
class Options:
    works: tuple[str, ...] = DEFAULT_WORKLOADS  # Workloads to time, or `all`.
    # eager and tuned (torch.compile) need the bench extra. jacrev and autodiff are plain JAX.
    baselines: tuple[str, ...] = ("eager", "reencode", "physics")
    shape: tyro.conf.OmitArgPrefixes[Shape] = Shape()
    precision: Precision = "float32"  # Matmul precision of all implementations.
    repeats: PositiveInt = 3  # Timed rounds, in each of which every implementation runs once.
    effort: PositiveFloat = 0.5  # Scales the number of updates in a round.
    full: bool = False  # Time a whole epoch instead of a tenth.
    json: str | None = None  # Write the rows to this file.
    chart: str = "figures/throughput.png"  # Plot them in this one.
    profile: str | None = None  # Write a JAX trace of our implementation of each workload to this directory.


def measure_workload(benchmark: Benchmark, name: str, options: Options) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    variants = ["ours", *(variant for variant in workload.baselines if variant in options.baselines)]
    implementations, first_call_seconds, times = {}, {}, {variant: list[float]() for variant in variants}
    for variant in variants:
        start = time.perf_counter()
        implementations[variant] = workload.make_implementation(benchmark, variant)
        implementations[variant].run()
        first_call_seconds[variant] = time.perf_counter() - start
    for _ in range(options.repeats):
        for variant, implementation in implementations.items():
            time.sleep(0.25)  # the other library's threads spin for a while after their work
            start = time.perf_counter()
            implementation.run()
            times[variant].append((time.perf_counter() - start) / implementation.units)
    if options.profile:
        with jax.profiler.trace(Path(options.profile, name)):
            implementations["ours"].run()

    def summarize_timing(variant: str) -> dict[str, float | None]:
        low, median, high = np.quantile(times[variant], [0.25, 0.5, 0.75]).tolist()
        memory, setup = (
            implementations[variant].memory,
            max(0.0, first_call_seconds[variant] - median * implementations[variant].units),
        )
        measurements = {"ms": 1e3 * median, "spread": (high - low) / median, "compile_seconds": setup}
        return {
            **{key: float(f"{value:.4g}") for key, value in measurements.items()},
            "megabytes": memory and round(memory / 1e6),
        }

    def make_row(variant: str | None) -> dict[str, Any]:
        ratio = variant and round(float(np.median(times[variant]) / np.median(times["ours"])), 2)
        return {
            "work": name,
            "baseline": variant,
            "ratio": ratio,
            "ours": summarize_timing("ours"),
            "theirs": variant and summarize_timing(variant),
        }

    return [make_row(variant) for variant in variants[1:]] or [make_row(None)]


def format_row(row: dict[str, Any]) -> str:
    def format_timing(timing: dict[str, float] | None) -> str:
        return "{ms:9.3f} ms ±{spread:4.0%} {compile_seconds:5.1f} s".format(**timing) if timing else " " * 26

    ratio = f"{row['ratio']:6.2f}×" if row["ratio"] else ""
    return (
        f"{row['work']:23}{row['baseline'] or '':9}{format_timing(row['ours'])}{format_timing(row['theirs'])} {ratio}"
    )


def plot_ratios(rows: list[dict[str, Any]], path: Path) -> None:
    rows = [row for row in rows[::-1] if row["ratio"]]
    figure, [[axes]] = plotting.make_figure(1, 1, (6.5, 1.2 + 0.28 * len(rows)))
    names = [f"{row['work']} against {row['baseline']}" for row in rows]
    axes.barh(names, [row["ratio"] for row in rows], color=plotting.COLORS[5])
    for name, row in zip(names, rows, strict=True):
        axes.text(0.05, name, f"{row['ratio']:.1f}×", verticalalignment="center")
    axes.set(xlabel="times faster", title=plotting.describe_hardware())
    plotting.save_figure(path, figure)


def run_benchmark(options: Options) -> list[dict[str, Any]]:
    validate_fields(options)
    workload_names = tuple(WORKLOADS) if options.works == ("all",) else options.works
    if unknown := {*workload_names} - {*WORKLOADS} | {*options.baselines} - {*BASELINES}:
        raise UserError(
            f"Unknown: {', '.join(unknown)}. Workloads are {', '.join(WORKLOADS)}. "
            f"Baselines are {', '.join(BASELINES)}."
        )
    libraries = ["jax"]
    if {"eager", "tuned"} & {*options.baselines}:
        if not importlib.util.find_spec("torch"):
            raise UserError(
                'The PyTorch baselines need pip install -e ".[bench]". Or pass --baselines jacrev autodiff.'
            )
        import torch

        if jax.default_backend() == "gpu" and not torch.cuda.is_available():
            raise UserError("JAX has a GPU and PyTorch has none, which is no fair comparison. Install its CUDA build.")
        torch.set_float32_matmul_precision(TORCH_PRECISION[options.precision])
        libraries.append("torch")
    benchmark = Benchmark(
        options.shape, effort=options.effort * (1 if jax.default_backend() == "cpu" else 30), full=options.full
    )
    environment = {
        "hardware": plotting.describe_hardware(),
        "torch_device": benchmark.device,
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "precision": options.precision,
        "shape": dataclasses.asdict(options.shape),
    }
    print(f"{environment}\n{'workload':23}{'baseline':9}{'ours, spread, compile':>26}{'theirs':>26}   ratio")
    rows = []
    for name in workload_names:
        with jax.default_matmul_precision(options.precision):
            measured = measure_workload(benchmark, name, options)
        for row in measured:
            print(format_row(row), flush=True)
            rows.append(row | environment)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"Peak memory of this process, with all implementations: {peak:.1f} GiB")
    if options.json:
        with storage.atomic_write(Path(options.json)) as partial:
            partial.write_text("[\n" + ",\n".join(storage.to_json(row).strip() for row in rows) + "\n]\n")
    plot_ratios(rows, Path(options.chart))
    return rows


def main() -> None:
    # Only NumPy's threads are limited, as in training. PyTorch is imported later and keeps its own.
    with exit_on_user_error(), threadpoolctl.threadpool_limits(1, "blas"):
        run_benchmark(tyro.cli(Options, description=__doc__))


if __name__ == "__main__":
    main()
