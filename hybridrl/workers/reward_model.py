"""A sequence classifier that scores whole conversations, read with its own tokenizer and chat template."""

import sys
from typing import Any

import torch

from hybridrl.config import Config, ConfigError
from hybridrl.config.plan import update_limit
from hybridrl.data.classifier_text import classifier_tokens
from hybridrl.engine.hf.model import classifies_tokens, load_model_config
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged
from hybridrl.single_controller import Dispatch, register
from hybridrl.workers.base import ModelWorker, layout_of, tokenizer_of


def label_index(label: str | None, model_config: Any) -> int:
    names = [str(model_config.id2label[i]) for i in range(model_config.num_labels)]
    for index, name in enumerate(names):
        if (label is None and len(names) == 1) or str(label).lower() in (name.lower(), str(index)):
            return index
    raise ConfigError(
        f"Set reward_model.label to the class whose probability is the reward: one of {', '.join(names)}."
    )


class RewardModelWorker(ModelWorker):
    """The sequence classifier of `config.reward.reward_model`."""

    def __init__(self, config: Config) -> None:
        own = config.reward.reward_model
        model_config = load_model_config(own.model)
        budget = (
            own.forward_max_token_len_per_gpu
            or update_limit(config, config.actor_rollout_ref.actor, config.trainer.device)[1]
        )
        by_token = classifies_tokens(model_config)
        if by_token and own.strategy == "megatron":
            raise ConfigError("A reward model with a token-classification head needs reward_model.strategy=fsdp2.")
        options: dict[str, Any] = {"head": "score", "label": label_index(own.label, model_config)}
        limit = own.micro_batch_size_per_gpu, budget
        super().__init__(config, own.model, layout_of(own, own.strategy), None, limit, own.strategy, **options)
        self.tokenizer = tokenizer_of(own.model)
        self.tokenizer.truncation_side = "left"  # The response is at the end.
        model_config = model_config.get_text_config()
        # A chat model's reply is a turn of its own, where a plain model's continues the prompt.
        self._gap = "\n" if tokenizer_of(config.actor_rollout_ref.model).chat_template else ""
        self._pad = None if by_token else model_config.pad_token_id
        positions = getattr(model_config, "max_position_embeddings", sys.maxsize)
        self._cuts = own.max_length is not None
        self._max_length = own.max_length or min(positions, self.tokenizer.model_max_length)

    def _encode(self, prompt: str | list[dict[str, Any]], response: str) -> list[int]:
        cut = {"truncation": True, "max_length": self._max_length} if self._cuts else {}
        return classifier_tokens(self.tokenizer, prompt, response, self._pad, self._gap, **cut)

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False, reads=["raw_prompt", "response_text", "uid"])
    def compute_rm_score(self, batch: DataProto) -> DataProto:
        """A row that is too long gets NaN, and its `rm_excess` tokens. Raising would leave the other ranks waiting."""
        rows = list(map(self._encode, batch["raw_prompt"], batch["response_text"]))
        excess = torch.tensor([max(0, len(row) - self._max_length) for row in rows], dtype=torch.int64)
        rows = [row[-1:] if over else row for row, over in zip(rows, excess, strict=True)]
        texts = Ragged.from_rows(rows, max(map(len, rows), default=1), dtype=torch.int64, pad_left=True)
        tokens = {
            "prompts": texts,
            "responses": torch.zeros(len(rows), 1, dtype=torch.int64),
            "attention_mask": Ragged.mask(texts.starts, texts.lengths + 1, texts.width + 1),
        }
        scores = self.infer(DataProto.from_dict(tokens), values="values")["values"]  # type: ignore[arg-type]
        return DataProto.from_dict({"rm_scores": scores[:, 0].masked_fill(excess > 0, torch.nan), "rm_excess": excess})
