"""Commands that start, evaluate and report runs, and the checks of data, physics and models."""

from edge_of_reach.experiments.loading import LoadedRun, load_run

__all__ = ["LoadedRun", "load_run"]
