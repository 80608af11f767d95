#!/usr/bin/env bash
# DATA=train.jsonl bash examples/qwen2_5_vl/3b.sh [flags]. ../launch.sh lists the other variables.
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
here=$(cd "$(dirname "$0")" && pwd)
if [[ ! -e $here/../launch.sh ]]; then  # sbatch runs a copy, and knows of what.
    here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(/.*\)/3b.sh.*|\1|p')
    : "${here:=$SLURM_SUBMIT_DIR/examples/qwen2_5_vl}"
fi
exec bash "$here/../launch.sh" "$here/3b.yaml" "$@"
