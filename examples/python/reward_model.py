"""A reward model learns to prefer a bare number, and PPO then pleases it. Arguments are overrides for PPO."""

import random
import sys

import hybridrl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDY = ["To find the larger number, we", "The larger number is {0}.", "{0} is larger than {1}.", "Let's compare them:"]

rng, rows = random.Random(0), []
for a, b in rng.sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], 192):
    question = f"Which is larger, {a} or {b}? Give only the number."
    rows.append(
        {"prompt": question, "chosen": str(max(a, b)), "rejected": rng.choice(WORDY).format(max(a, b), min(a, b))}
    )

scorer = hybridrl.rm(MODEL, rows[64:], eval_dataset=rows[:64], config={"optim.lr": 5e-5})

prompts = [{"prompt": row["prompt"]} for row in rows]
hybridrl.train(
    MODEL,
    prompts[64:],
    eval_dataset=prompts[:64],
    config=[
        "algorithm.adv_estimator=gae",
        "reward_model.enable=true",
        f"reward_model.model.path={scorer.model_path}",
        "reward.rule_weight=0",
        "actor_rollout_ref.rollout.n=4",
        "actor_rollout_ref.actor.optim.lr=2e-5",
        "data.max_response_length=10",
        "trainer.total_training_steps=8",
        *sys.argv[1:],
    ],
)
