#!/usr/bin/env bash
# From the checkout, with its environment active:
#   SHARED=/scratch/me sbatch --nodes=4 examples/cluster/slurm.sbatch [key=value ...]
#SBATCH --job-name=hybridrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail
export SHARED=${SHARED:?Name a folder that every node mounts}
# A token of this job's own. Slurm hands the environment to every step, so it is never written down.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID

head=$SLURMD_NODENAME # This script, and so the driver, runs there.
ip=${HEAD_IP:-$(getent ahostsv4 "$head" | awk 'NR == 1 { print $1 }')}
address=$ip:${PORT:-6379}
step=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --overlap)
node=(--num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "$SLURM_GPUS_ON_NODE" --disable-usage-stats --block)

# Slurm ends these steps when the script ends.
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" \
    ray start --head --node-ip-address "$ip" --port "${address##*:}" --include-dashboard false "${node[@]}" &
until ray health-check --address "$address" >/dev/null 2>&1; do
    if ((SECONDS > 300)) || ! kill -0 $! 2>/dev/null; then
        echo "Ray's head did not start on $head." >&2
        exit 1
    fi
    sleep 2
done
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" ray start --address "$address" "${node[@]}" &
fi

# The driver waits for the nodes. Under the job's id, a requeued job finds its run folder again.
python -m hybridrl.trainer.main_ppo --config-path examples/cluster \
    trainer.ray_address="$address" \
    trainer.nnodes="$SLURM_JOB_NUM_NODES" \
    trainer.n_gpus_per_node="$SLURM_GPUS_ON_NODE" \
    trainer.experiment_name="slurm-$SLURM_JOB_ID" \
    "$@"
