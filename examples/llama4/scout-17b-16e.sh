#!/usr/bin/env bash
# DATA=train.jsonl bash examples/llama4/scout-17b-16e.sh [flags]. ../launch.sh lists the other variables.
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
here=$(cd "$(dirname "$0")" && pwd)
if [[ ! -e $here/../launch.sh ]]; then  # sbatch runs a copy, and knows of what.
    here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(/.*\)/scout-17b-16e.sh.*|\1|p')
    : "${here:=$SLURM_SUBMIT_DIR/examples/llama4}"
fi
exec bash "$here/../launch.sh" "$here/scout-17b-16e.yaml" "$@"
