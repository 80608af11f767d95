#!/usr/bin/env bash
# DATA=videos.jsonl bash examples/qwen3_vl/8b-long-video.sh [flags]. ../launch.sh lists the other variables.
here=$(cd "$(dirname "$0")" && pwd)
exec bash "$here/../launch.sh" "$here/8b-long-video.yaml" "$@"
