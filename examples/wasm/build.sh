#!/bin/sh
# Usage: build.sh [OUTPUT]. Needs `pip install ziglang`; PYTHON names the interpreter that has it.
set -eu
"${PYTHON:-python3}" -m ziglang build-exe -target wasm32-freestanding -O ReleaseSmall \
  -fno-entry -fno-compiler-rt -fno-ubsan-rt -rdynamic \
  -femit-bin="${1:-fork.wasm}" "$(dirname "$0")/fork.c"
