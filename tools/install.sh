#!/usr/bin/env bash
# Creates .venv with megamm and its development tools. Set PYTHON to choose the interpreter.
# install.sh FOLDER EXTRAS creates another environment.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:-.venv}
extras=${2:-dev}

is_new_enough() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; }

find_python() {
    local python
    # pyenv's shims hide the versions that are not selected, so look in its folder too.
    for python in python3.12 python3.13 python3.14 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
        if is_new_enough "$python"; then echo "$python"; return; fi
    done
    if command -v uv >/dev/null && uv python install 3.12 >&2; then uv python find 3.12; return; fi
    for conda in micromamba mamba conda; do
        if command -v $conda >/dev/null && $conda create -y -p "$PWD/.python" -c conda-forge python=3.12 >&2; then
            echo "$PWD/.python/bin/python"; return
        fi
    done
    echo "megamm needs Python 3.12 or newer. Install it from python.org or your package manager, or install" \
        "uv (pip install uv), then run this again." >&2
    return 1
}

if ! is_new_enough "$venv/bin/python"; then
    python=${PYTHON:-$(find_python)}
    is_new_enough "$python" || { echo "PYTHON=$python is not Python 3.12 or newer." >&2; exit 1; }
    if command -v uv >/dev/null; then uv venv --clear --python "$python" "$venv"; else "$python" -m venv --clear "$venv"; fi
fi
uv=$(command -v uv || echo "$venv/bin/uv")
[ -x "$uv" ] || "$venv/bin/python" -m pip install --quiet uv
# Without compiled bytecode, every rank would compile torch and Megatron as it starts.
UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1} "$uv" pip install --python "$venv/bin/python" --editable ".[$extras]"
# The tests load drafts with z-lab's client, whose pinned dependencies serve only its benchmark.
"$uv" pip install --python "$venv/bin/python" --no-deps dflash==0.1.0
