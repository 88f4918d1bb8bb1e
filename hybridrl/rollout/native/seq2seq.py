"""Generating with an encoder-decoder model, over the cache that the model itself makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from hybridrl.engine.hf.seq2seq import model_inputs
from hybridrl.rollout.base import GenerationRequest
from hybridrl.rollout.native.cache import Room


@dataclass
class _Cohort:
    """Sequences that were admitted together and have written as many tokens, which makes them one batch."""

    cache: dict[str, Any]  # Under the name of its argument, which depends on the version of transformers.
    states: torch.Tensor
    mask: torch.Tensor

    def take(self, rows: np.ndarray) -> "_Cohort":
        index = torch.from_numpy(rows).to(self.mask.device)
        for cache in self.cache.values():
            cache.reorder_cache(index)
        return _Cohort(self.cache, self.states[index], self.mask[index])


class Seq2SeqRunner:
    """The encoder, and the projections of its states, run once for each group."""

    bytes_per_sequence = 0

    def __init__(self, model: Any) -> None:
        self.model = model
        self.bytes_per_token = 1  # Until a prefill has shown it.
        self.cohorts: list[_Cohort] = []

    def prefill(
        self,
        prompts: Sequence[np.ndarray],
        sizes: Sequence[int],
        room: Room,
        requests: Sequence[GenerationRequest] = (),
    ) -> torch.Tensor:
        # A job that is read again brings the tokens that it has sampled, and those are the decoder's.
        cuts = [len(request.prompt_ids) for request in requests] or list(map(len, prompts))
        logits = []
        for _, members in groupby(zip(prompts, cuts, sizes, strict=True), lambda each: len(each[0]) - each[1]):
            read, written, counts = zip(*((ids[:cut], ids[cut:], size) for ids, cut, size in members), strict=True)
            inputs = model_inputs(self.model, read, written)
            output = self.model(**inputs, use_cache=True)
            name = "cache" if "cache" in output else "past_key_values"
            layers = output[name].self_attention_cache.layers
            self.bytes_per_token = sum(x[0, :, 0].nbytes for layer in layers for x in (layer.keys, layer.values))
            cohort = _Cohort({name: output[name]}, inputs["encoder_outputs"][0], inputs["attention_mask"])
            self.cohorts.append(cohort.take(np.repeat(np.arange(len(counts)), counts)))
            logits.append(output.logits[:, -1])
        return torch.cat(logits)

    def paths(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError("The routing of an encoder-decoder model is not recorded.")

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = tokens[:, None].split([len(c.mask) for c in self.cohorts])
        logits = []
        for cohort, part in zip(self.cohorts, parts, strict=True):
            read = {"encoder_outputs": BaseModelOutput(last_hidden_state=cohort.states), "attention_mask": cohort.mask}
            logits.append(self.model(decoder_input_ids=part, use_cache=True, **read, **cohort.cache).logits[:, -1])
        return torch.cat(logits)

    def extend(self, extra: np.ndarray, room: Room) -> None:
        pass

    def keep(self, alive: np.ndarray, responses: Sequence[Sequence[int]] = ()) -> None:
        parts = np.split(alive, np.cumsum([len(cohort.mask) for cohort in self.cohorts])[:-1])
        self.cohorts = [
            cohort if own.all() else cohort.take(np.flatnonzero(own))
            for cohort, own in zip(self.cohorts, parts, strict=True)
            if own.any()
        ]

    def clear(self, memory: bool = False) -> None:
        self.cohorts = []
