#!/usr/bin/env bash
# Starts one node's ranks: launch.sh CONFIG.yaml [flags]. The flags win over the file.
#
# DATA, VALID_DATA   data paths (or pass --train-data-path)
# MODEL              another Hub name or folder than the file's
# OUTPUT             checkpoints, metrics and the export; default out/<family>-<size>
# NPROC_PER_NODE     default: this node's GPUs, or 1 without any
# NNODES, NODE_RANK, MASTER_ADDR, MASTER_PORT   for several nodes; under Slurm they come from the allocation
# SCRIPT             pretrain_draft.py in place of pretrain_vlm.py
# PYTHON             default: the checkout's .venv, then python3
set -euo pipefail
config=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -n ${SLURM_JOB_ID:-} ]]; then
    if [[ -z ${SLURM_STEP_ID:-} && ${SLURM_NNODES:-1} -gt 1 ]]; then  # in the batch script: start every node
        exec srun --ntasks="$SLURM_NNODES" --ntasks-per-node=1 bash "$root/examples/launch.sh" "$config" "$@"
    fi
    : "${NNODES:=${SLURM_NNODES:-1}}" "${NODE_RANK:=${SLURM_NODEID:-0}}"
    : "${MASTER_ADDR:=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}"
    : "${MASTER_PORT:=$((20000 + SLURM_JOB_ID % 10000))}"
fi
if [[ ${NNODES:=1} -gt 1 ]]; then
    : "${NODE_RANK:?set it to the number of this node, from 0}" "${MASTER_ADDR:?set it to the address of node 0}"
    meeting=(--nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}")
else
    meeting=(--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)  # any free port
fi

[[ -n ${PYTHON:-} ]] || PYTHON=$([[ -x $root/.venv/bin/python ]] && echo "$root/.venv/bin/python" || echo python3)
: "${NPROC_PER_NODE:=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count() or 1)')}"
: "${OUTPUT:=out/$(basename "$(dirname "$config")")-$(basename "$config" .yaml)}"

flags=(--save "$OUTPUT/checkpoints" --load "$OUTPUT/checkpoints" --export-hf "$OUTPUT/model")
flags+=(--save-interval 500 --keep-last-checkpoints 2 --exit-signal-handler)
flags+=(--metrics-file "$OUTPUT/metrics.jsonl" --tensorboard-dir "$OUTPUT/tensorboard")
[[ -z ${MODEL:-} ]] || flags+=(--hf-model "$MODEL")
[[ -z ${DATA:-} ]] || flags+=(--train-data-path "$DATA")
[[ -z ${VALID_DATA:-} ]] || flags+=(--valid-data-path "$VALID_DATA")

exec "$PYTHON" -m torch.distributed.run "${meeting[@]}" --nproc-per-node "$NPROC_PER_NODE" \
    -- "$root/${SCRIPT:-pretrain_vlm.py}" --config "$config" "${flags[@]}" "$@"
