#!/usr/bin/env bash
# GRPO teaches SmolVLM-256M to name the colour of the smaller of two circles. Arguments are config overrides.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
use_venv vision
data=${DATA_DIR:-data/vision}
[ -f "$data/train.parquet" ] || python "$here/task.py" "$data"

exec python -m hybridrl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$data/train.parquet" \
    data.val_files="$data/val.parquet" \
    data.train_batch_size=8 \
    data.max_prompt_length=64 \
    data.max_response_length=3 \
    data.mm_processor_kwargs='{do_image_splitting: false, size: {longest_edge: 128}, max_image_size: {longest_edge: 128}}' \
    custom_reward_function.path="$here/task.py" \
    actor_rollout_ref.model.path=HuggingFaceTB/SmolVLM-256M-Instruct \
    actor_rollout_ref.rollout.n=16 \
    actor_rollout_ref.actor.freeze_vision_tower=true \
    actor_rollout_ref.actor.ppo_mini_batch_size=8 \
    actor_rollout_ref.actor.optim.lr=2e-5 \
    trainer.total_training_steps=16 \
    trainer.project_name=vision \
    trainer.experiment_name="$(date +%Y%m%d-%H%M%S)" \
    "$@"
