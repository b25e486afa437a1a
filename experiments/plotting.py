"""The style of all figures, and saving one with its numbers."""

import platform
import re
from pathlib import Path
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from edge_of_reach.system import count_cores
from edge_of_reach.training import storage

COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")  # distinct to color-blind readers
ALGORITHM_COLORS = {
    **dict(ravl="#0072B2", mopo="#E69F00", mbpo_offline="#009E73", oracle_mbpo="#D55E00", mobile="#CC79A7"),
    **dict(morel="#56B4E9", combo="#882255", rambo="#999933", cql="#332288", edac="#117733", bc="#777777"),
    **dict(ravl_pixels="#0072B2", dr3="#AA4499", tandem="#44AA99"),
}
VARIANT_COLOR = "#7B3294"  # for a modified algorithm, beside the original
OTHER_COLORS = ("#000000", "#EE3377", "#8C510A", "#7B3294", "#00B8C4", "#B8A000")  # for users' own algorithms


def make_figure(
    num_rows: int, num_columns: int, panel_size: tuple[float, float] = (3.6, 3.0), **options: Any
) -> tuple[Figure, Any]:
    """A figure with axes [num_rows, num_columns]. Text is never parsed as TeX, since it may hold users' names."""
    style = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "text.parse_math": False}
    matplotlib.rcParams.update(style | {"legend.frameon": False, "pdf.fonttype": 42})  # type: ignore[arg-type]
    figure = Figure(figsize=(panel_size[0] * num_columns, panel_size[1] * num_rows), layout="constrained")
    return figure, figure.subplots(num_rows, num_columns, squeeze=False, **options)


def set_log_scale(axes: Any, linear_threshold: float | None = None) -> None:
    axes.set_yscale("symlog", linthresh=linear_threshold) if linear_threshold else axes.set_yscale("log")
    axes.autoscale(axis="y")
    bottom, top = axes.get_ylim()
    if sum(bottom <= tick <= top for tick in axes.get_yticks()) < 2:  # too few powers of 10 to read a value from
        axes.yaxis.set_major_locator(AutoLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def plot_seeds(axes: Any, curves: np.ndarray, label: str, color: str, x: np.ndarray | None = None) -> None:
    """Plot every seed as a thin line, under their mean."""
    x = np.arange(1, curves.shape[1] + 1) if x is None else x
    has_value = ~np.isnan(curves).all(axis=0)
    axes.plot(x[has_value], curves[:, has_value].T, color=color, alpha=0.3, linewidth=0.6)
    axes.plot(x[has_value], curves[:, has_value].mean(axis=0), color=color, label=label, linewidth=1.6)


def describe_hardware() -> str:
    cpu_info = Path("/proc/cpuinfo")
    cpu_names = re.findall(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    accelerator = "" if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind}, "
    cores = f"{count_cores()} core{'s' * (count_cores() > 1)}"
    return f"{accelerator}{cores} of {cpu_names[0] if cpu_names else platform.machine()}, jax {jax.__version__}"


def save_figure(path: Path, figure: Figure) -> None:
    with storage.atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def save_outputs(output_directory: str, name: str, numbers: dict[str, Any], figure: Figure | None = None) -> None:
    """Write `name.json` and `name.png`."""

    def round_value(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return jax.tree.map(round_value, value.tolist())
        return float(f"{value:.4g}") if isinstance(value, float) else value

    entries = {"hardware": describe_hardware()} | {
        key: jax.tree.map(round_value, value) for key, value in numbers.items()
    }
    lines = [storage.to_json({key: value})[1:-2] for key, value in entries.items()]
    with storage.atomic_write(Path(output_directory, f"{name}.json")) as temporary_path:
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if figure:
        save_figure(Path(output_directory, f"{name}.png"), figure)
    print(f"Saved {Path(output_directory, name)}.json{' and .png' if figure else ''}")
