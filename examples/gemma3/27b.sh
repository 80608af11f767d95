#!/usr/bin/env bash
# DATA=train.jsonl bash examples/gemma3/27b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/27b.yaml" "$@"
