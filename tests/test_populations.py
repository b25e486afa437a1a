"""Runs that train as one program must equal the same runs trained alone."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from helpers import (
    ROOT,
    SMALL_MODEL,
    SMALL_MODEL_FLAGS,
    TINY,
    TINY_ROLLOUTS,
    assert_same_run,
    make_linear_data,
    read_metrics,
    require_success,
    run_command,
    save_dataset,
)

from edge_of_reach.algorithms import mopo, ravl, ravl_pixels, tandem
from edge_of_reach.common import EnsembleTrainer
from edge_of_reach.envs import load_dataset
from edge_of_reach.experiments import population, report, sweep
from edge_of_reach.experiments.algorithm_files import import_algorithm
from edge_of_reach.training import devices, storage
from edge_of_reach.training.model_fitting import fit_models
from edge_of_reach.training.population import train_population
from edge_of_reach.training.run_identity import get_run_directory

SETTINGS = TINY_ROLLOUTS | dict(env="none", dataset="data.npz", num_critics=2, real_ratio=0.5)
TOLERANCE = 2e-3


@pytest.fixture(autouse=True)
def dataset(in_temporary_directory):
    save_dataset("data.npz", make_linear_data())


def train_together(module, configs):
    """The error of each config, in order."""
    errors = dict(train_population(module.train, configs))
    return [errors[config] for config in configs]


def assert_equals_run_alone(module, config):
    [result] = module.train(dataclasses.replace(config, run_dir=f"alone/{time.monotonic_ns()}"))
    assert_same_run(get_run_directory(module.__file__, config) / f"seed_{config.seed}", result["folder"], TOLERANCE)


def test_a_member_equals_its_run_alone_beside_one_that_diverges_and_one_that_is_refused(capsys):
    variations = [
        dict(seed=1, penalty_weight=9.0, actor_lr=0.02, gamma=0.5, tau=0.3, max_alpha=0.5),
        dict(critic_lr=1e30),
        dict(run_dir="occupied"),
        dict(alpha_lr=0.1),
    ]
    configs = [mopo.Config(**SETTINGS, model=SMALL_MODEL, **values) for values in variations]
    Path("occupied/seed_0").mkdir(parents=True)
    errors = train_together(mopo, configs)
    assert [error and "no config.json" in str(error) for error in errors] == [None, None, True, None]
    output = capsys.readouterr().out
    assert "Training 3 runs as one program" in output and output.count("diverged") == 1
    for config in (configs[0], configs[3]):
        assert_equals_run_alone(mopo, config)


def test_members_resume_from_their_own_epochs_in_as_many_programs_as_fit_in_memory(capsys, monkeypatch):
    configs = [ravl.Config(**TINY_ROLLOUTS | dict(epochs=4, eta=eta)) for eta in (1.0, 2.0, 30.0, 40.0, 50.0)]
    ravl.train(configs[0])
    ravl.train(dataclasses.replace(configs[1], epochs=3))
    finished_path = get_run_directory(ravl.__file__, configs[0]) / "seed_0/metrics.jsonl"
    finished_time, compile_checked = finished_path.stat().st_mtime_ns, devices.SeedSharding.compile_checked

    def compile_up_to_two(sharding, *arguments):
        if sharding.num_seeds > 2:
            raise devices.InsufficientMemory
        return compile_checked(sharding, *arguments)

    monkeypatch.setattr(devices.SeedSharding, "compile_checked", compile_up_to_two)
    assert train_together(ravl, configs) == [None] * 5
    assert capsys.readouterr().out.count("Training 2 runs as one program") == 3  # each ends when one member finishes
    assert finished_path.stat().st_mtime_ns == finished_time
    for config in configs[1:3]:
        assert_equals_run_alone(ravl, config)


def test_a_copy_that_needs_concrete_values_splits_the_population_by_those_fields_only(capsys):
    source = (ROOT / "algorithms/mbpo_offline.py").read_text()
    for before, after in {
        "    width: ": "    shift: float = 0.0\n    scale: float = 1.0\n    width: ",
        "    return Normalizer.fit(": "    return Normalizer(reward_offset=config.shift) or Normalizer.fit(",
        "    loss = td_loss\n": "    loss = td_loss if config.scale == 1 else config.scale * td_loss\n",
        "optax.adam(critic_lr)": "optax.adam(2 * critic_lr)",
    }.items():
        assert source.count(before) == 1
        source = source.replace(before, after)
    Path("my_mbpo.py").write_text(source)
    module = import_algorithm("my_mbpo.py")
    variations = [dict(critic_lr=0.01), dict(critic_lr=0.02), dict(shift=5.0), dict(scale=3.0)]
    configs = [module.Config(**SETTINGS | dict(real_ratio=1.0), **values) for values in variations]
    assert train_together(module, configs) == [None] * 4
    assert capsys.readouterr().out.count("as one program") == 1
    for config in configs[1:]:
        assert_equals_run_alone(module, config)


PIXEL_MODEL = dict(channels=1, max_epochs=1, batch_size=2, sequence_length=4, memory=4, hidden=4, members=2)
PIXEL_SETTINGS = dict(dataset=str(ROOT / "tests/format_1/episodes"), model=PIXEL_MODEL, num_critics=1, rollout_length=2)


@pytest.mark.parametrize(
    ("module", "shared", "varied"),
    [
        (tandem, dict(buffer_size=50, exploration_updates=2), dict(seed=1, epsilon=0.9, learning_rate=0.1)),
        pytest.param(
            ravl_pixels,
            PIXEL_SETTINGS | dict(batch_size=2, epochs=1),
            dict(penalty_weight=5.0, return_lambda=0.1),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_tandem_and_pixel_runs_form_populations(module, shared, varied, capsys):
    configs = [module.Config(**TINY | shared | values) for values in ({}, varied)]
    assert train_together(module, configs) == [None, None]
    assert "Training 2 runs as one program" in capsys.readouterr().out
    assert_equals_run_alone(module, configs[1])


def test_a_killed_sweep_on_four_devices_resumes_with_a_value_added():
    settings = SETTINGS | SMALL_MODEL_FLAGS | dict(epochs=25, checkpoint_seconds=0, updates_per_epoch=1)
    arguments = ["sweep", "--algorithms", "ravl", "--envs", settings.pop("env"), "--seeds", "0", "1"]
    arguments += [str(word) for name, value in settings.items() for word in ("--set", name, value)]
    environment = os.environ | {"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=4"}
    process = subprocess.Popen(
        [sys.executable, "-m", "edge_of_reach", *arguments, "--set", "eta", "1", "5"], env=environment
    )
    while not any(Path("runs").glob("*/checkpoint/3")):
        assert process.poll() is None
        time.sleep(0.002)
    for victim in (*psutil.Process(process.pid).children(), process):
        victim.kill()
    process.wait()
    output = require_success(run_command(*arguments, "--set", "eta", "1", "5", "20", env=environment))
    assert output.startswith("6 runs: 4 started, 2 new.") and "[1/1]" in output

    rows = report.write_report(report.Options(curves=False))
    assert len(rows) == 3 and not any("unfinished" in row["every seed"] for row in rows)
    for eta, seed in ((5.0, 1), (20.0, 0)):
        config = ravl.Config(**SETTINGS | dict(epochs=25, updates_per_epoch=1), model=SMALL_MODEL, eta=eta, seed=seed)
        records = {path.parent: storage.read_json(path) for path in Path("runs").glob(f"*_seed{seed}_*/config.json")}
        [path] = [path for path, record in records.items() if record["settings"]["eta"] == eta]
        assert records[path]["device"].startswith("4 ×")
        assert_equals_run_alone(ravl, dataclasses.replace(config, run_dir=str(path)))


def test_the_papers_search_on_one_dataset_is_eight_programs():
    jobs = sweep.plan_jobs(sweep.Options(name="search", envs=("hopper-medium",), seeds=tuple(range(6))))
    assert len(jobs) == 144 and [len(job.members) for job in population.merge_jobs(jobs, 64)] == [18] * 8
    assert population.merge_jobs(jobs[:6], 1) == jobs[:6]


def test_models_that_are_fitted_together_stop_on_their_own_and_equal_those_fitted_alone():
    arrays, seeds = make_linear_data(), (0, 1, 2)
    arrays["rewards"] = np.float32(np.random.default_rng(0).normal(size=300))
    data = load_dataset("none", arrays)[1]
    trainer = EnsembleTrainer(
        dataclasses.replace(SMALL_MODEL, learning_rate=0.01, min_epochs=0, patience=1, max_epochs=50)
    )
    inputs = jax.device_put((data.transitions, data.has_next_obs))
    fit_models(trainer, inputs, {seed: Path(f"together{seed}.npz") for seed in seeds}, 300)
    models = [storage.read_arrays(Path(f"together{seed}.npz")) for seed in seeds]
    last_seed = np.argmax([model["epochs"] for model in models])
    assert len({int(model["epochs"]) for model in models}) > 1
    fit_models(trainer, inputs, {int(last_seed): Path("alone.npz")}, 300)
    for name, expected in storage.read_arrays(Path("alone.npz")).items():
        if name != "cache_key":
            np.testing.assert_allclose(models[last_seed][name], expected, atol=1e-4, err_msg=name)


def test_a_run_stored_under_earlier_defaults_is_found_by_its_command_and_keeps_them():
    settings = dict(epochs=2, updates_per_epoch=4, rollouts_per_epoch=20, width=8)
    run_directory = get_run_directory(ravl.__file__, ravl.Config(**settings))
    [result] = ravl.train(ravl.Config(**settings, precision="float32", run_dir=str(run_directory)))
    record = storage.read_json(path := result["folder"].parent / "config.json")
    del record["changed"]["precision"]  # float32 was the default
    storage.write_json(path, record)
    for epochs, values in ((3, {}), (4, dict(precision="float32"))):
        assert ravl.train(ravl.Config(**settings | dict(epochs=epochs), **values))[0]["folder"] == result["folder"]
    assert storage.read_json(path)["settings"]["precision"] == "float32" and len(read_metrics(result["folder"])) == 4
    assert (ravl.Config().precision, ravl.Config(env="hopper-medium").eval_every) == ("tensorfloat32", 10)
