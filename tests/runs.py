"""Whole training runs on tiny models."""

import json
import time
from pathlib import Path

from safetensors.torch import load_file

from hybridrl.config import load_config
from hybridrl.trainer import PPOTrainer

# Dense, so that a random model has something to learn from; but equal within the groups of "flat" rows.
REWARD = """
def compute_score(solution_str, data_source):
    share = sum(c.isascii() and c.isalpha() for c in solution_str) / 8
    return 0.1 if data_source == "flat" else {"score": share, "characters": len(solution_str)}
"""
SHORT = {
    "actor.": "actor_rollout_ref.actor.",
    "model.": "actor_rollout_ref.model.",
    "ref.": "actor_rollout_ref.ref.",
    "rollout.": "actor_rollout_ref.rollout.",
}


def overrides(folder, model, settings=(), reward=REWARD):
    """SGD, so that the change of the weights is the gradient, and a difference in it is not magnified."""
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": f"Say {'ab' * i}", "data_source": "flat" if i % 3 == 1 else "letters"} for i in range(12)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(reward)
    words = f"""
        data.train_files={folder}/rows.jsonl data.train_batch_size=5 data.max_response_length=8
        data.max_prompt_length=64 custom_reward_function.path={folder}/reward.py reward.num_workers=1
        algorithm.adv_estimator=grpo model.path={model} model.compute_dtype=float32 rollout.n=3
        rollout.stop_token_ids=[3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20]
        actor.ppo_mini_batch_size=5 actor.optim.optimizer=SGD actor.optim.lr=0.05
        critic.optim.optimizer=SGD critic.optim.lr=0.05
        trainer.total_training_steps=2 trainer.default_local_dir={folder}/run trainer.launcher=inline trainer.device=cpu
    """.split()
    spelled = []
    for word in (*words, *settings):
        prefix = next((short for short in SHORT if word.startswith(short)), "")
        spelled.append(SHORT.get(prefix, "") + word.removeprefix(prefix))
    return spelled


class Run:
    def __init__(self, folder):
        self.path = Path(folder, "run")
        self.metrics = [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def model(self, role="actor"):
        step = (self.path / "latest_checkpointed_iteration.txt").read_text()
        return self.path / f"global_step_{step}" / role / "huggingface"

    def weights(self, role="actor"):
        return load_file(self.model(role) / "model.safetensors")

    def change(self, model):
        before = load_file(Path(model, "model.safetensors"))
        return {name: weight - before[name] for name, weight in self.weights().items()}

    def series(self, name):
        return [record[name] for record in self.metrics if name in record]


class Recording(PPOTrainer):
    """Keeps the last step's batch."""

    def compute_advantages(self, batch):
        Recording.instance, Recording.seen = self, super().compute_advantages(batch)
        return Recording.seen


class Outrun(PPOTrainer):
    """Lets its explorer get as far ahead as it may before each update, so that no race decides the staleness."""

    def update_actor(self, batch):
        source = self.source
        while source._buffer.notes()["explorer_0"]["batches"] < source._note["horizon"]:
            time.sleep(0.01)
        return super().update_actor(batch)


def train(folder, model, *settings, trainer=PPOTrainer, reward=REWARD):
    trainer(load_config(overrides(folder, model, settings, reward))).fit()
    return Run(folder)


def on_pool(pool, base=PPOTrainer):
    """A trainer whose roles go on a pool that is already running, which saves starting one for each run."""

    class OnPool(base):
        def init_workers(self, placement):
            placement.shared_pool = pool
            super().init_workers(placement)

    return OnPool
