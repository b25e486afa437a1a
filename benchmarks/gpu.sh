#!/usr/bin/env bash
# Everything that needs a GPU, in resumable calls: timings on the idle card, tests, replicas of D4RL, and learning runs.
#
#   POLICIES=DIRECTORY benchmarks/gpu.sh [OUT [MINUTES [FLAGS OF sweep…]]]
#
# A call stops after MINUTES (9 by default), writes a report of all runs so far, and exits with status 75 if work is left.
# Call it again until it exits with 0. It needs pip install -e ".[cuda,bench,test]", and downloads nothing.
#
# POLICIES holds D4RL's medium files, or excerpts of them, from which the replicas are made. With flags of sweep, such as
# --algorithms ravl --envs walker2d-medium-expert, it trains those runs instead. REHEARSAL=1 runs tiny sizes on any device.
set -uo pipefail
out=$(realpath -m "${1:-figures/gpu}") deadline=$((${2:-9} * 60 - 30)) policies=$(realpath -m "${POLICIES:-$HOME/.d4rl/datasets}")
sweep_flags=("${@:3}")
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit 1
export XLA_PYTHON_CLIENT_PREALLOCATE=${XLA_PYTHON_CLIENT_PREALLOCATE:-false} # PyTorch and parallel runs share the card
cli=("${PYTHON:-python}" -m edge_of_reach)

if [ -n "${REHEARSAL:-}" ]; then
  precisions=(tensorfloat32) workloads=(mopo) envs=(hopper-medium) tests=(tests/test_devices.py -k own_flag)
  timing_flags=(--baselines --width 8 --repeats 1 --effort 0.0001)
  run_flags=(--set epochs 1 --set updates-per-epoch 2 --set rollouts-per-epoch 10 --set width 8 --set model.width 8)
else
  "${cli[0]}" -c 'import jax, sys; sys.exit(None if jax.default_backend() == "gpu" else "JAX sees no GPU.")' || exit 1
  precisions=(tensorfloat32 float32) workloads=(ravl-10 ravl-10-x12 mbpo mopo dynamics-x6 evaluation-walker2d)
  envs=(walker2d-medium-expert hopper-medium walker2d-medium halfcheetah-medium)
  tests=(-n auto tests/test_{parity,gradients,epoch,dynamics,pixel_math}.py)
  timing_flags=(--baselines eager tuned physics)
  run_flags=(--set epochs 1000 --set actor-decay-epochs 1000)
fi

status=0
# run_step NAME COMMAND…: run the command in the time that is left, unless it has succeeded before.
run_step() {
  local log="$out/$1.log"
  [ -f "$log" ] && return
  [ $SECONDS -lt $deadline ] && timeout $((deadline - SECONDS)) "${@:2}" 2>&1 | tee "$log.partial" && mv "$log.partial" "$log" && return
  if [ $SECONDS -lt $deadline ]; then status=1; elif [ $status = 0 ]; then status=75; fi
  return 1
}

for precision in "${precisions[@]}"; do
  for workload in "${workloads[@]}"; do
    name=$precision-$workload
    run_step "$name" "${cli[@]}" throughput --works "$workload" --precision "$precision" "${timing_flags[@]}" \
      --json "$out/$name.json" --chart "$out/$name.png"
  done
done
run_step tests env JAX_DEFAULT_MATMUL_PRECISION=float32 XLA_FLAGS=--xla_gpu_enable_triton_gemm=false \
  "${cli[0]}" -m pytest -p no:cacheprovider "${tests[@]}"

if [ ${#sweep_flags[@]} != 0 ]; then
  run_step "learning-$(echo "${sweep_flags[*]}" | cksum | cut -d' ' -f1)" "${cli[@]}" sweep "${sweep_flags[@]}" --runs "$out/runs"
else
  for env in "${envs[@]}"; do
    dataset=$out/$env-replica.hdf5 policy_files=("$policies/${env%%-*}"[-_]medium-{v2,excerpt}.hdf5)
    [ -f "${policy_files[0]}" ] || policy_files=("${policy_files[1]}")
    record=(replica --policy "${policy_files[0]}")
    [ -z "${REHEARSAL:-}" ] || record=(collect --steps 300)
    [ -f "$dataset" ] || run_step "replica-$env" "${cli[@]}" "${record[@]}" --env "$env" --out "$dataset" || continue
    run_step "learning-$env" "${cli[@]}" sweep --algorithms ravl oracle_mbpo mopo --envs "$env" --jobs 3 \
      --set dataset "$dataset" --set model.max-epochs 50 "${run_flags[@]}" --runs "$out/runs"
  done
fi
[ ! -d "$out/runs" ] || "${cli[@]}" report "$out/runs" --out "$out/report" || [ $status != 0 ] || status=1
exit $status
