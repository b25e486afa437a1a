"""A run's live output: messages, the progress bar, TensorBoard and Weights & Biases."""

import logging
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from edge_of_reach.errors import UserError


class ProgressBarHandler(logging.Handler):
    """Writes to standard output without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record))
        sys.stdout.flush()


logger = logging.getLogger("edge_of_reach")
logger.addHandler(ProgressBarHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def format_config(record: dict[str, Any]) -> str:
    """One aligned line for each config value."""
    width = max(map(len, record["settings"]))
    lines = [
        f"{'*' if name in record['changed'] else ' '} {name:{width}}  {value}"
        for name, value in record["settings"].items()
    ]
    return "\n".join([f"Config of {record['algorithm']} (* differs from the preset):", *lines])


def make_progress_bar(name: str, initial: int, total: int, unit: str = "epoch") -> tqdm:
    """It refreshes once a minute in a log file, and ten times a second in a terminal."""
    interval = 0.1 if sys.stderr.isatty() else 60
    return tqdm(
        desc=name, initial=initial, total=total, unit=unit, mininterval=interval, maxinterval=60, dynamic_ncols=True
    )


class TensorBoardLog:
    """One seed's scalars by update. TensorBoard discards those from `first_update` on, which a resumed run repeats."""

    def __init__(self, seed_path: Path, first_update: int) -> None:
        from tensorboardX import SummaryWriter

        directory, suffix = seed_path.resolve() / "tensorboard", f".{first_update:012}"  # else two can share a name
        self.writer = SummaryWriter(str(directory), purge_step=first_update, flush_secs=30, filename_suffix=suffix)

    def log(self, line: dict[str, Any], step: int) -> None:
        for name, value in line.items():
            if name != "update" and value is not None:
                self.writer.add_scalar(name, float(value), line["update"])

    def finish(self) -> None:
        self.writer.close()


def start_wandb_run(run_directory: Path, record: dict[str, Any], seed: int) -> Any:
    """One seed's run, which receives only the config and metrics. Its id comes from config.json, so it resumes."""
    import wandb

    settings = wandb.Settings(
        host="edge-of-reach",
        console="off",
        disable_code=True,
        disable_git=True,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    try:
        run = wandb.init(
            project=wandb.setup().settings.project or "edge-of-reach",
            id=f"{record['id']}-{seed}",
            name=f"{run_directory.name}/seed_{seed}",
            group=f"{record['algorithm']}-{record['settings']['env']}",
            dir=run_directory,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
    except wandb.Error as error:
        raise UserError(f"--wandb: {error}\nRun `wandb login`, or set WANDB_MODE=offline.") from error
    config = {
        name: Path(value).name if isinstance(value, str) and name != "env" else value
        for name, value in record["settings"].items()
    }
    data = record["data"] and {name: value for name, value in record["data"].items() if name != "source"}
    run.config.update(config | {"seed": seed, "algorithm": record["algorithm"], "data": data}, allow_val_change=True)
    return run
