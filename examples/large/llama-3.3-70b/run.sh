#!/usr/bin/env bash
# GRPO on Llama-3.3-70B, on 8 nodes of 8 GPUs with 80 GB each: FSDP2 with Ulysses, and vLLM replicas of 4 GPUs.
# Set RAY_ADDRESS to the cluster, as docs/clusters.md shows.
# Set TRAIN and VAL to the data files. Arguments are config overrides. To see the plan anywhere, without the model:
#   MODEL=examples/large/llama-3.3-70b TRAIN=- VAL=- examples/large/llama-3.3-70b/run.sh trainer.dry_run=true
set -euo pipefail
exec python -m hybridrl.trainer.main_ppo \
    data.train_files="${TRAIN:?Set TRAIN to the training prompts}" \
    data.val_files="${VAL:?Set VAL to the validation prompts}" \
    actor_rollout_ref.model.path="${MODEL:-meta-llama/Llama-3.3-70B-Instruct}" \
    algorithm.adv_estimator=grpo \
    data.max_prompt_length=2048 \
    data.max_response_length=8192 \
    data.train_batch_size=512 \
    actor_rollout_ref.actor.ppo_mini_batch_size=128 \
    actor_rollout_ref.actor.use_kl_loss=true \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=12288 \
    actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=2 \
    actor_rollout_ref.actor.fsdp_config.optimizer_offload=true \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.75 \
    trainer.device=cuda \
    trainer.device_memory_gb=80 \
    trainer.nnodes=8 \
    trainer.n_gpus_per_node=8 \
    trainer.save_freq=20 \
    trainer.experiment_name=llama-3.3-70b \
    "$@"
