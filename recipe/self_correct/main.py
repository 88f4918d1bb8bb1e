"""Self-correction: the policy reads its own attempt and answers again. A change for the better earns a bonus."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridrl import DataProto
from hybridrl.config import Config, Section, option, section
from hybridrl.trainer import PPOTrainer, run

TURN_MARKERS = 48  # Tokens that a chat template may put around two turns.


@dataclass
class CorrectionConfig(Section):
    instruction: str = option(
        "There might be an error in your answer. Correct it if so, and give your final answer.",
        "The user's second message. It does not tell whether the attempt was right.",
    )
    alpha: float = option(10.0, "The factor on the second score less the first.", at_least=0)


@dataclass
class SelfCorrectConfig(Config):
    self_correct: CorrectionConfig = section(CorrectionConfig)


class SelfCorrectTrainer(PPOTrainer):
    config: SelfCorrectConfig

    def try_again(self, first: DataProto, temperature: float | None = None) -> DataProto:
        """A scored second attempt for each row, whose place is its `index`. One that fails to score is left out."""
        instruction, rows = self.config.self_correct.instruction, []
        room = self.config.data.max_prompt_length - len(self.tokenizer.encode(instruction)) - TURN_MARKERS
        for i, text in enumerate(first["response_text"]):
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            if (excess := len(ids) + int(first["prompt_length"][i]) - room) > 0:  # The answer is at the end.
                text = self.tokenizer.decode(ids[excess:])
            turns = [{"role": "assistant", "content": text}, {"role": "user", "content": instruction}]
            row = first["row"][i] if "row" in first else {}
            row = row | {name: first[name][i] for name in ("data_source", "reward_model", "extra_info")}
            rows.append(row | {"prompt": [*first["raw_prompt"][i], *turns]})
        return self.generate(rows, temperature=temperature)

    def next_batch(self) -> DataProto:
        first = super().next_batch()
        second = self.try_again(first)
        origins, scores = np.asarray(second["index"], int), second["token_level_scores"].clone()
        before, after = first["token_level_scores"].sum(-1)[origins], scores.sum(-1)
        self.recorder.add({"self_correct/first": before.mean().item(), "self_correct/second": after.mean().item()})
        scores[np.arange(len(second)), second["response_length"] - 1] += self.config.self_correct.alpha * (
            after - before
        )
        second["token_level_scores"] = scores
        second["uid"] = [f"{uid}/second" for uid in first["uid"][origins]]  # A prompt's second attempts are a group.
        shared = [name for name in (*first.tensor_columns, *first.non_tensor_batch) if name in second]
        both = DataProto.concat([first.only(shared), second.only(shared)])
        return both[np.argsort([*range(len(first)), *origins], kind="stable")]  # A mini-batch has both attempts.

    def annotate_validation(self, batch: DataProto) -> DataProto:
        """The score is the second attempt's, and `first_attempt` is a metric beside it."""
        second = self.try_again(batch, temperature=0)
        scores = batch["token_level_scores"].sum(-1)
        for parts, score in zip(batch["reward_parts"], scores.tolist(), strict=True):
            parts["first_attempt"] = score
        scores[np.asarray(second["index"], int)] = second["token_level_scores"].sum(-1)
        batch["token_level_scores"] = scores[:, None]
        return batch


if __name__ == "__main__":
    run(SelfCorrectTrainer, schema=SelfCorrectConfig, files=[Path(__file__).with_name("config.yaml")])
