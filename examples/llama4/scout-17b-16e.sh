#!/usr/bin/env bash
# DATA=train.jsonl bash examples/llama4/scout-17b-16e.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/scout-17b-16e.yaml" "$@"
