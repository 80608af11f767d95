#!/usr/bin/env bash
# Starts one node's ranks: launch.sh CONFIG.yaml [flags]. The flags win over the file.
#
# DATA, VALID_DATA   data paths (or pass --train-data-path)
# MODEL              another Hub name or folder than the file's
# OUTPUT             checkpoints, metrics and the export; default out/<family>-<size>
# NPROC_PER_NODE     default: this node's GPUs, or 1 without any
# NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT   for several nodes; under Slurm they come from the allocation
# MAX_RESTARTS       after failures, in a row without a new checkpoint; default 10
# SCRIPT             pretrain_draft.py in place of pretrain_vlm.py
# PYTHON             default: the checkout's .venv, then python3
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
set -euo pipefail
config=$1
shift
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ ! -e $here/launch.sh ]]; then  # sbatch runs a copy, and knows of what.
    here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(/.*\)/launch.sh.*|\1|p')
    : "${here:=$SLURM_SUBMIT_DIR/examples}"
fi
root=$(cd "$here/.." && pwd)

# Runs this script as a step with one task a node. Slurm tells only steps of a preemption.
run_as_step() {
    local nodes=${SLURM_NNODES:-1} step is_interrupted status=0 task=(bash "$root/examples/launch.sh" "$@")
    if [[ $nodes -eq 1 && -n ${CUDA_VISIBLE_DEVICES+set} ]]; then  # srun would replace the caller's choice.
        task=(env "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" "${task[@]}")
    fi
    # The one task takes all that the job has on its node.
    unset SLURM_{CPUS,GPUS,TRES}_PER_TASK SLURM_{GPU,TRES}_BIND SLURM_NTASKS_PER_GPU
    SLURM_CPU_BIND=none SLURM_OVERLAP=1 SLURM_KILL_BAD_EXIT=1 srun --ntasks="$nodes" --ntasks-per-node=1 "${task[@]}" &
    step=$!
    trap 'is_interrupted=1; kill -USR1 $step 2>/dev/null || true' TERM USR1 INT  # srun answers SIGTERM by killing.
    until is_interrupted=; wait $step && status=0 || status=$?; [[ -z $is_interrupted ]]; do :; done
    exit "$status"
}

if [[ -n ${SLURM_JOB_ID:-} ]]; then
    # A batch script has no step's number, and salloc's shell may have one near 2^32. A container may have no srun.
    if [[ ${SLURM_STEP_ID:-4294967295} -gt 4294967000 ]] && { [[ ${SLURM_NNODES:-1} -gt 1 ]] || hash srun 2>/dev/null; }; then
        run_as_step "$config" "$@"
    fi
    if [[ -n ${SLURM_GPUS_PER_TASK:-} && -z ${NODE_RANK:-} && ${SLURM_STEP_NUM_TASKS:-0} -gt ${SLURM_NNODES:-1} ]]; then
        echo "error: one task starts all ranks of a node. Give srun --gpus-per-node in place of --gpus-per-task." >&2
        exit 1
    fi
    if [[ -z ${NODE_RANK:-} && ${SLURM_LOCALID:-0} -gt 0 ]]; then  # A node's first task starts all its ranks.
        exit 0
    fi
    : "${NNODES:=${SLURM_NNODES:-1}}" "${NODE_RANK:=${SLURM_NODEID:-0}}"
    if [[ $NNODES -gt 1 ]]; then
        : "${MASTER_ADDR:=$(scontrol show hostnames "${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}" | sed -n 1p)}"
        : "${MASTER_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"
    fi
fi
if [[ ${NNODES:=1} -gt 1 ]]; then
    : "${NODE_RANK:?set it to the number of this node, from 0}" "${MASTER_ADDR:?set it to the address of node 0}"
    meeting=(--nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
else
    meeting=(--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)  # any free port
fi

[[ -n ${PYTHON:-} ]] || PYTHON=$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)
: "${OUTPUT:=out/$(basename "$(dirname "$config")")-$(basename "$config" .yaml)}"

flags=(--save "$OUTPUT/checkpoints" --load "$OUTPUT/checkpoints" --export-hf "$OUTPUT/model")
flags+=(--save-interval 500 --keep-last-checkpoints 2 --exit-signal-handler)
flags+=(--grad-norm-skip-factor 10 --max-rollbacks 3 --log-straggler --check-weight-hash-across-dp-replicas-interval 500)
flags+=(--metrics-file "$OUTPUT/metrics.jsonl" --tensorboard-dir "$OUTPUT/tensorboard")
[[ -z ${MODEL:-} ]] || flags+=(--hf-model "$MODEL")
[[ -z ${DATA:-} ]] || flags+=(--train-data-path "$DATA")
[[ -z ${VALID_DATA:-} ]] || flags+=(--valid-data-path "$VALID_DATA")

# megamm.launcher is torchrun, with other rules for signals and restarts.
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "$PYTHON" -m megamm.launcher "${meeting[@]}" --nproc-per-node "${NPROC_PER_NODE:-gpus}" \
    --max-restarts "${MAX_RESTARTS:-10}" -- "$root/${SCRIPT:-pretrain_vlm.py}" --config "$config" "${flags[@]}" "$@"
