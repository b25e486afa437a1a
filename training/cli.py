"""The command line made from a `Config`, and how a command exits."""

import argparse
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tyro

from edge_of_reach.errors import UserError
from edge_of_reach.training.config import RunConfig, to_flag
from edge_of_reach.training.devices import split_cpu_devices
from edge_of_reach.training.loop import Interrupted

C = TypeVar("C", bound=RunConfig)


def parse_config(cls: type[C], args: list[str] | None = None, description: str | None = None) -> C:
    """Parse flags. Those that select the preset are read first, so that `--help` shows its values."""
    args = sys.argv[1:] if args is None else args
    preset_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    preset_parser.add_argument("--env", nargs="?")
    for name in cls.preset_fields[1:]:
        preset_parser.add_argument(to_flag(name), action=argparse.BooleanOptionalAction)
    preset_values = {name: value for name, value in vars(preset_parser.parse_known_args(args)[0]).items() if value}
    config = tyro.cli(cls, args=args, default=cls(**preset_values), description=description)
    names = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    negated_names = {re.sub(r"(^|\.)no_", r"\1", name) for name in names}
    object.__setattr__(config, "explicit_names", frozenset(names | negated_names))
    return config


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit on a `UserError`, an I/O error or a stop signal with one message and no traceback."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:
        print("\nStopped. The same command resumes from here.", file=sys.stderr, flush=True)
        sys.stdout.flush()
        signal_number = interrupt.args[0] if isinstance(interrupt, Interrupted) else signal.SIGINT
        os._exit(128 + signal_number)  # without waiting for the epoch or an evaluation


def run_cli(cls: type[C], train: Callable[[C], Any], description: str | None) -> None:
    with exit_on_user_error():
        config = parse_config(cls, description=description)
        split_cpu_devices(config.num_seeds)
        train(config)
