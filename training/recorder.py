"""Evaluates a run's epochs on worker threads, and writes their metrics, policies and results in order."""

import collections
import concurrent.futures
import contextlib
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from edge_of_reach.common import Params
from edge_of_reach.system import count_cores
from edge_of_reach.training import formats, storage
from edge_of_reach.training.logs import TensorBoardLog, logger, start_wandb_run
from edge_of_reach.training.member import Member

STOP_TIMEOUT_SECONDS = 10.0  # how long a stopping run waits for its evaluations


def get_scores(metrics: dict[str, Any]) -> dict[str, float]:
    """The returns and scores among `metrics`, under short names."""
    return {
        name.removeprefix("eval_"): value
        for name, value in metrics.items()
        if name.endswith(("_return", "_score")) and value is not None
    }


class Entry(NamedTuple):
    """One seed's epoch that is not written yet."""

    seed: int
    line: dict[str, Any]
    params: Params
    status: str  # finished, diverged, or empty while the seed is running
    evaluation: concurrent.futures.Future | None


class EvaluationPool(concurrent.futures.ThreadPoolExecutor):
    """The evaluation threads of all members. Leaving it does not wait for an evaluation that hangs."""

    def __init__(self, stop_requests: list[BaseException], num_seeds: int) -> None:
        super().__init__(count_cores())
        self.stop_requests, self.stop_deadline = stop_requests, math.inf
        self.max_pending_per_seed = 1 + -(-2 * count_cores() // num_seeds)

    def is_past_deadline(self) -> bool:
        if self.stop_requests:
            self.stop_deadline = min(self.stop_deadline, time.monotonic() + STOP_TIMEOUT_SECONDS)
        return time.monotonic() > self.stop_deadline

    def __exit__(self, *_: Any) -> None:
        self.shutdown(wait=False, cancel_futures=True)


class Recorder:
    """An evaluation that raises, or outlasts a stop request, is deferred: the next call of the run repeats it."""

    def __init__(self, member: Member) -> None:
        self.member, self.config, self.directory, self.policy = member, member.config, member.directory, member.policy
        self.running_seeds: list[int] = []
        self.queue: collections.deque[Entry] = collections.deque()
        self.unsaved_params: dict[int, Params] = {}
        self.latest_values: dict[int, dict[str, float]] = collections.defaultdict(dict)  # by seed, for the progress bar

    def recover(self, params: Params) -> None:
        """Make the files consistent with the newest checkpoint, whose policies are `params`."""
        for index, seed in enumerate(self.member.seeds):
            self._recover_seed(
                seed, self.member.checkpoints.step, jax.tree.map(lambda x, index=index: x[index], params)
            )

    def _recover_seed(self, seed: int, step: int, params: Params) -> None:
        directory, epochs = self.directory, self.config.epochs
        for path in sorted(directory.get_seed_path(seed).glob("deferred_evaluation_*.npz")):
            arrays = storage.read_arrays(path)
            if arrays["epoch"] <= step:
                deferred_params = formats.from_named_arrays({"params": params}, arrays, path)["params"]
                self._complete_line(seed, int(arrays["epoch"]), deferred_params, str(arrays["status"]))
            path.unlink()
        result = directory.read_latest_result(seed)
        if result and result["status"] == "finished" and result["epoch"] < epochs:
            directory.archive_result(seed, result["epoch"])
        elif result and result["epoch"] > step:  # training is about to repeat it
            (result["folder"] / "result.json").unlink()
        directory.truncate_metrics(seed, step)
        if not directory.read_result(seed, epochs):
            if step == epochs:
                self._complete_line(seed, step, params, "finished")
            else:
                self.running_seeds.append(seed)

    def _complete_line(self, seed: int, epoch: int, params: Params, status: str) -> None:
        lines = self.directory.read_metrics(seed)
        scores = self._evaluate(params, seed, epoch)
        lines[epoch - 1] |= scores
        self.directory.write_metrics(seed, lines)
        if status:
            self._write_result(Entry(seed, lines[epoch - 1], params, status, None), scores)

    def _evaluate(self, params: Params, seed: int, epoch: int) -> dict[str, float]:
        scores = self.policy.evaluate(params, seed, epoch) if self.policy.evaluate else {}
        return {name: float(value) for name, value in scores.items()}

    def start(self, evaluations: EvaluationPool, cleanup: contextlib.ExitStack) -> None:
        self.evaluations, self.trackers = evaluations, {seed: list[Any]() for seed in self.running_seeds}
        first_update = self.member.checkpoints.step * self.config.updates_per_epoch + 1
        for seed, trackers in self.trackers.items():
            if self.config.wandb:
                trackers.append(start_wandb_run(self.directory.path, self.member.record, seed))
            if self.config.tensorboard:
                trackers.append(TensorBoardLog(self.directory.get_seed_path(seed), first_update))
            for tracker in trackers:
                cleanup.callback(tracker.finish)
        # The first export runs the actor. On a CPU it would queue behind a running epoch, and so would a stop's save.
        zeros = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), self.member.carry_shapes.policy_params)
        self.policy.export(zeros, self.config.seed)

    def report(self, epoch: int, output: Any, seconds: float) -> None:
        config = self.config
        for seed in list(self.running_seeds):
            metrics, params, is_finite = jax.tree.map(lambda x, seed=seed: x[seed - config.seed], output)
            line = {"epoch": epoch, "update": epoch * config.updates_per_epoch, **metrics, "epoch_seconds": seconds}
            status = "diverged" if not is_finite else "finished" if epoch == config.epochs else ""
            if status:
                self.running_seeds.remove(seed)
            is_due = self.policy.evaluate and (status or epoch % config.eval_every == 0)
            evaluation = self.evaluations.submit(self._evaluate, params, seed, epoch) if is_due else None
            self.queue.append(Entry(seed, line, params, status, evaluation))
        self._write_entries(max_pending=self.evaluations.max_pending_per_seed * config.num_seeds)

    def flush(self) -> None:
        self._write_entries(max_pending=0)
        for seed in list(self.unsaved_params):
            self._save_policy(seed, self.unsaved_params[seed])

    def _write_entries(self, max_pending: int) -> None:
        """Write every entry that is ready, and wait until at most `max_pending` evaluations are left."""
        while self.queue:
            evaluation = self.queue[0].evaluation
            if evaluation is None or evaluation.done() or self.evaluations.is_past_deadline():
                self._write_entry(self.queue.popleft())
            elif sum(entry.evaluation is not None for entry in self.queue) > max_pending:
                concurrent.futures.wait([evaluation], timeout=0.1)
            else:
                return

    def _write_entry(self, entry: Entry) -> None:
        seed, line, self.unsaved_params[seed], status, evaluation = entry
        scores, is_deferred = {}, evaluation is not None and not evaluation.done()
        if evaluation and not is_deferred:
            if error := evaluation.exception():
                self.evaluations.stop_requests.append(error)
                is_deferred = True
            else:
                scores = evaluation.result()
        line |= scores
        self.directory.append_metrics(seed, line)
        for tracker in self.trackers[seed]:
            tracker.log(line, step=line["epoch"])
        self.latest_values[seed] |= ({"Q": line["q_mean"]} if "q_mean" in line else {}) | get_scores(line)
        if is_deferred:
            arrays = formats.to_named_arrays({"params": entry.params}) | {"epoch": line["epoch"], "status": status}
            storage.write_arrays(self._get_path(seed, f"deferred_evaluation_{line['epoch']:09}.npz"), arrays)
        elif status:
            self._write_result(entry, scores)

    def _write_result(self, entry: Entry, scores: dict[str, float]) -> None:
        seed, epoch = entry.seed, entry.line["epoch"]
        self._save_policy(seed, entry.params)
        result = {"seed": seed, "status": entry.status, "epoch": epoch, "update": entry.line["update"]}
        storage.write_json(
            self._get_path(seed, "result.json"), result | {"eval_return": None, "eval_score": None} | scores
        )
        if entry.status == "diverged":
            logger.warning(f"Seed {seed} diverged in epoch {epoch}. Its metrics and last finite policy are kept.")

    def _save_policy(self, seed: int, params: Params) -> None:
        self.unsaved_params.pop(seed, None)
        self.directory.sync_metrics(seed)
        storage.write_arrays(self._get_path(seed, "policy.npz"), self.policy.export(params, seed))

    def _get_path(self, seed: int, name: str) -> Path:
        return self.directory.get_seed_path(seed) / name
