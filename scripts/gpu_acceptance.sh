#!/usr/bin/env bash
# The whole product on your GPUs: PPO on GSM8K with Qwen2.5-0.5B-Instruct, through Ray and a real engine.
#   scripts/gpu_acceptance.sh [vllm|sglang|native] [key=value ...]
# It takes hours on one GPU. The data is fetched from the hub, or read from the folder that GSM8K names.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
engine=vllm
if [[ ${1:-} =~ ^(vllm|sglang|native)$ ]]; then
    engine=$1
    shift
fi
if [ "$engine" = native ]; then use_venv; else use_engine_venv "$engine"; fi
data=${DATA_DIR:-data/gsm8k}
run=${RUN_DIR:-checkpoints/acceptance/$engine}
if [ ! -f "$data/train.parquet" ]; then
    python "$ROOT/examples/data_preprocess/gsm8k.py" --local_save_dir "$data" ${GSM8K:+--local_dataset_path "$GSM8K"}
fi

python -m hybridrl.trainer.main_ppo \
    algorithm.adv_estimator=gae \
    data.train_files="$data/train.parquet" \
    data.val_files="$data/test.parquet" \
    data.train_batch_size=256 \
    data.max_prompt_length=512 \
    data.max_response_length=512 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.rollout.name="$engine" \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.4 \
    critic.optim.lr=1e-5 \
    trainer.device=cuda \
    trainer.total_epochs=15 \
    trainer.test_freq=29 \
    trainer.save_freq=29 \
    trainer.default_local_dir="$run" \
    "$@"

python - "$run/metrics.jsonl" <<'REPORT'
import json, sys
records = [json.loads(line) for line in open(sys.argv[1])]
scores = [100 * value for record in records for name, value in record.items() if name.startswith("val-core/")]
steps = [record["timing_s/step"] for record in records if "timing_s/step" in record]
print("\nGSM8K test score     before  after")
print(f"this run             {scores[0]:6.1f} {scores[-1]:6.1f}   ({len(steps)} steps of {sum(steps) / len(steps):.1f} s)")
print("verl, as published     49.6   56.7")
print("The first score counts only answers given after ####, so it may be far lower than the model's published one.")
REPORT
