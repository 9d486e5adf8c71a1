# Sourced by the other scripts.
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

# $PYTHON, else the active environment's if it has SORA-DET, else the one that `make` set up.
python=${PYTHON:-python3}
if [[ -z ${PYTHON:-} && -x $tools/../.venv/bin/python ]] && ! "$python" -c "import sora_det" 2>/dev/null; then
    python=$tools/../.venv/bin/python
fi

# launch SCRIPT PROCESSES ARGUMENTS...
launch() {
    local script=$tools/$1 processes=$2
    shift 2
    if ! [[ $processes =~ ^[1-9][0-9]*$ ]]; then
        echo "error: '$processes' is not a number of processes. Give the number of GPUs, or 1." >&2
        exit 2
    fi
    if [[ ${NNODES:-1} == 1 && $processes == 1 ]]; then
        RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 exec "$python" "$script" "$@"  # as torchrun would, but sooner
    fi
    # torchrun would leave each process one thread, which starves training on a CPU.
    local cores
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}
    exec "$python" "$tools/launch.py" --nproc-per-node "$processes" \
        --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" \
        --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
        -- "$script" "$@" --launcher pytorch
}
