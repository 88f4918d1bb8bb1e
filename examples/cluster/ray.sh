#!/usr/bin/env bash
# A bare Ray cluster. Every machine needs `pip install -e ".[cluster]"` and the same RAY_AUTH_TOKEN.
#
#   ray.sh head ADDRESS               on the first machine; ADDRESS is its own, on the cluster's private network
#   ray.sh node HEAD ADDRESS          on each other machine
#   ray.sh run [key=value ...]        on the first machine: train, with the driver in this shell
#   ray.sh submit [key=value ...]     there, or through `ssh -L 8265:127.0.0.1:8265`: train as a job that outlives it
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:?Make one with: openssl rand -hex 32}

case ${1:-} in
head)
    exec ray start --head --node-ip-address "$2" --port 6379 --dashboard-host 127.0.0.1 --disable-usage-stats
    ;;
node)
    exec ray start --address "$2:6379" --node-ip-address "$3" --disable-usage-stats
    ;;
run)
    export SHARED=${SHARED:?Name a folder that every node mounts}
    exec python -m hybridrl.trainer.main_ppo --config-path "$here" "trainer.ray_address=${RAY_ADDRESS:-auto}" "${@:2}"
    ;;
submit)
    # Ray shows a job's command and variables to all its users. Export secrets before `ray.sh head` instead.
    exec ray job submit --address "${DASHBOARD:-http://127.0.0.1:8265}" --working-dir "$here" \
        --runtime-env-json "{\"env_vars\": {\"SHARED\": \"${SHARED:?Name a folder that every node mounts}\"}}" \
        -- python -m hybridrl.trainer.main_ppo --config-path . "${@:2}"
    ;;
*)
    sed -n '2,7s/^# \{0,1\}//p' "$0" >&2
    exit 2
    ;;
esac
