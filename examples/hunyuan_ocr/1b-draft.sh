#!/usr/bin/env bash
# DATA=replies.jsonl bash examples/hunyuan_ocr/1b-draft.sh [flags]. ../launch.sh lists the other variables.
#SBATCH --signal=B:TERM@300 --requeue --open-mode=append
here=$(cd "$(dirname "$0")" && pwd)
if [[ ! -e $here/../launch.sh ]]; then  # sbatch runs a copy, and knows of what.
    here=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's|^ *Command=\(/.*\)/1b-draft.sh.*|\1|p')
    : "${here:=$SLURM_SUBMIT_DIR/examples/hunyuan_ocr}"
fi
SCRIPT=pretrain_draft.py exec bash "$here/../launch.sh" "$here/1b-draft.yaml" "$@"
