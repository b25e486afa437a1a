"""Runs a grid of algorithms, datasets, seeds and flags, locally or on Slurm. Calling it again resumes the sweep.

edge-of-reach sweep --algorithms ravl mopo --envs hopper-medium --seeds 0 1 2 --set eta 1 10
"""

import collections
import dataclasses
import functools
import itertools
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tyro

from edge_of_reach.envs import episodes, load_dataset
from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import launch, population, slurm
from edge_of_reach.experiments.algorithm_files import TABLE3_ALGORITHMS, import_algorithm
from edge_of_reach.experiments.launch import Job
from edge_of_reach.experiments.slurm import SlurmConfig
from edge_of_reach.ranges import PositiveInt, Seed
from edge_of_reach.training import provenance, run_identity
from edge_of_reach.training.cli import exit_on_user_error, parse_config
from edge_of_reach.training.config import flatten_config, to_flag, validate_fields
from edge_of_reach.training.run_directory import RunDirectory


class Grid(NamedTuple):
    algorithms: list[str]
    envs: list[str]
    flags: dict[str, list[str]]
    seeds: list[int]


D4RL_DATASETS = [f"{task}-{kind}" for task in LOCOMOTION_SPECS for kind in ("medium", "medium-replay", "medium-expert")]
VD4RL_DATASETS = [f"{task}-{kind}" for task in ("walker-walk", "cheetah-run") for kind in ("medium", "medium-expert")]
PAPER_SEEDS = list(range(6))
SEARCH_FLAGS = {
    "num_critics": ["10", "50"],
    "eta": ["1", "10", "100"],
    "rollout_length": ["1", "5"],
    "real_ratio": ["0.05", "0.5"],
}
NAMED_GRIDS = {
    "table1": Grid(
        ["mopo", "oracle_mbpo"], [*(f"{task}-random" for task in LOCOMOTION_SPECS), *D4RL_DATASETS], {}, PAPER_SEEDS
    ),
    "table3": Grid([*TABLE3_ALGORITHMS], D4RL_DATASETS, {}, PAPER_SEEDS),
    "table4": Grid(["ravl_pixels"], VD4RL_DATASETS, {"num_critics": ["1", "5"]}, PAPER_SEEDS),
    "search": Grid(["ravl"], D4RL_DATASETS, SEARCH_FLAGS, [0]),
}
GridName = Literal["table1", "table3", "table4", "search"]


@dataclasses.dataclass(frozen=True)
class Options:
    name: GridName | None = None  # One of the paper's sweeps. The other flags narrow it.
    algorithms: tuple[str, ...] = ()  # Names such as ravl, or paths of your own copies.
    envs: tuple[str, ...] = ()  # Values of --env.
    seeds: tuple[Seed, ...] = ()  # Values of --seed.
    set: tyro.conf.UseAppendAction[list[list[str]]] = dataclasses.field(default_factory=list)
    """A flag's name, then its values. Repeat it for more flags. {env} in a value is replaced by the env."""
    runs: str = "runs"  # Parent directory of the run directories.
    jobs: PositiveInt = 1  # Number of parallel processes on this machine.
    max_population: PositiveInt = 64  # Maximum number of runs in one process. At 1, each run has its own.
    dry_run: bool = False  # List each run's status and command, and start nothing.
    on: Literal["local", "slurm"] = "local"  # Where to run.
    slurm: SlurmConfig = SlurmConfig()


def to_arguments(name: str, value: str, default: Any) -> list[str]:
    if isinstance(default, bool):
        if value.lower() not in ("true", "false"):
            raise UserError(f"--set {name} takes true or false, not {value!r}.")
        prefix, dot, field = name.rpartition(".")
        return [to_flag(name if value.lower() == "true" else f"{prefix}{dot}no_{field}")]
    return [to_flag(name), *value.split()] if isinstance(default, list) else [f"{to_flag(name)}={value}"]


def make_grid(options: Options) -> Grid:
    base = NAMED_GRIDS[options.name] if options.name else Grid([], [], {}, [0])
    if any(len(words) < 2 for words in options.set):
        raise UserError("--set takes a flag's name and then its values, as in --set eta 1 10.")
    flags = base.flags | {name.replace("-", "_"): values for name, *values in options.set}
    if reserved := flags.keys() & {"env", "seed", "run_dir"}:
        raise UserError(f"A sweep sets {', '.join(sorted(reserved))} itself. Use --envs, --seeds and --runs.")
    if not (options.algorithms or base.algorithms):
        raise UserError("Name the --algorithms to run, or one of the paper's sweeps with --name.")
    return Grid(
        [*options.algorithms] or base.algorithms, [*options.envs] or base.envs, flags, [*options.seeds] or base.seeds
    )


def get_unique_directory(path: Path, settings: dict[str, Any]) -> Path:
    """`path` with a suffix for the epochs and the dataset, unless such a run exists under another suffix."""
    identity = {name: settings.get(name) for name in ("epochs", "dataset")}
    for config_path in sorted(path.parent.glob(f"{path.name}_{'[0-9a-f]' * 8}/config.json")):
        stored = RunDirectory(config_path.parent).read_record()["settings"]
        if all(stored.get(name) == value for name, value in identity.items()):
            return config_path.parent
    return path.with_name(f"{path.name}_{provenance.compute_digest(identity, 8)}")


