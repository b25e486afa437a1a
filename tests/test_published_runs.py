"""The runs under results/ are what the docs say they are."""

from pathlib import Path

from helpers import ROOT

from edge_of_reach.envs import datasets
from edge_of_reach.experiments import evaluate, report
from edge_of_reach.training.run_directory import RunDirectory

RUNS = ROOT / "results/locomotion"


def test_the_published_policy_reaches_its_recorded_score_from_new_starts():
    run = RunDirectory(RUNS / "halfcheetah/ravl-1")
    [returns] = evaluate.evaluate_policies(evaluate.Options(str(run.path), seed=7)).values()
    score = datasets.load_simulated_task("halfcheetah").compute_score(returns.mean())
    assert abs(score - run.read_metrics(1)[-1]["eval_score"]) < 8


def test_the_readme_has_the_table_that_report_makes_of_the_published_runs():
    report.write_report(report.Options((str(ROOT / "results/replicas"), str(RUNS / "halfcheetah")), curves=False))
    table = Path("figures/report/table.md").read_text("utf-8")
    assert "RAVL (paper, original data)" in table and table.strip() in (ROOT / "README.md").read_text("utf-8")
