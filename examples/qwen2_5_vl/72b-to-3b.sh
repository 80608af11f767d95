#!/usr/bin/env bash
# DATA=train.jsonl bash examples/qwen2_5_vl/72b-to-3b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/72b-to-3b.yaml" "$@"
