"""Summaries of a result over seeds, and across tasks as Agarwal et al. (2021) define them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

TaskScores = Sequence[np.ndarray]  # for each task, [..., seeds]


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half along the last axis, trimming ⌊n / 4⌋ values at each end."""
    trim_count = values.shape[-1] // 4
    return np.sort(values)[..., trim_count : values.shape[-1] - trim_count].mean(axis=-1)


def bootstrap_interval(values: np.ndarray, statistic: Any = interquartile_mean) -> list[float]:
    """The 95% percentile interval over 10,000 resamples."""
    resamples = np.random.default_rng(0).choice(values, (10_000, len(values)))
    return np.quantile(statistic(resamples), [0.025, 0.975]).tolist()


def compute_task_iqm(scores: TaskScores) -> np.ndarray:
    return interquartile_mean(np.concatenate(scores, axis=-1))


def compute_profile(scores: TaskScores, thresholds: np.ndarray) -> np.ndarray:
    """The performance profile [..., thresholds]: the fraction of runs above each, averaged over tasks."""
    return np.mean([(values[..., None] > thresholds).mean(axis=-2) for values in scores], axis=0)


def compute_improvement_probability(scores: TaskScores, other_scores: TaskScores) -> np.ndarray:
    """P(X > Y) for one run of each, averaged over tasks. A tie counts as a half."""
    signs = (np.sign(x[..., None] - y[..., None, :]) for x, y in zip(scores, other_scores, strict=True))
    return np.mean([sign.mean(axis=(-2, -1)) for sign in signs], axis=0) / 2 + 0.5


def stratified_interval(statistic: Callable[..., np.ndarray], *methods: TaskScores) -> list[Any]:
    """The 95% percentile interval over resamples of each task's seeds, or Nones if a task has only one."""
    if any(len(values) == 1 for scores in methods for values in scores):
        return [None, None]
    rng = np.random.default_rng(0)
    resamples = ([rng.choice(values, (2000, len(values))) for values in scores] for scores in methods)
    return np.quantile(statistic(*resamples), [0.025, 0.975], axis=0).tolist()


def bootstrap_mean_band(curves: np.ndarray) -> np.ndarray:
    """The pointwise 95% percentile interval [2, T] of the mean of `curves` [seeds, T]."""
    counts = np.random.default_rng(0).multinomial(len(curves), np.ones(len(curves)) / len(curves), 1000)
    return np.quantile(curves.T @ counts.T / len(curves), [0.025, 0.975], axis=1)
