"""Makes a paper's tables (Markdown, LaTeX, CSV), statistics and figures (PDF, PNG) from run directories."""

import dataclasses
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure

from edge_of_reach.errors import UserError
from edge_of_reach.experiments import comparison, paper_tables, plotting, report_figures, tables
from edge_of_reach.experiments.comparison import Entry
from edge_of_reach.experiments.run_groups import Group, find_groups
from edge_of_reach.experiments.seed_statistics import bootstrap_interval, interquartile_mean
from edge_of_reach.training import storage
from edge_of_reach.training.cli import exit_on_user_error
from edge_of_reach.training.run_identity import Record, get_data_label, sanitize_name

MAX_PAIRED_METHODS = 20


@dataclasses.dataclass(frozen=True)
class Options:
    runs: tyro.conf.Positional[tuple[str, ...]] = ("runs",)  # Directories to search for runs.
    out: str = "figures/report"  # Output directory of the tables and figures.
    curves: bool = True  # Plot learning curves and performance profiles.
    labels: dict[str, str] = dataclasses.field(default_factory=dict)  # Pairs of a method or dataset and its new name.
    against: str | None = None  # Also plot the final score against this numeric flag, such as eta.


def get_published_score(record: Record) -> str | None:
    if not (row := comparison.find_published_row(record)):
        return None
    score = " ± ".join(filter(None, (row["score"], row["deviation"])))
    return f"{score} (on the original data)" if record["data"]["kind"] == "replica" else score


def summarize_seeds(entry: Entry) -> dict[str, Any]:
    group, measure, values = entry.group, entry.measure, entry.values
    final_scores = {seed: result.scores.get(measure) for seed, result in sorted(group.seeds.items())}
    num_counted = sum(result.status == "failed" or measure in result.scores for result in group.seeds.values())
    low, high = bootstrap_interval(values) if len(values) > 1 else (None, None)

    def format_seed(seed: int) -> str:
        status, value = group.seeds[seed].status, final_scores[seed]
        return status if value is None else f"{value:.1f}" + ("" if status == "finished" else f" ({status})")

    return {
        "data": get_data_label(group.record),
        "algorithm": group.algorithm,
        "settings": group.settings or "preset",
        "measure": measure.removeprefix("eval_") or None,
        "seeds counted": num_counted,
        "mean": float(values.mean()) if len(values) else None,
        "deviation": float(values.std(ddof=1)) if len(values) > 1 else None,
        "IQM": float(interquartile_mean(values)) if len(values) else None,
        "IQM 2.5%": low,
        "IQM 97.5%": high,
        "published": get_published_score(group.record),
        "every seed": "; ".join(f"seed {seed}: {format_seed(seed)}" for seed in final_scores),
    }


def write_table(path: Path, rows: tables.Rows, csv_rows: tables.Rows | None = None, **latex_options: Any) -> None:
    """Write `rows` in each format. Without rows, remove the files, which an earlier report may have left."""
    formats = {
        ".md": lambda: tables.to_markdown(rows),
        ".tex": lambda: tables.to_latex(rows, **latex_options),
        ".csv": lambda: tables.to_csv(csv_rows or rows),
    }
    for suffix, format_table in formats.items():
        if rows:
            with storage.atomic_write(path.with_suffix(suffix)) as temporary_path:
                temporary_path.write_text(format_table(), encoding="utf-8", newline="")
        else:
            path.with_suffix(suffix).unlink(missing_ok=True)


def write_figure(directory: Path, name: str, figure: Figure | None) -> None:
    """Without a figure, remove its files."""
    for path in (directory / f"{sanitize_name(name)}.{suffix}" for suffix in ("png", "pdf")):
        if figure is None:
            path.unlink(missing_ok=True)
            continue
        plotting.save_figure(path, figure)
        figure.set_layout_engine("none")  # the next format reuses this layout


def group_by_dataset(entries: list[Entry]) -> dict[str, list[Entry]]:
    return {
        name: [entry for entry in entries if entry.dataset == name] for name in {entry.dataset for entry in entries}
    }


def find_swept_entries(groups: list[Group], name: str | None) -> list[Entry]:
    """The entries that have a final value and a number for the flag `name`, as methods without that flag."""
    if name is None:
        return []
    groups = [group for group in groups if type(group.record["settings"].get(name)) in (int, float)]
    if not (entries := [entry for entry in comparison.make_entries(groups, name) if len(entry.values)]):
        raise UserError(f"--against={name}: no finished run has a numeric flag of that name.")
    return entries


def write_report(options: Options) -> list[dict[str, Any]]:
    """Write all tables and figures. Return the rows of the per-seed table."""
    groups, directory = find_groups(options.runs), Path(options.out)
    swept_name = options.against and options.against.lstrip("-").replace("-", "_")
    entries, swept_entries = comparison.make_entries(groups), find_swept_entries(groups, swept_name)
    comparison.check_labels(entries + swept_entries, options.labels)
    entries, swept_entries = (comparison.rename_entries(x, options.labels) for x in (entries, swept_entries))
    datasets, task_scores = comparison.get_task_scores(entries)
    task_scores = task_scores if len(datasets) > 1 else {}

    rows = [summarize_seeds(Entry("", "", group, measure)) for group in groups for measure in group.measures]
    write_table(directory / "scores", rows)
    csv_rows = list(map(paper_tables.summarize_entry, entries))
    main_table = paper_tables.make_main_table(entries)
    entries_by_dataset = group_by_dataset(entries)
    footer_size = len(main_table) - len(entries_by_dataset)
    write_table(directory / "table", main_table, csv_rows, booktabs=True, footer_size=footer_size)
    write_table(directory / "aggregate", paper_tables.make_aggregate_table(task_scores), booktabs=True)
    paired_scores = task_scores if len(task_scores) <= MAX_PAIRED_METHODS else {}
    write_table(directory / "improvement", paper_tables.make_improvement_table(paired_scores), booktabs=True)

    styles, swept_styles = map(report_figures.make_styles, (entries, swept_entries))
    if options.curves:
        for dataset, own_entries in entries_by_dataset.items():
            write_figure(directory, f"curves_{dataset}", report_figures.plot_curves(own_entries, styles))
        write_figure(directory, "profiles", report_figures.plot_profiles(task_scores, styles) if task_scores else None)
    for dataset, own_entries in group_by_dataset(swept_entries).items():
        figure = report_figures.plot_sensitivity(own_entries, str(swept_name), swept_styles)
        write_figure(directory, f"{swept_name}_{dataset}", figure)
    return rows


def main() -> None:
    with exit_on_user_error():
        options = tyro.cli(Options, description=__doc__)
        print(tables.to_markdown(write_report(options)))
        print(Path(options.out, "table.md").read_text("utf-8") + f"\nSaved in {options.out}")


if __name__ == "__main__":
    main()
