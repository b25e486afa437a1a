"""ravl_pixels.py end to end, with the commands around it."""

import dataclasses
import json
import shutil
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ROOT, assert_same_run, read_metrics, require_success, run_command, run_python, to_flags

from edge_of_reach.algorithms import ravl_pixels
from edge_of_reach.envs import episodes
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import collect, evaluate, report, sweep
from edge_of_reach.experiments.figures import open_loop
from edge_of_reach.training import model_cache
from edge_of_reach.training.cli import parse_config
from edge_of_reach.training.run_identity import get_data_label, get_default_directory

AGENT = dict(epochs=2, updates_per_epoch=3, batch_size=2, width=8, depth=1, eval_episodes=1, eval_every=1)
MODEL = dict(channels=1, max_epochs=2, batch_size=4, sequence_length=6)
FLAGS = [*to_flags(AGENT | {f"model.{name}": value for name, value in MODEL.items()}), "--diagnostics"]


def test_from_collect_to_report(monkeypatch):
    facts = collect.collect_dataset(collect.Options("point2d-pixels", "data", steps=70))
    assert facts["episodes"] == 3
    assert episodes.load_episodes("none", "data").reward.sum() == pytest.approx(3 * facts["return"])
    with pytest.raises(UserError, match="exists already"):
        collect.collect_dataset(collect.Options("point2d-pixels", "data"))

    shutil.copy(ROOT / "algorithms/ravl_pixels.py", "mine.py")
    require_success(run_python("mine.py", *FLAGS, "--dataset", "data", "--run-dir", "copy"))
    config = parse_config(ravl_pixels.Config, [*FLAGS, "--dataset", "data", "--run-dir", "runs/a"])
    monkeypatch.setattr(model_cache, "fit_models", None)  # a second fit would fail
    ravl_pixels.train(dataclasses.replace(config, epochs=1))
    [result] = ravl_pixels.train(config)
    assert_same_run("runs/a/seed_0", "copy/seed_0")
    line = read_metrics("runs/a/seed_0")[-1]
    assert None not in line.values() and line["spread_last"] > 0 and 1 <= line["effective_rank"] <= 8
    assert report.write_report(report.Options())[0]["mean"] == result["eval_return"]

    # The policy file stands alone.
    shutil.copy("runs/a/seed_0/policy.npz", "alone.npz")
    [returns] = evaluate.evaluate_policies(evaluate.Options("runs/a", episodes=2, video="seen.gif")).values()
    [alone] = evaluate.evaluate_policies(evaluate.Options("alone.npz", "point2d-pixels", episodes=2)).values()
    assert (returns == alone).all() and imageio.mimread("seen.gif")[0].shape[:2] == (64, 64)
    with pytest.raises(UserError, match="state vectors"):
        evaluate.evaluate_policies(evaluate.Options("alone.npz", "point2d"))
    collect.collect_dataset(collect.Options("point2d-pixels", "noisy", "alone.npz", steps=30, noise=(9.0, 9.0)))
    assert (abs(episodes.load_episodes("none", "noisy").action) == 1).mean() > 0.8

    open_loop.create_figure(open_loop.Options("runs/a", "noisy", context=2))
    errors = json.loads(Path("figures/open_loop.json").read_text())["squared_error"]
    held_out, mean = (
        episodes.load_episodes("none", "noisy").reward[:30],
        episodes.load_episodes("none", "data").reward.mean(),
    )
    assert errors["mean of the training data"]["reward"] == pytest.approx(np.mean((held_out - mean) ** 2), rel=1e-3)


def test_dm_control_renders_what_the_real_episodes_show(osmesa, real_data):
    pytest.importorskip("dm_control")
    program = """
import sys, numpy as np
from edge_of_reach.envs import pixel_tasks
real = np.load(sys.argv[1])
with pixel_tasks.open_simulator("walker-walk", 0) as sim:
    physics, (cos, sin) = sim.env.physics, np.float64(real["orientations"][0]).reshape(7, 2).T
    angle = np.arctan2(sin, cos)
    joints = angle[[0, 1, 2, 0, 4, 5]] - angle[1:]
    with physics.reset_context():
        physics.data.qpos[:] = [real["height"][0] - 1.3, 0, angle[0], *joints]
    print(*abs(np.float64(sim.image()) - real["image"][[0, 250]]).mean(axis=(1, 2, 3)))
    sim.step(np.zeros(6))
    print(physics.data.time)
"""
    same, other, time = map(float, require_success(run_python("-c", program, min(real_data.glob("pixels/*")))).split())
    assert same < other / 3 and time == pytest.approx(0.05)


def test_small_is_a_preset_that_flags_override():
    config = parse_config(ravl_pixels.Config, ["--env", "cheetah_run_medium", "--small", "--model.memory", "7"])
    assert (config.width, config.model.memory, config.model.hidden) == (64, 7, 64)
    assert get_default_directory(Path(), "a", config).name == "a_cheetah-run-medium_small=True_model.memory=7_seed0"
    assert "--small" in require_success(run_command("ravl_pixels", "--help"))


def test_table_4_is_a_sweep_and_only_vd4rl_is_set_beside_it():
    jobs = sweep.plan_jobs(sweep.Options("table4"))
    assert len({(job.settings["env"], job.settings["num_critics"], job.settings["seed"]) for job in jobs}) == 48
    record = {"algorithm": "ravl_pixels", "code": None, "data": {"kind": "vd4rl", "name": "walker-walk-medium"}}
    scores = [report.get_published_score(record | {"settings": job.settings}) for job in (jobs[0], jobs[6])]
    assert scores == ["34.1 ± 19.7", "48.6 ± 8.7"]
    own = record | {"settings": jobs[0].settings, "data": {"kind": "file", "name": "mine", "sha256": "abcdef"}}
    assert report.get_published_score(own) is None and get_data_label(own).startswith("walker-walk: mine")
