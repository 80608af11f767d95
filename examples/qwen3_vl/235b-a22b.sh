#!/usr/bin/env bash
# DATA=train.jsonl bash examples/qwen3_vl/235b-a22b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/235b-a22b.yaml" "$@"
