"""report: its groups, tables, statistics and figures."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from edge_of_reach.algorithms import ravl
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import plotting, report, seed_statistics, tables
from edge_of_reach.experiments.seed_statistics import bootstrap_interval, interquartile_mean
from edge_of_reach.training import run_identity, storage
from edge_of_reach.training.run_directory import RunDirectory

SPECIAL_CHARACTERS = "=a, \"b\" 'c' | d_e 5%"


def write_fake_run(
    name, final_scores, data=("d4rl", "hopper-medium"), algorithm="ravl", env="hopper-medium", **settings
):
    """`final_scores` holds each seed's score: None where it is unfinished, and negative where it diverged."""
    config = ravl.Config(env=env, epochs=2, num_seeds=len(final_scores), **settings)
    facts = {"kind": data[0], "name": data[1], "sha256": data[1].encode().hex(), "source": data[1]}
    directory = RunDirectory(Path("runs", name))
    directory.write_record(run_identity.make_record(Path(f"{algorithm}.py"), config, facts))
    for seed, score in enumerate(final_scores, config.seed):
        directory.truncate_metrics(seed, 0)
        directory.append_metrics(seed, {"epoch": 1, "q_mean": np.inf, "eval_score": 999})
        if score is not None:
            directory.append_metrics(seed, {"epoch": 2, "q_mean": -1e-7, "eval_score": abs(score)})
            result = {"status": "finished" if score > 0 else "diverged", "epoch": 2, "eval_score": abs(score)}
            storage.write_json(directory.get_seed_path(seed) / "result.json", result)


def test_a_report_gives_final_scores_and_pools_only_equal_runs():
    write_fake_run("a", [10, 20, None])
    write_fake_run("b", [30, -1], seed=3)
    write_fake_run("b again", [30], seed=3)
    write_fake_run("other settings", [50], eta=5.0)
    write_fake_run("other data", [60], data=("file", "hopper-medium"))
    Path("runs/foreign").mkdir()
    Path("runs/foreign/config.json").write_text("[]")
    rows = {row["mean"]: row for row in report.write_report(report.Options())}
    assert sorted(rows) == [15.25, 50, 60]
    assert (
        rows[15.25]["every seed"]
        == "seed 0: 10.0; seed 1: 20.0; seed 2: unfinished; seed 3: 30.0; seed 4: 1.0 (diverged)"
    )
    assert (rows[15.25]["data"], rows[15.25]["IQM"], rows[15.25]["published"]) == ("hopper-medium", 15, "90.6 ± 11.9")
    assert "eta=5.0" in rows[50]["settings"]
    assert "not D4RL" in rows[60]["data"] and rows[60]["published"] is None
    assert len([*Path("figures/report").glob("curves_*.png")]) == 2
    text = Path("runs/a/seed_0/metrics.jsonl").read_text()
    np.testing.assert_array_equal(report.report_figures.parse_curve(text, "q_mean", 3), [np.nan, -1e-7, np.nan])


def test_an_unfinished_run_is_drawn_by_its_score_and_a_row_names_its_preset(monkeypatch):
    write_fake_run("unfinished", [None], data=("file", "mine.hdf5"))
    drawn = []
    plot_mean = report.report_figures.plot_mean
    monkeypatch.setattr(
        report.report_figures, "plot_mean", lambda *args: drawn.append(args[2][0, 0]) or plot_mean(*args)
    )
    [row] = report.write_report(report.Options())
    assert drawn[0] == 999
    assert row["settings"] == "env=hopper-medium epochs=2"


def test_eighteen_rows_on_one_dataset_are_each_drawn_differently(monkeypatch):
    for index in range(18):
        write_fake_run(f"run{index}", [1], algorithm=f"method{index}")
    figures = []
    monkeypatch.setattr(plotting.Figure, "savefig", lambda figure, path, **_: figures.append(figure) or path.touch())
    report.write_report(report.Options())
    [legend] = figures[0].legends
    assert len({(line.get_color(), line.get_linestyle()) for line in legend.get_lines()[:18]}) == 18


