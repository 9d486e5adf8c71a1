#!/usr/bin/env bash
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 CONFIG PROCESSES [arguments of tools/train.py]" >&2; exit 2; }
source "$(dirname "$0")/launch.sh"
launch train.py "$2" "$1" "${@:3}"
