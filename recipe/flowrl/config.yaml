algorithm:
  adv_estimator: grpo  # The reward, normalised within its group.
actor_rollout_ref:
  rollout:
    n: 8