def test_the_interquartile_mean_and_its_interval():
    values = np.random.default_rng(0).normal(size=(40, 23))
    np.testing.assert_allclose(interquartile_mean(values), scipy.stats.trim_mean(values, 0.25, axis=1))
    expected = scipy.stats.bootstrap(
        [values[0]], lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    assert bootstrap_interval(values[0]) == pytest.approx([*expected.confidence_interval], abs=0.03)


def test_names_stay_text_in_every_table():
    write_fake_run("a", [1], data=("file", r"$\x$ & <b>"), algorithm=SPECIAL_CHARACTERS)
    report.write_report(report.Options())
    with Path("figures/report/scores.csv").open() as file:
        assert next(csv.DictReader(file))["algorithm"] == f"'{SPECIAL_CHARACTERS}"
    assert """| =a, "b" 'c' \\| d\\_e 5% |""" in Path("figures/report/scores.md").read_text()
    assert r"\$\textbackslash{}x\$ \& \textless{}b\textgreater{}" in Path("figures/report/scores.tex").read_text()
    assert r"\textbar{} d\_e 5\% &" in Path("figures/report/scores.tex").read_text()
    assert tables.to_csv([{"x": -1.5, "y": "-1.5"}]).splitlines()[1] == "-1.5,'-1.5"
    assert json.loads(Path("runs/a/config.json").read_text())["algorithm"] == SPECIAL_CHARACTERS


def test_a_report_follows_links_names_conflicts_and_counts_failures(capsys):
    write_fake_run("../elsewhere", [10], eta=1)
    Path("runs/link").symlink_to(Path("elsewhere").resolve())
    Path("runs/cycle").symlink_to(Path("runs").resolve())
    write_fake_run("float", [20, 30], eta=1.0, seed=1)
    write_fake_run("same seed", [31], eta=1.0, seed=2)
    write_fake_run("nan", [5, 6], eta=2.0)
    RunDirectory(Path("runs/nan")).write_metrics(1, [{"epoch": 1}, {"epoch": 2, "eval_return": np.nan}])
    storage.write_json(Path("runs/nan/seed_1/result.json"), {"status": "finished", "epoch": 2, "eval_return": np.nan})
    storage.write_json(Path("runs/broken/config.json"), {"settings": {}})
    pooled, failed = report.write_report(report.Options(curves=False))
    assert (pooled["every seed"], pooled["mean"]) == ("seed 0: 10.0; seed 1: 20.0; seed 2: conflict", 15)
    assert (failed["every seed"], failed["seeds counted"], failed["mean"]) == ("seed 0: 5.0; seed 1: failed", 2, None)
    errors = capsys.readouterr().err
    assert "runs/float/seed_2 and runs/same seed/seed_2" in errors and "runs/broken/config.json is damaged" in errors


def test_a_report_never_pools_seeds_of_different_code():
    for seed in (0, 1):
        Path("rule.py").write_text(f"def is_terminal(obs): return obs[:, 0] > {seed}")
        write_fake_run(f"run{seed}", [10], seed=seed, termination="rule.py:is_terminal")
    names = [row["algorithm"] for row in report.write_report(report.Options(curves=False))]
    assert len(set(names)) == 2 and all(name.startswith("ravl (code ") for name in names)


def write_benchmark(scores_by_algorithm, **settings):
    for algorithm, scores in scores_by_algorithm.items():
        for env, values in zip(("hopper-medium", "walker2d-medium"), scores, strict=False):
            write_fake_run(f"{algorithm} {env} {settings}", values, ("d4rl", env), algorithm, env, **settings)


def read_table(name):
    lines = Path(f"figures/report/{name}.md").read_text().splitlines()
    head, _, *rows = (line[2:-2].split(" | ") for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


def test_the_main_table_has_the_best_in_bold_averages_of_complete_columns_and_the_papers_scores():
    write_benchmark({"ravl": [[80, 100], [10, 30]], "mopo": [[50, 70], [20, 40]], "mine": [[95]]})
    report.write_report(report.Options(labels={"mine": "Ours", "hopper-medium": "Hopper"}))
    hopper, walker, average = read_table("table")
    assert hopper == {
        "Dataset": "Hopper",
        "MOPO": "60.0 ± 14.1",
        "MOPO (paper, original data)": "62.8",
        "RAVL": "90.0 ± 14.1",
        "RAVL (paper, original data)": "90.6 ± 11.9",
        "Ours": "**95.0**",
    }
    assert (walker["MOPO"], walker["Ours"]) == ("**30.0 ± 14.1**", "")
    assert [average[name] for name in ("MOPO", "RAVL", "Ours")] == ["45.0", "**55.0**", ""]
    latex = Path("figures/report/table.tex").read_text()
    assert r"\textbf{30.0 $\pm$ 14.1}" in latex and "\\midrule\nAverage score" in latex
    assert [(row["method"], row["IQM"]) for row in read_table("aggregate")] == [("MOPO", "45.0"), ("RAVL", "55.0")]
    assert [(row["X"], row["P(X \\> Y), %"]) for row in read_table("improvement")] == [("RAVL", "62.5")]
    assert Path("figures/report/profiles.pdf").read_bytes().startswith(b"%PDF")

    report.write_report(
        report.Options(("runs/mine hopper-medium {}",))
    )  # one dataset has no statistics across datasets
    assert not [
        path for name in ("aggregate", "improvement", "profiles") for path in Path("figures").rglob(f"{name}.*")
    ]


def test_the_variants_of_an_algorithm_share_one_column_of_the_papers_scores_under_the_papers_name():
    write_benchmark({"ravl": [[1], [2]]})
    write_benchmark({"ravl": [[3]]}, eta=0.0)
    report.write_report(report.Options(curves=False, labels={"RAVL": "Ours"}))
    hopper, walker, average = read_table("table")
    assert list(hopper)[1:] == ["RAVL eta=0", "Ours", heading := "RAVL (paper, original data)"]
    scores = [float(row[heading].split()[0]) for row in (hopper, walker, average)]
    assert scores[0] == 90.6 and scores[2] == pytest.approx(np.mean(scores[:2]), abs=0.051)


@pytest.mark.parametrize(
    ("variations", "expected"),
    [
        ([dict(width=8), dict(width=8, eta=0.0)], ["RAVL", "RAVL eta=0"]),
        ([dict(eta=10.0), dict(eta=100.0), dict(eta=2.0)], ["RAVL eta=10", "RAVL eta=100", "RAVL eta=2"]),
    ],
)
def test_a_method_is_named_by_what_differs_on_one_dataset_although_the_presets_differ(variations, expected):
    for settings in variations:
        write_benchmark({"ravl": [[1], [2]]}, **settings)
    report.write_report(report.Options(curves=False))
    assert sorted(name for name, cell in read_table("table")[-1].items() if cell == "**1.5**") == expected


def test_final_scores_are_plotted_against_a_flag_and_bad_labels_are_refused(monkeypatch):
    for eta, scores in ((100.0, [5, 7]), (1.0, [1, 3]), (10.0, [9, 9])):
        write_benchmark({"ravl": [scores]}, eta=eta)
    figures = []
    monkeypatch.setattr(plotting.Figure, "savefig", lambda figure, path, **_: figures.append(figure) or path.touch())
    report.write_report(report.Options(curves=False, against="eta"))
    [axes] = figures[0].axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["1", "10", "100"]
    assert [line.get_ydata().tolist() for line in axes.lines] == [[2, 9, 6]]
    for values, message in (
        (dict(against="env"), "no finished run has a numeric flag"),
        (dict(labels={"ravl": "x"}), "They are: hopper-medium; RAVL eta=1;"),
        (dict(labels={"RAVL eta=1": "x", "RAVL eta=10": "x"}), "never pooled"),
    ):
        with pytest.raises(UserError, match=message):
            report.write_report(report.Options(**values))


def test_statistics_across_tasks_equal_scipys():
    x, y = np.random.default_rng(0).integers(10, size=(2, 5, 6)) + np.arange(5.0)[:, None]  # [tasks, seeds], with ties
    assert seed_statistics.compute_task_iqm(list(x)) == pytest.approx(scipy.stats.trim_mean(x, 0.25, axis=None))
    expected = scipy.stats.mannwhitneyu(x, y, axis=1).statistic.mean() / 36
    assert seed_statistics.compute_improvement_probability(list(x), list(y)) == pytest.approx(expected)
    thresholds = np.arange(15.0)
    expected = scipy.stats.ecdf(x.ravel()).sf.evaluate(thresholds)
    np.testing.assert_allclose(seed_statistics.compute_profile(list(x), thresholds), expected)

    def compute_iqm(*tasks, axis):
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    expected = scipy.stats.bootstrap(list(x), compute_iqm, method="percentile", rng=0).confidence_interval
    interval = seed_statistics.stratified_interval(seed_statistics.compute_task_iqm, list(x))
    assert interval == pytest.approx([*expected], abs=0.13)
    expected = scipy.stats.bootstrap([x.T], np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose(seed_statistics.bootstrap_mean_band(x.T), expected, atol=0.4)


def test_the_table_has_no_average_if_no_method_covers_every_dataset():
    write_fake_run("a", [10])
    write_fake_run("b", [20], data=("d4rl", "walker2d-medium"), algorithm="mopo", env="walker2d-medium")
    report.write_report(report.Options(curves=False))
    assert [row["Dataset"] for row in read_table("table")] == ["hopper-medium", "walker2d-medium"]
    assert Path("figures/report/table.tex").read_text().count(r"\midrule") == 1
