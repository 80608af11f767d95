#!/usr/bin/env bash
# DATA=train.jsonl bash examples/qwen3_vl/30b-a3b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/30b-a3b.yaml" "$@"
