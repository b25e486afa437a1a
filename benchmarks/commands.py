"""Times whole commands as users run them: start-up, large data, many seeds, saving, collect and report."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

from edge_of_reach import load_run
from edge_of_reach.algorithms import mbpo_offline, mopo, oracle_mbpo, ravl
from edge_of_reach.benchmarks.implementations import compile_workload
from edge_of_reach.benchmarks.workloads import make_untrained_model, run_rollouts, split_data
from edge_of_reach.common import Normalizer, RolloutContext
from edge_of_reach.envs import datasets, episodes
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.figures.experiment import run_figure_cli
from edge_of_reach.training import make_rollout_context, storage
from edge_of_reach.training.checkpoints import Checkpoints
from edge_of_reach.training.run_directory import RunDirectory

Measurement = dict[str, float]
# Peak memory is read by a small parent, since a child starts with the peak of the process that made it.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_command(line: str) -> Measurement:
    program = [sys.executable, "-c", MEASURE, sys.executable, "-m", "edge_of_reach"]
    start = time.perf_counter()
    done = subprocess.run([*program, *line.split()], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"{line} failed:\n{done.stderr}")
    return {"seconds": time.perf_counter() - start, "peak_gigabytes": int(done.stdout.split()[-1]) * 1024 / 1e9}


def read_epoch_seconds(directory: str) -> float:
    """The median, without the first epoch, which compiles."""
    return float(np.median([line["epoch_seconds"] for line in RunDirectory(Path(directory)).read_metrics(0)[1:]]))


def measure_seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def make_walker_data() -> str:
    """Flags for 10,000 transitions of a random walker."""
    if not Path("walker.hdf5").exists():
        run_command("collect --env walker2d --out walker.hdf5 --steps 10000")
    return "--env walker2d-medium-expert --dataset walker.hdf5"


def load_context(config: Any, true_dynamics: bool = False) -> RolloutContext:
    task, data = datasets.load_dataset(config.env, config.dataset, states=true_dynamics)
    return make_rollout_context(task, data, Normalizer(), config.real_ratio, true_dynamics)


def start_up() -> dict[str, Measurement]:
    short = "ravl --epochs 1 --updates-per-epoch 10 --run-dir"
    return {
        "ravl --help": run_command("ravl --help"),
        "first start": run_command(f"{short} cold"),
        "second start": run_command(f"{short} warm"),
    }


def overhead() -> dict[str, Measurement]:
    """The command line's steady rate, with evaluation and logs, against the same epoch called bare."""
    measurements = {}
    walker = dict(env="walker2d-medium-expert", dataset="walker.hdf5")
    cases: list[tuple] = [
        ("2-D", ravl, {}, "", 30),
        ("walker", mbpo_offline, walker, f"{make_walker_data()} --model.max-epochs 1", 3),
    ]
    for name, module, settings, flags, epochs in cases:
        command = [sys.executable, "-m", module.__name__, *flags.split(), f"--epochs={epochs + 2}", f"--run-dir={name}"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        directory, written = RunDirectory(Path(name)), dict[int, float]()
        while process.poll() is None:
            written.setdefault(len(directory.read_metrics(0)), time.perf_counter())
            time.sleep(0.05)
        # A line waits for its evaluation, so the last two come together and are left out.
        first, *_, last = (count for count in written if 1 <= count <= epochs)
        command_seconds = (written[last] - written[first]) / (last - first)
        config, model = module.Config(**settings), load_run(name).model
        context = load_context(config)
        state = jax.jit(partial(module.init, config, context.task))(jax.random.PRNGKey(0))
        bare = compile_workload(partial(module.epoch, config), state, context, jax.device_put(model), count=1)
        bare_seconds = float(np.median([measure_seconds(bare.run) for _ in range(max(2, epochs // 3))]))
        measurements[f"epoch, {name}"] = {
            "command_line": command_seconds,
            "bare": bare_seconds,
            "overhead": command_seconds / bare_seconds - 1,
        }
    return measurements


def algorithms() -> dict[str, Measurement]:
    """Each file's rollouts and updates at the walker's preset, on a small and a large input."""
    make_walker_data()
    measurements, data = {}, {"env": "walker2d-medium-expert", "dataset": "walker.hdf5"}
    modules: list[Any] = [ravl, mbpo_offline, mopo, oracle_mbpo]
    for module in modules:
        name, preset = module.__name__.rpartition(".")[2], module.Config(**data)
        context = load_context(preset, true_dynamics=module is oracle_mbpo)
        model = make_untrained_model(split_data(context)) if context.needs_model else None
        state = jax.jit(partial(module.init, preset, context.task))(jax.random.PRNGKey(0))
        for count, batch in ((500, 32), (50_000, 2048)):
            config = dataclasses.replace(
                preset, rollouts_per_epoch=count, batch_size=batch, updates_per_epoch=4096 // batch
            )
            fresh = jax.tree.map(jax.numpy.copy, (state, state._replace(buffer=None)))
            rollouts = compile_workload(partial(run_rollouts, module, config), fresh[0], context, model, count=1)
            config = dataclasses.replace(config, real_ratio=1.0)
            updates = compile_workload(
                partial(module.epoch, config), fresh[1], context, None, count=config.updates_per_epoch
            )
            measurements[f"{name}, {count} rollouts, batch {batch}"] = {
                key: 1e3 * float(np.median([measure_seconds(workload.run) for _ in range(3)])) / workload.units
                for key, workload in (("rollouts_ms", rollouts), ("update_ms", updates))
            }
    return measurements


def large_data() -> dict[str, Measurement]:
    """Files of up to 20 million transitions, tiled from the walker's. The model is narrow, to save time."""
    flags, measurements = make_walker_data().replace("walker.hdf5", "large.hdf5"), {}
    for millions in (0.01, 2, 20):
        with h5py.File("walker.hdf5") as small, h5py.File("large.hdf5", "w") as large:
            for key in small.keys() - {"infos"}:
                large[key] = np.concatenate([small[key][:]] * round(100 * millions))
        model = "--model.max-epochs 1 --model.width 8 --model.depth 1"
        sizes = "--updates-per-epoch 200 --rollout-length 5 --epochs 3"
        measurement = run_command(f"mbpo_offline {flags} {model} {sizes} --run-dir large-{millions}")
        measurement |= {"epoch_seconds": read_epoch_seconds(f"large-{millions}")}
        measurements[f"{millions} million rows"] = measurement | {
            "load_seconds": measure_seconds(lambda: datasets.load_dataset("walker2d", "large.hdf5"))
        }
    return measurements


def many_episodes() -> dict[str, Measurement]:
    """Directories of 100 and 400 episodes of 501 frames, with one epoch of a narrow model and of the agent."""
    rng, measurements = np.random.default_rng(0), {}
    Path("episodes").mkdir()
    for count in (100, 400):
        for number in range(len(os.listdir("episodes")), count):
            image = np.broadcast_to(rng.integers(256, size=(501, 1, 1, 3), dtype=np.uint8), (501, 64, 64, 3))
            action = np.vstack([np.zeros(6), rng.uniform(-1, 1, (500, 6))])
            np.savez_compressed(f"episodes/{number}.npz", image=image, action=action, reward=rng.random(501))
        model = "--model.max-epochs 1 --model.channels 1"
        measurement = run_command(
            f"ravl_pixels --env none --small --dataset episodes {model} --epochs 1 --run-dir {count}"
        )
        measurements[f"{count} episodes"] = measurement | {
            "image_gigabytes": count * image.size / 1e9,
            "load_seconds": measure_seconds(lambda: episodes.load_episodes("none", "episodes")),
        }
    return measurements


def seeds() -> dict[str, Measurement]:
    one, eight = (run_command(f"oracle_mbpo --epochs 50 --num-seeds {count}") for count in (1, 8))
    return {
        "oracle_mbpo, 50 epochs": {
            "one_seed": one["seconds"],
            "eight_seeds": eight["seconds"],
            "ratio": eight["seconds"] / one["seconds"],
        }
    }


def saving() -> dict[str, Measurement]:
    """The largest state of any preset: ten critics with a full buffer of five-step rollouts."""
    config = ravl.Config(env="halfcheetah-medium")
    like = jax.eval_shape(
        partial(ravl.init, config, datasets.load_simulated_task("halfcheetah")), jax.random.PRNGKey(0)
    )
    state = jax.tree.map(lambda x: np.random.default_rng(0).random(x.shape).astype(x.dtype), like)
    store = Checkpoints(Path("saved"), 0)

    def save() -> None:
        store.save(store.step + 1, jax.tree.map(np.array, state))

    seconds = float(np.median([measure_seconds(save) for _ in range(3)]))
    return {"checkpoint": {"seconds": seconds, "share_of_interval": seconds / config.checkpoint_seconds}}


def collect() -> dict[str, Measurement]:
    return {
        f"collect {steps:,} steps": run_command(f"collect --env halfcheetah --out {steps}.hdf5 --steps {steps}")
        for steps in (1000, 10**6)
    }


def report() -> dict[str, Measurement]:
    """Runs of 3,000 epochs, whose lines are copies of a real one."""
    run_command(f"ravl {make_walker_data()} --model.max-epochs 1 --epochs 1 --updates-per-epoch 1 --run-dir template")
    template, measurements = RunDirectory(Path("template")), {}
    [line], record = template.read_metrics(0), template.read_record()
    lines = "".join(json.dumps(line | {"epoch": epoch}) + "\n" for epoch in range(1, 3001))
    for index in range(1000):
        directory, seed, changed = RunDirectory(Path(f"many/{index}")), index % 10, {"eta": index // 10 % 10}
        settings = record["settings"] | changed | {"epochs": 3000, "seed": seed}
        directory.write_record(
            record | {"settings": settings, "changed": changed, "data": record["data"] | {"sha256": str(index // 100)}}
        )
        storage.write_json(
            directory.get_seed_path(seed) / "result.json", {"status": "finished", "epoch": 3000, "eval_score": seed}
        )
        (directory.get_seed_path(seed) / "metrics.jsonl").write_text(lines)
        if index + 1 in (10, 1000):
            measurements[f"report on {index + 1} runs"] = run_command("report many")
    return measurements


PARTS = {
    part.__name__: part
    for part in (start_up, overhead, algorithms, large_data, many_episodes, seeds, saving, collect, report)
}


@dataclasses.dataclass(frozen=True)
class Options:
    parts: tuple[str, ...] = tuple(PARTS)  # Which to time. large_data needs 12 GB of memory and 4 GB of disk.
    out: str = "figures"  # Output directory.


def run_benchmark(options: Options) -> None:
    if {*options.parts} - {*PARTS}:
        raise UserError(f"--parts takes some of: {', '.join(PARTS)}.")
    out = Path(options.out).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["EDGE_OF_REACH_CACHE"] = str(Path(scratch, "cache"))
        for part in options.parts:
            measurements = PARTS[part]()
            for name, measurement in measurements.items():
                print(f"{name}: {', '.join(f'{key} {value:.3g}' for key, value in measurement.items())}", flush=True)
            plotting.save_outputs(str(out), f"commands_{part}", measurements)


def main() -> None:
    run_figure_cli(Options, run_benchmark, __doc__)


if __name__ == "__main__":
    main()
