"""Generating with any causal model, over the cache that the model itself makes."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hybridrl.engine.device import to_device
from hybridrl.rollout.native.cache import Room
from hybridrl.rollout.native.runner import Requests

_PASS_TOKENS = 64  # A pass over few sequences takes about as long as so many tokens of a prefill.
_MOST_REREAD = 32768  # Tokens, padding included.


@dataclass
class _Cohort:
    """Sequences that are one batch. `tokens` has what each has read, padded on the left with -1."""

    cache: Any
    tokens: torch.Tensor


class ModelCacheRunner:
    """The groups of a prefill make a cohort, or without `pads` each its own.

    No two caches of any model can be joined. So once their separate passes have cost as much as reading all their
    tokens again, the cohorts are read again as one.
    """

    bytes_per_sequence = 0
    cohorts: list[_Cohort]

    def __init__(self, model: Any, pads: bool = True) -> None:
        self.model, self.pads = model, pads
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        self.bytes_per_token = 2 * depth * model.get_input_embeddings().weight[0].nbytes  # An estimate.
        # What the cache is called depends on the model and on the version of transformers.
        self._arguments = inspect.signature(model.forward).parameters
        self._cache = next((name for name in ("cache", "cache_params") if name in self._arguments), "past_key_values")
        self.clear()

    def _run(self, cohort: _Cohort, new: int) -> torch.Tensor:
        """The logits after the last of its `new` tokens."""
        real = cohort.tokens >= 0
        options: dict[str, Any] = {"logits_to_keep": 1}
        if self.pads:
            options |= {"attention_mask": real.long(), "position_ids": (real.cumsum(1) - 1).clamp(min=0)[:, -new:]}
        options = {name: value for name, value in options.items() if name in self._arguments}
        output = self.model(
            input_ids=cohort.tokens[:, -new:].clamp(min=0), use_cache=True, **options, **{self._cache: cohort.cache}
        )
        cohort.cache = getattr(output, self._cache)
        return output.logits[:, -1].clone()

    def _take(self, cohort: _Cohort, rows: np.ndarray) -> _Cohort:
        cache, index = cohort.cache, to_device(rows, self.model.device)
        # A family's own cache may bring all its states along in only one of the two.
        own = vars(type(cache))
        only_selects = "batch_select_indices" in own and "reorder_cache" not in own
        (cache.batch_select_indices if only_selects else cache.reorder_cache)(index)
        return _Cohort(cohort.cache, cohort.tokens[index])

    def _batches(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One long prompt among many short ones must not make a pass of many times the tokens that were let in."""
        most = max(_MOST_REREAD, sum(map(len, prompts))) if self.pads else 0
        parts: list[list[np.ndarray]] = []
        for prompt in prompts:
            if parts and (len(parts[-1]) + 1) * max(len(prompt), *map(len, parts[-1])) <= most:
                parts[-1].append(prompt)
            else:
                parts.append([prompt])
        widths = [max(map(len, part)) for part in parts]
        return [
            np.stack([np.pad(prompt, (width - len(prompt), 0), constant_values=-1) for prompt in part])
            for part, width in zip(parts, widths, strict=True)
        ]

    def prefill(
        self, prompts: Sequence[np.ndarray], sizes: Sequence[int], room: Room, requests: Requests = ()
    ) -> torch.Tensor:
        self._records |= any(request.with_routing for request in requests)
        logits: list[torch.Tensor] = []
        for tokens in self._batches(prompts):
            own = sizes[len(logits) : len(logits) + len(tokens)]
            logits += self._run(cohort := _Cohort(None, to_device(tokens, self.model.device)), tokens.shape[1])
            self.cohorts.append(self._take(cohort, np.repeat(np.arange(len(tokens)), own)))
        return torch.stack(logits)

    def paths(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        real = np.concatenate([tokens.flatten() >= 0 for tokens in self._batches(prompts)])
        return np.split(np.flatnonzero(real), np.cumsum([len(prompt) for prompt in prompts])[:-1])

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        parts = tokens[:, None].split([len(cohort.tokens) for cohort in self.cohorts])
        for cohort, part in zip(self.cohorts, parts, strict=True):
            cohort.tokens = torch.cat([cohort.tokens, part], 1)
        self._spare_passes += len(self.cohorts) - 1
        size = len(tokens) * max(cohort.tokens.shape[1] for cohort in self.cohorts)
        # Routing is recorded for one token of each sequence.
        if (
            self.pads
            and not self._records
            and len(self.cohorts) > 1
            and size <= min(_MOST_REREAD, self._spare_passes * _PASS_TOKENS)
        ):
            rows = [row[row >= 0] for cohort in self.cohorts for row in cohort.tokens.cpu().numpy()]
            self.clear()
            return self.prefill(rows, [1] * len(rows), Room([], 0, 0))
        return torch.cat([self._run(cohort, 1) for cohort in self.cohorts])

    def extend(self, extra: np.ndarray, room: Room) -> None:
        pass

    def keep(self, alive: np.ndarray, responses: Sequence[Sequence[int]] = ()) -> None:
        parts = np.split(alive, np.cumsum([len(cohort.tokens) for cohort in self.cohorts])[:-1])
        self.cohorts = [
            cohort if own.all() else self._take(cohort, np.flatnonzero(own))
            for cohort, own in zip(self.cohorts, parts, strict=False)
            if own.any()
        ]

    def clear(self, memory: bool = False) -> None:
        self.cohorts = []
        self._spare_passes, self._records = 0, False
