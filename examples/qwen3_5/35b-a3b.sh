#!/usr/bin/env bash
# DATA=train.jsonl bash examples/qwen3_5/35b-a3b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/35b-a3b.yaml" "$@"
