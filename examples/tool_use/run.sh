#!/usr/bin/env bash
# GRPO teaches SmolLM2-135M to use a calculator, after a short supervised warm-up. Arguments are config overrides.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
source "$here/../../scripts/setup.sh"
use_venv
data=${DATA_DIR:-data/tool_use}
[ -f "$data/model/tokenizer.json" ] || python "$here/task.py" "$data"

exec python -m hybridrl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files="$data/train.jsonl" \
    data.val_files="$data/val.jsonl" \
    data.train_batch_size=4 \
    data.max_prompt_length=64 \
    data.max_response_length=80 \
    custom_reward_function.path="$here/task.py" \
    actor_rollout_ref.model.path="$data/model" \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.multi_turn.enable=true \
    actor_rollout_ref.rollout.multi_turn.format=hermes \
    actor_rollout_ref.rollout.multi_turn.tool_config_path="$here/tools.yaml" \
    actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2 \
    actor_rollout_ref.actor.ppo_mini_batch_size=4 \
    actor_rollout_ref.actor.optim.lr=5e-6 \
    trainer.total_training_steps=6 \
    trainer.project_name=tool_use \
    trainer.experiment_name="$(date +%Y%m%d-%H%M%S)" \
    "$@"
