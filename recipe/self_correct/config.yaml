algorithm:
  adv_estimator: rloo
data:
  max_prompt_length: 2048
actor_rollout_ref:
  actor:
    loss_agg_mode: seq-mean-token-sum
    policy_loss: {loss_mode: gpg}
    use_kl_loss: true
    kl_loss_coef: 0.01
  rollout:
    n: 4

quick_start:
  self_correct:
    instruction: Check your answer. Give only the number.
    alpha: 0.5
  algorithm:
    adv_estimator: rloo
  actor_rollout_ref:
    actor:
      optim: {lr: 2.0e-5}
    rollout: {n: 8}
  data:
    val_max_samples: 64
  trainer:
    total_training_steps: 12
