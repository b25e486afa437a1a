"""The tables of a paper: datasets by methods, and statistics across the datasets."""

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np

from edge_of_reach.experiments.comparison import Entry, find_published_row, get_task_scores
from edge_of_reach.experiments.seed_statistics import (
    compute_improvement_probability,
    compute_task_iqm,
    stratified_interval,
)
from edge_of_reach.experiments.tables import Bold

Row = dict[str, Any]
Cells = dict[tuple[str, str], Row]  # summaries by dataset and method
AVERAGE_ROW = "Average score"


class PaperColumn(NamedTuple):
    heading: str
    preceding_method: str
    cells: dict[str, str]  # by row name


def summarize_entry(entry: Entry) -> Row:
    values, published = entry.values, find_published_row(entry.group.record) or {}
    return {
        "dataset": entry.dataset,
        "method": entry.method,
        "measure": entry.measure.removeprefix("eval_"),
        "seeds": len(values),
        "mean": float(values.mean()) if len(values) else None,
        "std": float(values.std(ddof=1)) if len(values) > 1 else None,
        **{
            f"paper {name}": float(published[key]) if published.get(key) else None
            for name, key in (("mean", "score"), ("std", "deviation"))
        },
    }


def format_score(mean: float | None, std: float | None) -> str:
    return " ± ".join(f"{value:.1f}" for value in (mean, std) if value is not None)


def make_paper_columns(entries: list[Entry], cells: Cells, scored_datasets: list[str]) -> list[PaperColumn]:
    """One column for each of the paper's methods, under the paper's name for it: its scores are not of our variants."""
    entries_by_name, columns = collections.defaultdict(list), []
    for entry in entries:
        if published := find_published_row(entry.group.record):
            entries_by_name[published["method"]].append(entry)
    for name, variants in entries_by_name.items():
        summaries = {entry.dataset: cells[entry[:2]] for entry in variants}
        texts = {dataset: format_score(row["paper mean"], row["paper std"]) for dataset, row in summaries.items()}
        if scored_datasets and summaries.keys() >= {*scored_datasets}:
            average = np.mean([summaries[dataset]["paper mean"] for dataset in scored_datasets])
            texts[AVERAGE_ROW] = format_score(float(average), None)
        columns.append(PaperColumn(f"{name} (paper, original data)", variants[-1].method, texts))
    return columns


def make_main_table(entries: list[Entry]) -> list[Row]:
    """Mean ± standard deviation, with the best in bold. The average is given for the methods that have every score."""
    cells = {entry[:2]: summarize_entry(entry) for entry in entries}
    methods = dict.fromkeys(entry.method for entry in entries)
    scored_datasets, task_scores = get_task_scores(entries)
    datasets = sorted({entry.dataset for entry in entries})
    rows = [({method: cells[name, method] for method in methods if (name, method) in cells}, name) for name in datasets]
    if len(scored_datasets) > 1 and task_scores:
        averages = {
            method: {"mean": float(np.mean([cells[name, method]["mean"] for name in scored_datasets]))}
            for method in task_scores
        }
        rows.append((averages, AVERAGE_ROW))
    paper_columns = make_paper_columns(entries, cells, scored_datasets)
    table = []
    for row_cells, name in rows:
        is_return = name not in scored_datasets and any(cell.get("seeds") for cell in row_cells.values())
        row: Row = {"Dataset": f"{name}, return" if is_return else name}
        means = [round(cell["mean"], 1) for cell in row_cells.values() if cell["mean"] is not None]
        for method in methods:
            cell = row_cells.get(method, {})
            text = format_score(cell.get("mean"), cell.get("std"))
            row[method] = Bold(text) if text and len(means) > 1 and round(cell["mean"], 1) == max(means) else text
            row |= {
                column.heading: column.cells.get(name, "")
                for column in paper_columns
                if column.preceding_method == method
            }
        table.append(row)
    return table


def make_aggregate_table(task_scores: dict[str, list[np.ndarray]]) -> list[Row]:
    """The IQM over all runs of each method. With unequal numbers of seeds, it would weight the datasets unequally."""
    rows = []
    for method, scores in task_scores.items():
        if len({len(values) for values in scores}) == 1:
            low, high = stratified_interval(compute_task_iqm, scores)
            rows.append(
                {
                    "method": method,
                    "datasets": len(scores),
                    "seeds": len(scores[0]),
                    "IQM": float(compute_task_iqm(scores)),
                    "2.5%": low,
                    "97.5%": high,
                }
            )
    return rows


def make_improvement_table(task_scores: dict[str, list[np.ndarray]]) -> list[Row]:
    """For each pair of methods, the probability in percent that a run of X beats a run of Y on a random dataset."""
    rows = []
    for (y, y_scores), (x, x_scores) in itertools.combinations(task_scores.items(), 2):
        interval = stratified_interval(compute_improvement_probability, x_scores, y_scores)
        values = (float(compute_improvement_probability(x_scores, y_scores)), *interval)
        rows.append(
            {"X": x, "Y": y}
            | {
                name: value and 100 * value
                for name, value in zip(("P(X > Y), %", "2.5%", "97.5%"), values, strict=True)
            }
        )
    return rows
