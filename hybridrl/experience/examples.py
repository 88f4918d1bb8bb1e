"""Supervised examples as batches."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from hybridrl.config import Config, ConfigError
from hybridrl.config.sections.examples import ExamplesConfig
from hybridrl.data import DataError, PromptSampler
from hybridrl.data.supervised.dataset import SupervisedDataset
from hybridrl.data.supervised.tokens import ClassifierEncoder
from hybridrl.engine.base import IMAGES
from hybridrl.engine.hf.model import load_model_config
from hybridrl.engine.hf.seq2seq import is_seq2seq
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged
from hybridrl.workers.base import processor_of
from hybridrl.workers.supervised import with_pad_token


class Examples:
    """A data set as the actor reads it. `section` is where `data` stands in `config`."""

    def __init__(
        self,
        config: Config,
        data: ExamplesConfig,
        tokenizer: Any,
        files: list[str],
        split: Literal["train", "val"] = "train",
        section: str = "data",
        for_classifier: bool = False,
    ) -> None:
        model = config.actor_rollout_ref.model
        hf_config = load_model_config(with_pad_token(model, tokenizer) if for_classifier else model)
        self._data, self._section = data, section
        self.seed = config.trainer.seed if data.seed is None else data.seed
        pad = getattr(hf_config.get_text_config(), "pad_token_id", None)
        self.dataset = dataset = SupervisedDataset(
            files,
            tokenizer,
            data,
            split=split,
            seed=self.seed if split == "train" else 0,  # The same held-out rows under every seed.
            processor=None if for_classifier else processor_of(config),
            encoder=ClassifierEncoder(tokenizer, data, pad) if for_classifier else None,
            seq2seq=is_seq2seq(hf_config),
            section=section,
        )
        positions = getattr(hf_config.get_text_config(), "max_position_embeddings", None)
        if positions and dataset.longest > positions:
            raise ConfigError(
                f"{model.path} reads at most {positions} tokens, but an example has {dataset.longest}. "
                f"Lower {section}.max_length."
            )

    def sampler(self) -> PromptSampler:
        size = self._data.train_batch_size
        if len(self.dataset) < size:
            raise DataError(
                f"There are {self.dataset}, fewer than one batch of {size}. Lower {self._section}.train_batch_size."
            )
        return PromptSampler(len(self.dataset), size, shuffle=self._data.shuffle, seed=self.seed)

    def batch(self, positions: Sequence[int]) -> DataProto:
        """A row's prompt is what precedes its first trained token. A pair's rows are neighbours, the chosen first."""
        items = [self.dataset[position] for position in positions]
        rows, each = [row for item in items for row in item], len(items[0])
        starts = [int(row.trained.argmax()) for row in rows]

        def column(parts: list[np.ndarray], **options: Any) -> Ragged:
            return Ragged.from_rows(parts, max(map(len, parts)), dtype=torch.int64, **options)

        prompts = column([row.ids[:start] for row, start in zip(rows, starts, strict=True)], pad_left=True)
        responses = column([row.ids[start:] for row, start in zip(rows, starts, strict=True)])
        lengths, numbers = prompts.lengths + responses.lengths, np.repeat(np.arange(len(items)), each)
        tensors: dict[str, Any] = {
            "prompts": prompts,
            "responses": responses,
            "attention_mask": Ragged.mask(prompts.starts, lengths, prompts.width + responses.width),
            "response_mask": column([row.trained[start:] for row, start in zip(rows, starts, strict=True)]),
        }
        tokens = [int(row.trained.sum()) for row in rows]
        info = {"batch_num_tokens": sum(tokens), "global_batch_size": len(rows)}
        info["loss_scale_factor"] = self._data.max_length
        if each == 2:
            tensors |= {"bond": torch.from_numpy(numbers), "chosen": torch.arange(len(rows)) % 2 == 0}
            info = {"pairs": len(items), "chosen_tokens": sum(tokens[::2])}
        batch = DataProto.from_dict(tensors, {"uid": numbers}, {"global_batch_info": info})
        if (images := [self.dataset.images(position) for position in positions])[0] is not None:
            batch[IMAGES] = [images[number] for number in numbers]
        return batch
