"""Runs of the tiny tool-calling model on an environment, with no reward function and, unless given rows, no data."""

import json

from hybridrl.config import load_config
from hybridrl.data import load_tokenizer
from hybridrl.experience.prompts import Prompts
from tests.agent.caller import Agents
from tests.runs import Recording, Run, overrides

AGENT = "rollout.agent"


class Environments(Agents):
    def config(self, loop, *settings, rows=None, **arguments):
        common = f"""
            model.tokenizer_path={self.caller}/chatml rollout.stop_token_ids=[] data.max_response_length=192
            data.max_prompt_length=512 data.train_batch_size=2 actor.ppo_mini_batch_size=2 rollout.n=2
            data.train_max_samples=8 data.val_max_samples=2 trainer.total_training_steps=1 actor.optim.lr=0.001
            actor.skip_zero_advantage=false {AGENT}.default_agent_loop={loop} {AGENT}.max_retries=0
        """.split()
        own = [f"{AGENT}.loop_args.{loop}.{name}={value}" for name, value in arguments.items()]
        words = overrides(self.folder, self.caller / "model", [*common, *own])
        left_out = ("custom_reward_function.", *(() if rows else ("data.train_files",)))
        if rows:
            self.file("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
            words.append("data.shuffle=false")
        more = overrides(self.folder / "unused", "", settings)[-len(settings) :] if settings else []
        return load_config([word for word in words if not word.startswith(left_out)] + more)

    def prompts(self, loop, *settings, **arguments):
        """What a run does at start-up."""
        return Prompts(self.config(loop, *settings, **arguments), load_tokenizer(str(self.caller / "chatml")))

    def play(self, loop, *settings, **arguments):
        Recording(self.config(loop, *settings, **arguments)).fit()
        self.tokenizer = load_tokenizer(str(self.caller / "chatml"))
        self.batch, self.run = Recording.seen, Run(self.folder)
        self.scores = self.batch.row_sums("token_level_scores").tolist()
        metrics = self.run.metrics[-1]
        assert metrics["agent/failed"] == 0 and metrics["actor/updates"] == 1
        return metrics

    def said(self, row, role):
        return [message["content"] for message in self.batch["messages"][row] if message["role"] == role]
