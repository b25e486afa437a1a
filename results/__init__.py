"""Published tables as data, and the figures measured by this project."""

import csv
from pathlib import Path


def published(table: str) -> list[dict[str, str]]:
    """The rows of `scores` or `rollouts`, as the paper gives them."""
    with (Path(__file__).parent / "published" / f"{table}.csv").open() as file:
        return list(csv.DictReader(file))
