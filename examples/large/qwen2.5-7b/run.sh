#!/usr/bin/env bash
# GRPO on Qwen2.5-7B, on one node of 8 GPUs with 80 GB each: FSDP2, and a vLLM replica on each GPU.
# Set TRAIN and VAL to the data files. Arguments are config overrides. To see the plan anywhere, without the model:
#   MODEL=examples/large/qwen2.5-7b TRAIN=- VAL=- examples/large/qwen2.5-7b/run.sh trainer.dry_run=true
set -euo pipefail
exec python -m hybridrl.trainer.main_ppo \
    data.train_files="${TRAIN:?Set TRAIN to the training prompts}" \
    data.val_files="${VAL:?Set VAL to the validation prompts}" \
    actor_rollout_ref.model.path="${MODEL:-Qwen/Qwen2.5-7B-Instruct}" \
    algorithm.adv_estimator=grpo \
    data.max_prompt_length=2048 \
    data.max_response_length=8192 \
    data.train_batch_size=256 \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 \
    actor_rollout_ref.actor.use_kl_loss=true \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=32768 \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.7 \
    trainer.device=cuda \
    trainer.device_memory_gb=80 \
    trainer.nnodes=1 \
    trainer.n_gpus_per_node=8 \
    trainer.save_freq=20 \
    trainer.experiment_name=qwen2.5-7b \
    "$@"
