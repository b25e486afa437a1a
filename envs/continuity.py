"""Statistical evidence of time order and of unflagged resets, on samples of bounded size and in any units."""

import math

import numpy as np

SAMPLE_SIZE = 4096
MIN_SAMPLE_SIZE = 200  # fewer steps cannot show that a dependence is absent
INTERLEAVING_LAGS = (*range(2, 257), 512, 1024, 2048, 4096)  # numbers of parallel environments
RESET_SCAN_SIZE = 50_000


def sample_indices(indices: np.ndarray, count: int = SAMPLE_SIZE) -> np.ndarray:
    """At most `count` of `indices`, the same on every call. A stride could alias with the episode length."""
    if len(indices) <= count:
        return indices
    return indices[np.sort(np.random.default_rng(0).choice(len(indices), count, replace=False))]


def _divide(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """`values / scale`, and 0 for a coordinate whose scale is 0."""
    return values / np.where(scale > 0, scale, np.inf)


def _standardize(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64)
    return _divide(values - values.mean(axis=0), values.std(axis=0))


def are_approximately_linked(obs: np.ndarray, next_obs: np.ndarray, steps: np.ndarray) -> bool:
    """Whether `next_obs[t]` is `obs[t + 1]` up to noise or rounding, for t in `steps`."""
    index = sample_indices(steps)
    gap = np.abs(next_obs[index] - obs[index + 1]).mean(axis=0)
    step_size = np.abs(next_obs[index] - obs[index]).mean(axis=0)
    varies = step_size > 0
    return bool(varies.any() and (gap[varies] / step_size[varies]).mean() < 0.9)


def is_independent_of_predecessor(obs: np.ndarray, actions: np.ndarray, steps: np.ndarray) -> bool:
    """Whether no coordinate of `obs[t + 1]` correlates with one of `obs[t]` or `actions[t]`, or its square."""
    index = sample_indices(steps)
    if len(index) < MIN_SAMPLE_SIZE:
        return False
    inputs = _standardize(np.hstack([obs[index], actions[index]])).clip(-3, 3)
    targets = _standardize(obs[index + 1]).clip(-3, 3)
    z_scores = np.abs(_standardize(np.hstack([inputs, inputs**2])).T @ targets) / math.sqrt(len(index))
    # The largest of n standard normal variables is near sqrt(2 log 2n).
    return bool(targets.any() and z_scores.max() < math.sqrt(2 * math.log(2 * z_scores.size)) + 1.5)


def find_interleaving(obs: np.ndarray, actions: np.ndarray, ends: np.ndarray) -> int | None:
    """A lag k > 1 at which step t predicts `obs[t + k]` far better than it predicts `obs[t + 1]`, if any."""
    index = sample_indices(np.flatnonzero(~ends), 1024)
    end_indices = np.flatnonzero(ends)
    steps_left = end_indices[np.searchsorted(end_indices, index)] - index
    lags = [lag for lag in INTERLEAVING_LAGS if (steps_left >= lag).sum() >= MIN_SAMPLE_SIZE]
    if not lags:
        return None
    scale = obs[index].std(axis=0)

    def compute_distance(lag: int) -> float:
        start = index[steps_left >= lag]
        start = start[:: len(start) // MIN_SAMPLE_SIZE]
        return float(_divide(np.abs(obs[start + lag] - obs[start]).mean(axis=0), scale).mean())

    best_lag = min(lags, key=compute_distance)
    start = index[steps_left >= best_lag]
    inputs = _standardize(np.hstack([obs[start], actions[start]]))

    def compute_unexplained_variance(lag: int) -> np.ndarray:
        targets = _standardize(obs[start + lag])
        return np.mean((targets - inputs @ np.linalg.lstsq(inputs, targets)[0]) ** 2, axis=0)

    errors, lagged_errors = compute_unexplained_variance(1), compute_unexplained_variance(best_lag)
    is_better, is_worse = 2 * lagged_errors + 0.05 < errors, lagged_errors > errors + 0.1
    return best_lag if is_better.mean() > 0.1 and not is_worse.any() else None


def rank_step_sizes(obs: np.ndarray, next_obs: np.ndarray, candidates: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For a sample of `candidates`, the fraction of the other `steps` that change the observation less."""
    reference = np.setdiff1d(sample_indices(steps), candidates, assume_unique=True)
    candidates = sample_indices(candidates)
    if not len(reference):
        return np.zeros(len(candidates))
    changes = [np.abs(next_obs[index] - obs[index]) for index in (reference, candidates)]
    reference_sizes, sizes = (_divide(change, changes[0].mean(axis=0)).max(axis=1) for change in changes)
    return np.searchsorted(np.sort(reference_sizes), sizes) / len(reference)


def rank_start_similarity(obs: np.ndarray, next_obs: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """For a sample of `candidates`, the fraction of observations that are farther from the very first one."""
    reference = obs[sample_indices(np.arange(len(obs)))]
    reference_distances, distances = (
        _divide(np.abs(values - obs[0]), reference.std(axis=0)).mean(axis=1)
        for values in (reference, next_obs[sample_indices(candidates)])
    )
    return 1 - np.searchsorted(np.sort(reference_distances), distances, side="right") / len(reference)


def are_resets(obs: np.ndarray, next_obs: np.ndarray, candidates: np.ndarray, steps: np.ndarray) -> bool:
    """Whether `candidates`, at which resets are expected, jump farther than other `steps` or land near the start."""
    if not len(candidates):
        return False
    step_ranks = rank_step_sizes(obs, next_obs, candidates, steps)
    standard_error = math.sqrt(1 / 12 / len(step_ranks))  # ranks of ordinary steps are uniform
    mean_rank = max(step_ranks.mean(), rank_start_similarity(obs, next_obs, candidates).mean())
    return bool(mean_rank > min(0.5 + 3 * standard_error, 0.95))


def find_reset_period(obs: np.ndarray, next_obs: np.ndarray) -> int | None:
    """The length of the episodes, if the data consists of five or more of one length with visible resets."""
    count = len(obs)
    small_divisors = [divisor for divisor in range(2, math.isqrt(count) + 1) if count % divisor == 0]
    steps = sample_indices(np.arange(count - 1), 1024)
    for period in sorted({*small_divisors, *(count // divisor for divisor in small_divisors)}):
        candidates = np.arange(period - 1, count - 1, period)[:256]
        if len(candidates) >= 4:
            ranks = rank_step_sizes(obs, next_obs, candidates, steps[(steps + 1) % period > 0])
            if np.quantile(ranks, 0.25, method="lower") > 0.95:
                return period
    return None


def find_jumps(obs: np.ndarray, next_obs: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The `steps` at which most coordinates jump at once, if they recur as often as resets would.

    A collision, a wrapped angle or a new goal moves a minority of the coordinates.
    """
    index = steps[:RESET_SCAN_SIZE]
    if len(index) < MIN_SAMPLE_SIZE:
        return index[:0]
    change = np.abs(next_obs[index] - obs[index])
    sample = sample_indices(np.arange(len(index)))
    typical_change = np.quantile(change[sample], 0.95, axis=0)
    varies = typical_change > 0
    is_large = change > np.maximum(3 * typical_change, obs[index[sample]].std(axis=0))
    jumps = index[is_large[:, varies].sum(axis=1) > max(1, varies.sum() / 2)]
    return jumps if len(jumps) >= max(2, len(index) / 4000) else index[:0]
