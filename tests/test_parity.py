"""The update that training calls, against five float64 updates recorded from the authors' code."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from edge_of_reach.algorithms import edac, mbpo_offline, mopo, oracle_mbpo, ravl
from edge_of_reach.benchmarks import reference
from edge_of_reach.common import relu_gradients
from edge_of_reach.envs import tasks
from edge_of_reach.training.devices import jit

FILES = Path(__file__).parent / "reference"
AUTHORS = dict(env="hopper-medium", width=32, depth=3)
AS_MBPO = dict(actor_lr=3e-4, alpha_lr=3e-4, actor_decay_epochs=None, max_alpha=None)


@pytest.mark.parametrize(
    ("module", "file", "settings", "use_sparse_backward"),
    [
        (ravl, "ravl", dict(num_critics=5, eta=10.0), False),
        (ravl, "ravl", dict(num_critics=5, eta=10.0), True),
        (ravl, "sac", dict(num_critics=2, eta=0.0), True),
        (edac, "ravl", dict(num_critics=5, eta=10.0, actor_lr=3e-4, alpha_lr=3e-4, max_alpha=None), False),
        (mbpo_offline, "sac", {}, False),
        (mopo, "sac", AS_MBPO, False),
        (oracle_mbpo, "sac", AS_MBPO, False),
    ],
)
def test_update_matches_every_recorded_array(module, file, settings, use_sparse_backward, monkeypatch):
    monkeypatch.setattr(
        relu_gradients, "should_use_sparse_backward", lambda *_: use_sparse_backward
    )  # these sizes alone would use the dense backward pass
    recorded = dict(np.load(FILES / f"{file}_updates.npz"))
    config, ours = module.Config(**AUTHORS, **settings, **{} if module is edac else {"real_ratio": 1.0}), {}
    task = tasks.get_builtin_task({3: "hopper", 6: "walker2d"}[recorded["batch/action"].shape[-1]], None)
    with jax.enable_x64():
        agent = module.init(config, task, jax.random.key(0)).agent
        agent, update, logs = reference.load_weights(agent, recorded), jit(partial(module.update, config)), []
        model = () if module is edac else (None,)
        for batch in reference.read_batches(recorded):
            agent, log = update(agent, *model, batch, jax.random.key(0))
            logs.append(log)
            if len(logs) == 1:  # Adam's first moment is now a tenth of the gradient
                for name in ("actor", "critic"):
                    first = jax.tree.map(lambda x: 10 * x, getattr(agent, name).opt_state[0].mu)
                    ours |= reference.name_weights(first, f"first_grad/{name}")
    ours |= {f"after/{name}": value for name, value in reference.get_weights(agent).items()}
    ours |= {f"log/{name}": [log[name] for log in logs] for name in logs[0]}

    outputs = [name for name in recorded if name.startswith(("after/", "first_grad/", "log/"))]
    assert len(outputs) == 47
    for name in outputs:
        np.testing.assert_allclose(ours[name], recorded[name], rtol=0, atol=1e-8, err_msg=name)
    print("largest difference:", max(np.abs(np.subtract(ours[name], recorded[name])).max() for name in outputs))
