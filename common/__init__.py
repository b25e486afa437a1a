"""RL building blocks in pure JAX. Nothing here reads, writes or prints."""

from edge_of_reach.common.agent import (
    Agent,
    Metrics,
    TrainState,
    make_lr_schedule,
    update_actor,
    update_critics,
    update_temperature,
)
from edge_of_reach.common.buffer import (
    Batch,
    BatchIndices,
    Buffer,
    allocate_buffer,
    gather_batch,
    insert_transitions,
    make_rollout_buffer,
    sample_epoch_batches,
    sample_transitions,
)
from edge_of_reach.common.diagnostics import (
    StackedMetrics,
    aggregate_metrics,
    compute_critic_diagnostics,
    compute_feature_dot,
    compute_feature_metrics,
    compute_value_bound,
    stack_metrics,
)
from edge_of_reach.common.dynamics import OFFLINE_RL_KIT_MODEL, DynamicsNetwork, EnsembleDynamics, ModelConfig
from edge_of_reach.common.dynamics_training import EnsembleTrainer, ModelEpoch, ModelTrainer
from edge_of_reach.common.networks import Actor, Critics, Params, QNetwork, ReluTrunk, l2_normalize
from edge_of_reach.common.normalization import Normalizer
from edge_of_reach.common.performance import broadcast_to_members, get_scan_unroll, map_in_chunks
from edge_of_reach.common.rollouts import RolloutContext, RolloutState, State, StepOutput, add_rollouts, roll_out

__all__ = [
    "OFFLINE_RL_KIT_MODEL",
    "Actor",
    "Agent",
    "Batch",
    "BatchIndices",
    "Buffer",
    "Critics",
    "DynamicsNetwork",
    "EnsembleDynamics",
    "EnsembleTrainer",
    "Metrics",
    "ModelConfig",
    "ModelEpoch",
    "ModelTrainer",
    "Normalizer",
    "Params",
    "QNetwork",
    "ReluTrunk",
    "RolloutContext",
    "RolloutState",
    "StackedMetrics",
    "State",
    "StepOutput",
    "TrainState",
    "add_rollouts",
    "aggregate_metrics",
    "allocate_buffer",
    "broadcast_to_members",
    "compute_critic_diagnostics",
    "compute_feature_dot",
    "compute_feature_metrics",
    "compute_value_bound",
    "gather_batch",
    "get_scan_unroll",
    "insert_transitions",
    "l2_normalize",
    "make_lr_schedule",
    "make_rollout_buffer",
    "map_in_chunks",
    "roll_out",
    "sample_epoch_batches",
    "sample_transitions",
    "stack_metrics",
    "update_actor",
    "update_critics",
    "update_temperature",
]