def plan_jobs(options: Options) -> list[Job]:
    """Every distinct run, with its config validated. An algorithm ignores the flags that only others have."""
    grid, runs, used_flags, files = make_grid(options), {}, set[str](), dict[str, Path]()
    for algorithm in grid.algorithms:
        module = import_algorithm(algorithm)
        file, defaults = Path(str(module.__file__)), flatten_config(module.Config())
        if files.setdefault(file.stem, file) != file:
            raise UserError(f"{files[file.stem]} and {file} would give their runs the same name. Rename one.")
        flags = {name: values for name, values in grid.flags.items() if name in defaults}
        used_flags |= flags.keys()
        for env, values in itertools.product(grid.envs or [module.Config.env], itertools.product(*flags.values())):
            arguments = [f"--env={env}"]
            for name, value in zip(flags, values, strict=True):
                arguments += to_arguments(name, value.replace("{env}", env), defaults[name])
            config = parse_config(module.Config, arguments)
            for seed in grid.seeds:
                runs[file.stem, dataclasses.replace(config, seed=seed)] = [str(file), *arguments, f"--seed={seed}"]
    if unused_flags := grid.flags.keys() - used_flags:
        raise UserError(f"None of these algorithms has {', '.join(map(to_flag, sorted(unused_flags)))}.")

    parent, varied = (
        Path(options.runs).expanduser().resolve(),
        [name for name, values in grid.flags.items() if values[1:]],
    )
    paths = {run: run_identity.get_default_directory(parent, *run, varied) for run in runs}
    path_counts, jobs = collections.Counter(paths.values()), []
    for run, arguments in runs.items():
        path, settings = paths[run], flatten_config(run[1])
        if path_counts[path] > 1:  # a default name omits the epochs and the dataset's directory, which may vary here
            path = get_unique_directory(path, settings)
        jobs.append(Job([sys.executable, *arguments, f"--run-dir={path}"], path, settings))
    return jobs


def make_status_fn() -> Callable[[Job], str]:
    """A function that gives a job's status. A job is `finished` only if its own command would say so."""

    @functools.cache
    def hash_data(env: str, dataset: str | None, termination: str | None, has_images: bool) -> str:
        data = episodes.load_episodes(env, dataset) if has_images else load_dataset(env, dataset, termination)[1]
        return data.sha256 if data else ""

    @functools.cache
    def fingerprint_code(file: str, env: str, termination: str | None) -> dict[str, str]:
        return provenance.fingerprint_run(Path(file), {"env": env, "termination": termination})

    def get_status(job: Job) -> str:
        directory, settings = RunDirectory(job.run_directory), job.settings
        env, termination = settings["env"], settings.get("termination")
        if not (directory.path / "config.json").exists():
            return "new"
        try:
            record, seeds = (directory.read_record(), range(settings["seed"], settings["seed"] + settings["num_seeds"]))
            if not all(directory.read_result(seed, settings["epochs"]) for seed in seeds):
                return "started"
            changed_files = run_identity.find_changed_files(record, fingerprint_code(job.command[1], env, termination))
            # A value that both leave to the preset is taken from the stored run.
            names = {argument[2:].partition("=")[0].replace("-", "_") for argument in job.command} | {
                *record["changed"]
            }
            is_changed = (
                (changed_files and not settings["allow_code_change"])
                or run_identity.find_config_differences(
                    record, {name: settings[name] for name in names & settings.keys()}, {}
                )
                or (record["data"] or {"sha256": ""})["sha256"]
                != (
                    ""
                    if "dataset" not in settings
                    else hash_data(env, settings["dataset"], termination, "termination" not in settings)
                )
            )
        except UserError:  # the run itself reports the cause
            return "changed"
        return "changed" if is_changed else "finished"

    return get_status


def run_sweep(options: Options) -> list[Job]:
    """Run the jobs that are not finished, and return those that failed."""
    validate_fields(options)
    jobs, get_status = plan_jobs(options), make_status_fn()
    statuses = [get_status(job) for job in jobs]
    counts = ", ".join(f"{count} {status}" for status, count in collections.Counter(statuses).items())
    print(f"{len(jobs)} runs: {counts}.", flush=True)
    pending_jobs = [job for job, status in zip(jobs, statuses, strict=True) if status != "finished"]
    merge_jobs = functools.partial(population.merge_jobs, max_size=options.max_population)
    if options.dry_run:
        for job, status in zip(jobs, statuses, strict=True):
            print(f"{status:9}{shlex.join(job.command)}")
        print(f"They would train as {len(merge_jobs(pending_jobs))} programs.", file=sys.stderr)
        return []
    if not pending_jobs:
        return []
    if options.on == "local":
        failed_jobs = launch.run_locally(merge_jobs(pending_jobs), options.jobs)
        return [
            run for job in failed_jobs for run in job.members or (job,) if run is job or get_status(run) != "finished"
        ]
    slurm.submit_jobs(pending_jobs, options.slurm, merge_jobs)
    return [job for job in pending_jobs if get_status(job) != "finished"] if options.slurm.wait else []


def main() -> None:
    with exit_on_user_error():
        if failed_jobs := run_sweep(tyro.cli(Options, description=__doc__)):
            errors = "".join(f"\n  {job.log_path}: {job.get_last_error()}" for job in failed_jobs)
            raise UserError(f"{len(failed_jobs)} runs failed:{errors}")


if __name__ == "__main__":
    main()
