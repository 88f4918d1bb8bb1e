# What the launches in this folder train: GRPO on GSM8K. SHARED is a folder that every node mounts at the same path.
algorithm:
  adv_estimator: grpo
data:
  train_files: ${oc.env:SHARED}/gsm8k/train.parquet
  val_files: ${oc.env:SHARED}/gsm8k/test.parquet
  train_batch_size: 256
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B-Instruct
  rollout:
    n: 8
  actor:
    ppo_mini_batch_size: 64
    use_kl_loss: true
trainer:
  # Named here, since nodes that are still starting cannot be asked what they have.
  device: cuda
  nnodes: 2
  n_gpus_per_node: 8
  placement_timeout: 900
  total_epochs: 5
  save_freq: 20
  default_local_dir: ${oc.env:SHARED}/runs/${trainer.experiment_name}
