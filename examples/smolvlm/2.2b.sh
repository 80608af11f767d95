#!/usr/bin/env bash
# DATA=train.jsonl bash examples/smolvlm/2.2b.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/2.2b.yaml" "$@"
