#!/usr/bin/env bash
# Install what is needed, and run the core tests, or a suite against a real dependency. Other arguments go to pytest.
#   scripts/test.sh [vllm|sglang|megatron|cluster|postgres|trackers] [arguments]
set -euo pipefail
source "$(dirname "$0")/setup.sh"
cd "$ROOT"
# The shims are written for these versions of the engines.
case ${1:-} in
vllm) use_engine_venv vllm vllm==0.33.0 ;;
sglang) use_engine_venv sglang sglang==1.0.1 --excludes tests/suites/sglang/excludes.txt ;;
megatron | cluster) use_venv "test,$1" ;;
postgres)
    use_venv test,postgres
    source scripts/postgres.sh
    ;;
trackers) use_venv test,tensorboard,wandb,mlflow,swanlab ;;
*)
    if [[ ${1:-} =~ ^[a-z]+$ && ! -e $1 ]]; then
        echo "There is no test suite named $1. There are trackers, vllm, sglang, megatron, cluster and postgres." >&2
        exit 2
    fi
    use_venv test,test-agents,sql
    # Most tests wait on one process, so two files run at once. -n0 turns that off.
    OMP_NUM_THREADS=1 exec python -m pytest -q -n2 --dist loadfile "$@"
    ;;
esac
exec python -m pytest -q "tests/suites/$1" "${@:2}"
