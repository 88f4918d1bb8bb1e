#!/usr/bin/env bash
# Qwen2.5-7B on 8 GPUs.
# Set TRAIN and VAL to the data files. Arguments are config overrides.
set -euo pipefail
exec python "$(dirname "$0")/main.py" \
    data.train_files="${TRAIN:?Set TRAIN to the training prompts}" \
    data.val_files="${VAL:?Set VAL to the validation prompts}" \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-7B \
    data.train_batch_size=512 \
    data.max_prompt_length=2048 \
    data.max_response_length=8192 \
    data.filter_overlong_prompts=true \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    trainer.total_training_steps=200 \
    trainer.n_gpus_per_node=8 \
    trainer.test_freq=10 \
    trainer.save_freq=50 \
    trainer.experiment_name=flowrl \
    "$@"
