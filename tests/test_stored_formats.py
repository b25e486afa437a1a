"""Runs written by earlier releases. expected.json holds what the release that wrote each run computes from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, read_metrics

from edge_of_reach import UserError, load_run
from edge_of_reach.algorithms import mopo
from edge_of_reach.experiments import evaluate, report
from edge_of_reach.experiments.algorithm_files import import_algorithm
from edge_of_reach.training.cli import parse_config
from edge_of_reach.training.run_identity import get_default_directory

EXPECTED = {version: json.loads((ROOT / f"tests/format_{version}/expected.json").read_text()) for version in (1, 2)}


@pytest.fixture(autouse=True)
def stored_runs(in_temporary_directory, monkeypatch):
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True)
    monkeypatch.setenv("EDGE_OF_REACH_CACHE", "cache")


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in EXPECTED for name in EXPECTED[version]])
def test_a_stored_run_reports_evaluates_loads_and_extends(version, name, capsys):
    expected, flags = EXPECTED[version][name], ["--epochs=4", f"--run-dir={name}"]
    if version > 1:  # it uses the datasets of format 1, and has a code fingerprint
        shutil.rmtree(name)
        shutil.copytree(ROOT / f"tests/format_{version}" / name, name)
        flags.append("--allow-code-change")
    row = report.write_report(report.Options((name,), curves=False))[0]
    if name == "interrupted_fit":
        assert row["every seed"] == "seed 0: unfinished"
    else:
        measure = row["measure"] if "_" in row["measure"] else f"eval_{row['measure']}"
        assert row["mean"] == pytest.approx(np.mean([lines[1][measure] for lines in expected["extended"].values()]))
        assert load_run(name).epoch == 2
    if "evaluate" in expected:
        returns = list(evaluate.evaluate_policies(evaluate.Options(name, episodes=2)).values())
        np.testing.assert_allclose(returns, expected["evaluate"], rtol=1e-3)

    module = import_algorithm(expected["algorithm"])
    module.train(parse_config(module.Config, [*expected["flags"], *flags]))
    output = capsys.readouterr()
    assert "| 7/40" in output.err if name == "interrupted_fit" else "Resuming after epoch 2" in output.out
    for seed_name, expected_lines in expected["extended"].items():
        for line, expected_line in zip(read_metrics(Path(name, seed_name)), expected_lines, strict=True):
            expected_values = {key: value for key, value in expected_line.items() if value is not None}
            assert {key: line[key] for key in expected_values} == pytest.approx(expected_values, rel=2e-3, abs=1e-5)
            assert all(line[key] is None for key in expected_line.keys() - expected_values.keys())
    assert load_run(name).epoch == 4


def test_a_stored_run_keeps_its_preset_unless_a_flag_contradicts_it():
    arguments = [*EXPECTED[1]["seeds"]["flags"], "--run-dir=seeds"]
    with pytest.raises(UserError, match="--model.min-epochs: stored 350, requested 0"):
        mopo.train(parse_config(mopo.Config, [*arguments, "--epochs=3", "--model.min-epochs=0"]))
    for epochs in (3, 4):
        mopo.train(parse_config(mopo.Config, [*arguments, f"--epochs={epochs}"]))
    config = load_run("seeds").config
    assert (config.epochs, config.obs_limit, config.model.input_clip, config.model.min_epochs) == (4, None, 10, 350)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "name"),
    [
        (
            "ravl",
            "--termination never --num-seeds 2 --eval-every 2 --eta 2 --model.width 8",
            "ravl_point2d_termination=never_num_seeds=2_eta=2_eval_every=2_model.width=8_seed0",
        ),
        (
            "dr3",
            "--no-diagnostics --tau 0.1 --updates-per-epoch 2",
            "dr3_point2d_updates_per_epoch=2_tau=0.1_diagnostics=False_seed0",
        ),
        (
            "ravl_pixels",
            "--env walker-walk --small --num-seeds 2",
            "ravl_pixels_walker-walk_small=True_num_seeds=2_seed0",
        ),
    ],
)
def test_default_directories_keep_their_format_1_names(algorithm, arguments, name):
    config = parse_config(import_algorithm(algorithm).Config, arguments.split())
    assert get_default_directory(Path("runs"), algorithm, config).name == name
