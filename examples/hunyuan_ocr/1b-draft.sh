#!/usr/bin/env bash
# DATA=replies.jsonl bash examples/hunyuan_ocr/1b-draft.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
SCRIPT=pretrain_draft.py exec bash "$here/../launch.sh" "$here/1b-draft.yaml" "$@"
