"""TRL's quick start for GRPO, with only the trainer's call replaced. Arguments are config overrides."""

import random
import re
import sys

from datasets import Dataset

import hybridrl

pairs = [(a, b) for a in range(10, 100) for b in range(a + 1, 100)]
random.Random(0).shuffle(pairs)
dataset = Dataset.from_list(
    [
        {
            "prompt": [{"role": "user", "content": f"Which is larger, {a} or {b}? Give only the number."}],
            "larger": max(a, b),
        }
        for a, b in (pair if i % 2 else pair[::-1] for i, pair in enumerate(pairs))
    ]
).train_test_split(test_size=128, seed=0)


def correct(completions, larger, **kwargs):
    named = [set(re.findall(r"\d+", completion[0]["content"])) for completion in completions]
    return [float(numbers == {str(number)}) for numbers, number in zip(named, larger, strict=True)]


def tidy(completions, **kwargs):
    return [float(len(completion[0]["content"]) < 5) for completion in completions]


result = hybridrl.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    reward_funcs=[correct, tidy],
    reward_weights=[0.9, 0.1],
    config=[
        "actor_rollout_ref.actor.optim.lr=2e-5",
        "data.max_response_length=10",
        "trainer.total_training_steps=20",
        *sys.argv[1:],
    ],
)
print(result.model_path)
