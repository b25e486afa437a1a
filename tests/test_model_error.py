"""`model_error`, on models whose predictions are known."""

from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_MODEL, TINY_ROLLOUTS, require_success, run_command

from edge_of_reach.algorithms import mbpo_offline
from edge_of_reach.errors import UserError
from edge_of_reach.experiments import collect, model_error
from edge_of_reach.training import storage

MODEL = Path("run/seed_0/model.npz")


@pytest.fixture(autouse=True)
def run(in_temporary_directory):
    collect.collect_dataset(collect.Options("hopper", "data.npz", steps=300))
    settings = dict(env="hopper-medium", dataset="data.npz", run_dir="run", model=SMALL_MODEL)
    mbpo_offline.train(mbpo_offline.Config(**settings, **TINY_ROLLOUTS))


def predict_only(height_change):
    arrays = storage.read_arrays(MODEL)
    arrays["members-1-kernel"][:] = arrays["members-1-bias"][:] = 0
    arrays["members-1-bias"][:, 0], arrays["bounds"][:] = height_change, -60
    storage.write_arrays(MODEL, arrays)
    return model_error.measure_errors(model_error.Options("run", rollouts=200))


def test_models_that_stand_still_or_always_terminate():
    rows = predict_only(0)
    assert [row["step"] for row in rows] == [1, 2, 3]
    for row, after in zip(rows, rows[1:], strict=False):
        assert row["state error"] == pytest.approx(row["with no change"], rel=1e-4)
        assert row["terminal in both"] == row["model only"] == 0 < row["simulator only"]
        assert after["rollouts"] == row["rollouts"] - row["simulator only"]
        assert after["state error"] > row["state error"]
    assert np.sqrt(rows[0]["reward error"]) == pytest.approx(1, abs=0.5)  # the bonus for being alive

    [row] = predict_only(-5)
    assert row["terminal in both"] == rows[0]["simulator only"] == 200 - row["model only"]
    assert row["state error"] == pytest.approx(25 / 11 + rows[0]["state error"], rel=0.01)


def test_the_command_and_a_run_without_a_model():
    assert "| 2 | " in require_success(run_command("model_error", "run", "--rollouts", 20))
    MODEL.unlink()
    with pytest.raises(UserError, match="holds no dynamics model"):
        model_error.measure_errors(model_error.Options("run"))
