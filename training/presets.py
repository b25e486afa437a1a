"""What the presets of all actor-critic algorithms share."""

from collections.abc import Mapping

from edge_of_reach.envs.locomotion import LOCOMOTION_SPECS
from edge_of_reach.envs.tasks import split_env_name
from edge_of_reach.training.config import Preset

# The paper gives none of the sizes or learning rates, and its effect depends on them: see docs/problem.md.
POINT2D_PRESET: Preset = {
    "epochs": 300,
    "updates_per_epoch": 250,
    "batch_size": 64,
    "rollouts_per_epoch": 200,
    "rollout_length": 10,
    "real_ratio": 0.0,
    "width": 48,
    "depth": 2,
    "actor_lr": 1e-3,
    "critic_lr": 7e-4,
    "alpha_lr": 1e-4,
    "slow_from_epoch": 230,
    "eval_episodes": 100,
    "note": "The 2-D task uses its true dynamics: there is no model and no penalty, so MBPO and MOPO equal the oracle.",
}


def get_dataset_preset(env: str, presets: Mapping[str, Preset], locomotion: Preset | None = None) -> Preset:
    """The preset of a locomotion dataset, on top of `locomotion`. Any other task is normalized instead.

    A dataset type that `presets` lacks takes its task's medium preset.
    """
    task_name, dataset_type = split_env_name(env)
    if task_name not in LOCOMOTION_SPECS:
        return {"normalize": True}
    locomotion = {"eval_every": 10} | (locomotion or {})  # an evaluation takes longer than an accelerator's epoch
    name, fallback = f"{task_name}-{dataset_type}", f"{task_name}-medium"
    if name in presets or fallback not in presets:
        return locomotion | presets.get(name, {})
    note = f"No hyperparameters are published for {env}. These are those of {fallback}, which is our guess."
    return locomotion | presets[fallback] | {"note": note}
