"""Arranges groups of runs as datasets by methods. A method is an algorithm with the flags that tell it from another."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from edge_of_reach import results
from edge_of_reach.errors import UserError
from edge_of_reach.experiments.algorithm_files import TABLE3_ALGORITHMS
from edge_of_reach.experiments.run_groups import POOLED_FIELDS, Group
from edge_of_reach.training.run_identity import Record, get_data_label

# The names of the paper's tables, in their order.
DISPLAY_NAMES = {"mbpo_offline": "MBPO", "oracle_mbpo": "Oracle", "morel": "MOReL", "dr3": "DR3", "tandem": "Tandem"}
DISPLAY_NAMES |= {name: name.upper() for name in TABLE3_ALGORITHMS} | {"ravl_pixels": "RAVL (pixels)"}


class Entry(NamedTuple):
    """One method's result on one dataset."""

    dataset: str
    method: str
    group: Group
    measure: str

    @property
    def values(self) -> np.ndarray:
        """Each seed's final value. A diverged seed counts with its last finite policy. A failed one voids them all."""
        seeds = [result for _, result in sorted(self.group.seeds.items())]
        values = [result.scores[self.measure] for result in seeds if self.measure in result.scores]
        return np.array([] if any(result.status == "failed" for result in seeds) else values, float)


def find_published_row(record: Record) -> dict[str, str] | None:
    """The paper's score, for the package's own algorithms on the paper's data or a replica of it."""
    data, method = record["data"] or {}, DISPLAY_NAMES.get(record["algorithm"])
    if record["algorithm"] == "ravl_pixels" and record["settings"]["num_critics"] == 1:
        method = "Offline DreamerV2"
    if data.get("kind") not in ("d4rl", "vd4rl", "replica") or record["code"]:
        return None
    return next(
        (row for row in results.published("scores") if (row["dataset"], row["method"]) == (data["name"], method)), None
    )


def find_differing_names(groups: Iterable[Group]) -> set[str]:
    """The flags that differ between two groups on the same data, and that one of them sets."""
    groups_by_data = collections.defaultdict(list)
    for group in groups:
        groups_by_data[get_data_label(group.record)].append(group.record)
    return {
        name
        for records in groups_by_data.values()
        for name in {"env", *(name for record in records for name in record["changed"])} - {*POOLED_FIELDS}
        if len({format_value(record["settings"].get(name)) for record in records}) > 1
    }


def format_value(value: Any) -> str:
    return f"{value:.12g}" if type(value) in (int, float) else str(value)


def name_methods(groups: list[Group], omitted_name: str | None) -> list[str]:
    """The method of each of one algorithm's groups. Flags that differ only between datasets are its tuning."""
    algorithm: str = groups[0].record["algorithm"]
    labels = [[DISPLAY_NAMES.get(algorithm, algorithm) + group.algorithm.removeprefix(algorithm)] for group in groups]
    names = sorted(find_differing_names(groups) - {omitted_name})
    envs = [(get_data_label(group.record), group.record["settings"]["env"]) for group in groups]
    usual_envs = dict(reversed([pair for pair, _ in collections.Counter(envs).most_common()]))
    for name in names:
        values = [f"{name}={format_value(group.record['settings'].get(name))}" for group in groups]
        is_changed = [name in group.record["changed"] for group in groups]
        is_changed = [env != usual_envs[data] for data, env in envs] if name == "env" else is_changed
        changes = [value if flag else "" for value, flag in zip(values, is_changed, strict=True)]
        # A grid is named by its values, and an ablation by its changes: whichever needs fewer methods.
        candidates = (values, changes) if len(names) == 1 else (changes, values)
        for label, part in zip(labels, min(candidates, key=lambda parts: len({*parts})), strict=True):
            label.append(part)
    return [" ".join(filter(None, label)) for label in labels]


def make_entries(groups: list[Group], omitted_name: str | None = None) -> list[Entry]:
    """An entry for each measure of each group. No method's name has the flag `omitted_name`."""
    entries, ranks = [], {name: rank for rank, name in enumerate(DISPLAY_NAMES)}
    for algorithm in sorted(
        {group.record["algorithm"] for group in groups}, key=lambda x: (ranks.get(x, len(ranks)), x)
    ):
        own_groups = [group for group in groups if group.record["algorithm"] == algorithm]
        own_groups.sort(
            key=lambda group: [
                (name, value)
                for name, value in sorted(group.record["settings"].items())
                if name not in POOLED_FIELDS and type(value) in (int, float)
            ]
        )
        for group, method in zip(own_groups, name_methods(own_groups, omitted_name), strict=True):
            for measure in group.measures:
                suffix = f" {measure.removesuffix('_return')}" if len(group.measures) > 1 else ""
                entries.append(Entry(get_data_label(group.record), method + suffix, group, measure))
    counts = collections.Counter(entry[:2] for entry in entries)
    # Runs under different presets can have equal flags and still differ.
    return [
        entry._replace(method=f"{entry.method} (run {entry.group.record['id'][:6]})")
        if counts[entry[:2]] > 1 and not omitted_name
        else entry
        for entry in entries
    ]


def rename_entries(entries: list[Entry], labels: Mapping[str, str]) -> list[Entry]:
    return [
        Entry(labels.get(dataset, dataset), labels.get(method, method), group, measure)
        for dataset, method, group, measure in entries
    ]


def check_labels(entries: list[Entry], labels: Mapping[str, str]) -> None:
    names = dict.fromkeys(name for entry in entries for name in entry[:2])
    if unknown := labels.keys() - names.keys():
        raise UserError(f"--labels: no method or dataset is named {min(unknown)!r}. They are: {'; '.join(names)}")
    if len({entry[:2] for entry in rename_entries(entries, labels)}) < len({entry[:2] for entry in entries}):
        raise UserError("--labels gives two results the same dataset and method. Runs that differ are never pooled.")


def get_task_scores(entries: list[Entry]) -> tuple[list[str], dict[str, list[np.ndarray]]]:
    """The datasets that have a normalized score, and the seeds' scores on each for the methods that cover them all."""
    scores = {entry[:2]: entry.values for entry in entries if entry.measure == "eval_score" and len(entry.values)}
    datasets, methods = sorted({dataset for dataset, _ in scores}), dict.fromkeys(method for _, method in scores)
    return datasets, {
        method: [scores[dataset, method] for dataset in datasets]
        for method in methods
        if all((dataset, method) in scores for dataset in datasets)
    }
