"""Trains several runs of one algorithm file in one process. `sweep` starts it with the jobs that `merge_jobs` makes."""

import contextlib
import json
import sys
from pathlib import Path

from edge_of_reach.errors import UserError
from edge_of_reach.experiments.algorithm_files import import_algorithm
from edge_of_reach.experiments.launch import Job
from edge_of_reach.training import provenance
from edge_of_reach.training.cli import exit_on_user_error, parse_config
from edge_of_reach.training.devices import split_cpu_devices
from edge_of_reach.training.population import group_indices, train_population
from edge_of_reach.training.run_identity import apply_stored_preset


def merge_jobs(jobs: list[Job], max_size: int) -> list[Job]:
    """Replace the jobs that can train as one program by one job, for up to `max_size` runs each."""
    merged = []
    for file in dict.fromkeys(job.command[1] for job in jobs):
        file_jobs = [job for job in jobs if job.command[1] == file]
        for indices in group_indices(import_algorithm(file).Config, [job.settings for job in file_jobs]):
            num_chunks = -(-len(indices) // max_size)
            for chunk in range(num_chunks):
                members = tuple(file_jobs[index] for index in indices[chunk::num_chunks])
                merged.append(members[0] if len(members) == 1 else make_population_job(file, members))
    return merged


def make_population_job(file: str, members: tuple[Job, ...]) -> Job:
    name = f"{Path(file).stem}_{provenance.compute_digest([job.run_directory.name for job in members], 8)}"
    directory, arguments = (
        members[0].run_directory.parent / "populations" / name,
        [json.dumps(job.command[2:]) for job in members],
    )
    return Job([sys.executable, "-m", __name__, file, str(directory), *arguments], directory, {}, members)


def append_to_log(run_directory: str, message: str) -> None:
    Path(run_directory).mkdir(parents=True, exist_ok=True)
    with Path(run_directory, "log.txt").open("a") as log:
        print(message, file=log)


def main() -> None:
    """The arguments are the algorithm file, the directory of this process's log, and each run's flags as JSON."""
    file, log_directory, *arguments = sys.argv[1:]
    with exit_on_user_error():
        sys.path[0] = str(Path(file).parent)  # as when the file itself is run
        module, configs, failure_count = import_algorithm(file), [], 0
        for flags in map(json.loads, arguments):
            config = parse_config(module.Config, flags)
            append_to_log(
                config.run_dir, f"Training in a population. Its output is in {Path(log_directory, 'log.txt')}"
            )
            with contextlib.suppress(UserError):  # opening the run raises it again
                config = apply_stored_preset(config, file)
            configs.append(config)
        split_cpu_devices(sum(config.num_seeds for config in configs))
        for config, error in train_population(module.train, configs):
            append_to_log(config.run_dir, f"error: {error}" if error else "Done.")
            failure_count += error is not None
        if failure_count:
            raise UserError(f"{failure_count} of {len(configs)} runs failed.")
        print(f"{len(configs)} runs are done.")


if __name__ == "__main__":
    main()
