#!/usr/bin/env bash
# GRPO teaches Flan-T5-small to pick the second word of a list. Arguments are config overrides.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
use_venv
data=${DATA_DIR:-data/seq2seq}
[ -f "$data/train.jsonl" ] || python "$here/task.py" "$data"

exec python -m hybridrl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$data/train.jsonl" \
    data.val_files="$data/val.jsonl" \
    data.train_batch_size=16 \
    data.max_prompt_length=64 \
    data.max_response_length=3 \
    custom_reward_function.path="$here/task.py" \
    actor_rollout_ref.model.path=google/flan-t5-small \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.actor.ppo_mini_batch_size=16 \
    actor_rollout_ref.actor.optim.lr=1e-4 \
    trainer.total_training_steps=20 \
    trainer.project_name=seq2seq \
    trainer.experiment_name="$(date +%Y%m%d-%H%M%S)" \
    "$@"
