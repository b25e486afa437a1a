"""`edge-of-reach COMMAND …` runs the module of that name."""

import difflib
import importlib
import sys

COMMANDS = {
    "algorithms": {
        "ravl": "Train RAVL: offline MBPO with a large, diverse critic ensemble",
        "mopo": "Train MOPO: offline MBPO with an uncertainty penalty on rewards",
        "mbpo_offline": "Train offline MBPO, with no pessimism",
        "oracle_mbpo": "Train offline MBPO on the true dynamics",
        "mobile": "Train MOBILE: offline MBPO with a penalty on the elites' disagreement about values",
        "morel": "Train MOReL: offline MBPO with long rollouts that halt where the elites disagree",
        "combo": "Train COMBO: offline MBPO with CQL's penalty",
        "rambo": "Train RAMBO: offline MBPO with an adversarially trained model",
        "cql": "Train CQL: conservative Q-learning, with no model",
        "edac": "Train EDAC: a large, diverse critic ensemble, with no model",
        "bc": "Train behavior cloning: regression on the dataset's actions",
        "ravl_pixels": "Train RAVL or Offline DreamerV2 on images",
        "tandem": "Train an active and a passive Double-DQN agent on the same batches",
        "dr3": "Train offline TD learning or SARSA, with the DR3 regularizer",
    },
    "experiments": {
        "sweep": "Run a grid of algorithms, datasets, seeds and flags, locally or on Slurm",
        "report": "Make tables and learning curves from run directories",
        "evaluate": "Evaluate a saved policy, and optionally record a video",
        "collect": "Record a dataset from a saved or a random policy",
        "replica": "Regenerate a D4RL dataset from its behavior policy",
        "check_physics": "Replay a dataset in the simulator, and print the one-step error",
        "check_statistics": "Compare a dataset with D4RL's published statistics",
        "model_error": "Measure a run's dynamics model against the simulator over k steps",
    },
    "experiments.figures": {
        "figure3": "Score and mean Q on a locomotion dataset",
        "figure4": "Value explosion on the 2-D task, and its two remedies",
        "figure5": "The variance of RAVL's critics on the 2-D task",
        "figure6": "MOPO's penalty against the variance of RAVL's critics",
        "figure7": "Rollouts on the 2-D task during training",
        "table2": "Model rewards against true rewards",
        "true_dynamics": "MOPO, MOBILE, MOReL, COMBO and RAVL on the 2-D task",
        "collapse_map": "Where SAC collapses on the 2-D task, by goal, depth and rollout length",
        "open_loop": "A world model's open-loop predictions and their errors",
        "tandem_gap": "The gap between the active and the passive agent, under each variation",
        "tandem_fork": "The forked tandem experiment",
        "coadaptation": "Feature co-adaptation under TD learning, SARSA and DR3",
        "dr3_collapse": "SAC with the DR3 regularizer on the 2-D task",
    },
    "benchmarks": {
        "throughput": "Time updates, rollouts and epochs against PyTorch and plain JAX",
        "commands": "Time whole commands, and measure their peak memory",
        "eager_run": "Repeat a RAVL run in the eager PyTorch baseline",
    },
}


def format_usage() -> str:
    lines = ["usage: edge-of-reach COMMAND [--help] [OPTIONS]"]
    for package, commands in COMMANDS.items():
        lines += ["", f"{package.rpartition('.')[2]}:", *(f"  {name:18}{text}" for name, text in commands.items())]
    return "\n".join(lines)


def main() -> None:
    modules = {name: f"edge_of_reach.{package}.{name}" for package, names in COMMANDS.items() for name in names}
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(format_usage())
    elif module := modules.get(command.replace("-", "_")):
        sys.argv[:2] = [f"edge-of-reach {command}"]
        importlib.import_module(module).main()
    else:
        suggestion = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(command, modules, n=1))
        sys.exit(f"error: there is no command {command!r}.{suggestion} `edge-of-reach --help` lists them.")


if __name__ == "__main__":
    main()
