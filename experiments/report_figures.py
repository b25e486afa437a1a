"""The figures of a report: learning curves, performance profiles, and final scores against a hyperparameter."""

import collections
import itertools
import re
import textwrap
from functools import partial
from typing import Any

import matplotlib.colors
import matplotlib.ticker
import numpy as np
from matplotlib.figure import Figure

from edge_of_reach.experiments import plotting
from edge_of_reach.experiments.comparison import Entry
from edge_of_reach.experiments.seed_statistics import bootstrap_mean_band, compute_profile, stratified_interval

Styles = dict[str, dict[str, Any]]  # by method, the keyword arguments of its lines
MAX_BAND_POINTS = 150
LINE_STYLES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))


def make_styles(entries: list[Entry]) -> Styles:
    """An algorithm has one color. Its methods differ in dashes, and past four of them in brightness too."""
    methods_by_algorithm = collections.defaultdict(list)
    for method, algorithm in {entry.method: entry.group.record["algorithm"] for entry in entries}.items():
        methods_by_algorithm[algorithm].append(method)
    styles, other_styles = {}, itertools.cycle(itertools.product(range(len(LINE_STYLES)), plotting.OTHER_COLORS))
    for algorithm, methods in methods_by_algorithm.items():
        is_builtin = algorithm in plotting.ALGORITHM_COLORS
        offset, color = (0, plotting.ALGORITHM_COLORS[algorithm]) if is_builtin else next(other_styles)
        for index, method in enumerate(methods):
            whiteness = 0.8 * (index - index % len(LINE_STYLES)) / len(methods)
            rgb = tuple(x + whiteness * (1 - x) for x in matplotlib.colors.to_rgb(color))
            styles[method] = {"color": rgb, "linestyle": LINE_STYLES[(offset + index) % len(LINE_STYLES)]}
    return styles


def parse_curve(text: str, name: str, epochs: int) -> np.ndarray:
    """One metric by epoch, from a metrics.jsonl. A regular expression is several times faster than a JSON parser."""
    pattern = rf'\{{(?:.*"{re.escape(name)}":\s*(-?\d[^,}}]*)[,}}])?.*'
    values = [float(value) if value else np.nan for value in re.findall(pattern, text)[:epochs]]
    return np.array(values + [np.nan] * (epochs - len(values)))


def plot_mean(axes: Any, x: np.ndarray, curves: np.ndarray, style: dict[str, Any]) -> Any:
    """Plot the mean and band of `curves` [seeds, T] where all seeds have a value, and each seed if some lack one."""
    is_shared, has_value = ~np.isnan(curves).any(axis=0), ~np.isnan(curves).all(axis=0)
    for curve in curves if (is_shared != has_value).any() else ():
        axes.plot(x[~np.isnan(curve)], curve[~np.isnan(curve)], **style, alpha=0.4, linewidth=0.6)
    x, curves = x[is_shared], curves[:, is_shared]
    if len(curves) > 1 and len(x):
        index = np.unique(np.linspace(0, len(x) - 1, MAX_BAND_POINTS).round().astype(int))
        axes.fill_between(
            x[index], *bootstrap_mean_band(curves[:, index]), color=style["color"], alpha=0.2, linewidth=0
        )
    return axes.plot(x, curves.mean(axis=0), **style, marker="o" if len(x) == 1 else "", linewidth=1.4)[0]


def make_panels(title: str, num_panels: int) -> tuple[Figure, Any]:
    figure, [panels] = plotting.make_figure(1, num_panels, (4.6, 3.2))
    figure.suptitle(textwrap.fill(title, 60 * num_panels))
    return figure, panels


def add_legend(figure: Figure, lines: dict[str, Any]) -> None:
    labels = [textwrap.fill(label, 60) for label in lines]
    num_columns = max(1, int(15 * figure.get_figwidth()) // (8 + min(60, max(map(len, labels)))))
    line_count = sum(label.count("\n") + 1.5 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.14 * line_count / num_columns)
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=num_columns, fontsize=8, handlelength=3)


def get_axis_label(measure: str) -> str:
    return "Normalized score" if measure == "eval_score" else "Return"


def plot_curves(entries: list[Entry], styles: Styles) -> Figure:
    """The learning curves of one dataset's entries."""
    figure, (score_axes, q_axes) = make_panels(entries[0].dataset, 2)
    lines = {}
    for entry in entries:
        settings, measure = entry.group.record["settings"], entry.measure
        files = [result.path / "metrics.jsonl" for result in entry.group.seeds.values()]
        texts = [file.read_text("utf-8", errors="replace") if file.exists() else "" for file in files]
        if not measure:  # no seed has ended, so only the metrics show whether the task has a score
            measure = "eval_score" if any(re.search(r'"eval_score":\s*-?\d', text) for text in texts) else "eval_return"
        updates = np.arange(1, settings["epochs"] + 1) * settings["updates_per_epoch"]
        for axes, name in ((score_axes, measure), (q_axes, "q_mean")):
            curves = np.array([parse_curve(text, name, settings["epochs"]) for text in texts])
            lines[entry.method] = plot_mean(axes, updates, curves, styles[entry.method])
    if (data_score := (entries[0].group.record["data"] or {}).get("behaviour", {}).get(measure)) is not None:
        lines["Dataset"] = score_axes.axhline(data_score, color="black", linestyle=":", linewidth=1)
    for axes, label in ((score_axes, get_axis_label(measure)), (q_axes, "Mean Q")):
        axes.set(xlabel="Updates", ylabel=label)
        axes.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
    if max(map(abs, q_axes.get_ylim())) > 3000:  # diverging values would flatten the other curves
        plotting.set_log_scale(q_axes, linear_threshold=100)
    q_axes.set_visible(any(len(line.get_xdata()) for line in q_axes.lines))  # behavior cloning has no Q
    add_legend(figure, lines)
    return figure


def plot_profiles(task_scores: dict[str, list[np.ndarray]], styles: Styles) -> Figure:
    all_scores = np.concatenate([values for scores in task_scores.values() for values in scores])
    thresholds = np.linspace(min(0, all_scores.min()), all_scores.max(), 101)
    figure, [axes] = make_panels("Performance profiles", 1)
    lines = {}
    for method, scores in task_scores.items():
        [lines[method]] = axes.plot(thresholds, compute_profile(scores, thresholds), **styles[method])
        if (band := stratified_interval(partial(compute_profile, thresholds=thresholds), scores))[0]:
            axes.fill_between(thresholds, *band, color=styles[method]["color"], alpha=0.2, linewidth=0)
    axes.set(xlabel="Normalized score τ", ylabel="Fraction of runs above τ")
    add_legend(figure, lines)
    return figure


def plot_sensitivity(entries: list[Entry], name: str, styles: Styles) -> Figure:
    """The final values of one dataset's entries against their flag `name`, whose values are evenly spaced."""
    ticks = sorted({entry.group.record["settings"][name] for entry in entries})
    figure, [axes] = make_panels(entries[0].dataset, 1)
    lines = {}
    for method in dict.fromkeys(entry.method for entry in entries):
        points = sorted(
            (
                ticks.index(entry.group.record["settings"][name]),
                entry.values.mean(),
                *bootstrap_mean_band(entry.values[:, None])[:, 0],
            )
            for entry in entries
            if entry.method == method
        )
        x, mean, low, high = np.array(points).T
        [lines[method]] = axes.plot(x, mean, **styles[method], marker="o")
        axes.vlines(x, low, high, color=styles[method]["color"], alpha=0.6)
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=name, ylabel=f"Final {get_axis_label(entries[0].measure).lower()}")
    add_legend(figure, lines)
    return figure
