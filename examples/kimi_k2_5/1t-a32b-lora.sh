#!/usr/bin/env bash
# DATA=train.jsonl bash examples/kimi_k2_5/1t-a32b-lora.sh [flags]. ../launch.sh lists the other variables.
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
here=$(cd "$(dirname "$0")" && pwd)
if [[ ! -e $here/../launch.sh ]]; then  # sbatch runs a copy, and knows of what.
    here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(/.*\)/1t-a32b-lora.sh.*|\1|p')
    : "${here:=$SLURM_SUBMIT_DIR/examples/kimi_k2_5}"
fi
exec bash "$here/../launch.sh" "$here/1t-a32b-lora.yaml" "$@"
