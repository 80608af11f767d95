#!/usr/bin/env bash
# Builds a new VLM from DINOv2-small and SmolLM2-135M, trains its projector, then trains all of it.
# It uses handwritten digits unless DATA is set, and fits a CPU. Flags go to both stages.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$here/../../.venv/bin/python
[[ -n ${PYTHON:-} ]] || PYTHON=$([[ -x $venv ]] && echo "$venv" || echo python3)
out=${OUTPUT:-out/from_parts}

if [[ -z ${DATA:-} ]]; then
    "$PYTHON" "$here/../digits.py" "$out/data"
    DATA=$out/data/train.jsonl VALID_DATA=$out/data/held_out.jsonl
fi
export PYTHON DATA VALID_DATA

[[ -e $out/assembled/config.json ]] || "$PYTHON" -m megamm assemble --vision-model facebook/dinov2-small \
    --language-model HuggingFaceTB/SmolLM2-135M-Instruct --output "$out/assembled"
MODEL=$out/assembled OUTPUT=$out/stage1 bash "$here/../launch.sh" "$here/stage1.yaml" "$@"
MODEL=$out/stage1/model OUTPUT=$out/stage2 bash "$here/../launch.sh" "$here/stage2.yaml" "$@"
