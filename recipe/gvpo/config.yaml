algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false  # The reward, less its group's mean.
actor_rollout_ref:
  rollout:
    n: 5

quick_start:
  actor_rollout_ref:
    rollout: {n: 8}
