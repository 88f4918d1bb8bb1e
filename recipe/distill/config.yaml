distillation:
  enabled: true
  distillation_loss: {loss_mode: full, use_task_rewards: false}
  teacher_models:
    teacher_model:
      model_path: ${actor_rollout_ref.ref.model.path}
reward:
  rule_weight: 0
actor_rollout_ref:
  rollout:
    n: 1
    val_kwargs: {do_sample: true, temperature: 1.0}

quick_start:
  actor_rollout_ref:
    ref:
      model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
    rollout: {n: 2}
  data:
    val_max_samples: 64
  trainer:
    total_training_steps: 10
