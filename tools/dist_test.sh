#!/usr/bin/env bash
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
[[ $# -ge 3 ]] || { echo "usage: $0 CONFIG WEIGHTS PROCESSES [arguments of tools/test.py]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
launch test.py "$3" "$1" "$2" "${@:4}"
