"""Running a model a step at a time, by the fastest route that gives its plain forward's logits."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from hybridrl.engine import attention
from hybridrl.engine.packing import pack
from hybridrl.engine.probe import disagreement, probe_rows
from hybridrl.errors import HybridRLError
from hybridrl.rollout.native.cache import KVCache, Shape
from hybridrl.rollout.native.decoder import FAMILIES, FusedDecoder

logger = logging.getLogger(__name__)

Forward = Callable[[torch.Tensor, torch.Tensor, attention.Attend, torch.Tensor | None], torch.Tensor]


class Runner(Protocol):
    """Holds the state of the running sequences, which are numbered in the order admitted."""

    bytes_per_token: int

    def prefill(self, prompts: Sequence[np.ndarray], sizes: Sequence[int], shape: Shape) -> torch.Tensor:
        """Admit `sizes[i]` sequences after `prompts[i]`. Returns the logits that follow each prompt."""

    def paths(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Where each prompt lies among the tokens that `prefill` runs."""

    def decode(self, tokens: Sequence[int]) -> torch.Tensor:
        """Feed each sequence a token. Returns the logits that follow."""

    def keep(self, alive: np.ndarray) -> np.ndarray:
        """Drop the other sequences. Returns the old numbers of those that remain, in their new order."""

    def clear(self, weights: bool = False) -> None:
        """Drop all sequences, and with `weights` all that was derived from the weights."""


class SharedPromptRunner:
    """All sequences in one batch, over our own cache."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self.forward, self.cache, self.bytes_per_token = forward, KVCache(device), 0

    def prefill(self, prompts: Sequence[np.ndarray], sizes: Sequence[int], shape: Shape) -> torch.Tensor:
        stream, tensor = pack(prompts), self.cache.tensor
        attend = self.cache.admit(stream, sizes, shape)
        last = np.array([path[-1] for path in stream.paths])
        logits = self.forward(tensor(stream.tokens), tensor(stream.positions), attend, tensor(last))
        self.bytes_per_token = sum(x[0, :, 0].nbytes for pair in self.cache.prompts.layers.values() for x in pair)
        return logits

    def paths(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        return pack(prompts).paths

    def decode(self, tokens: Sequence[int]) -> torch.Tensor:
        return self.forward(self.cache.tensor(np.array(tokens)), *self.cache.advance(), None)

    def keep(self, alive: np.ndarray) -> np.ndarray:
        return self.cache.keep(alive)

    def clear(self, weights: bool = False) -> None:
        self.cache = KVCache(self.cache.device)
        if weights and isinstance(self.forward, FusedDecoder):
            self.forward.forget_weights()


class ModelCacheRunner:
    """For any causal model: each group is a batch of its own, over the cache that the model itself makes."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize  # An estimate.
        self.groups: list[tuple[Any, int]] = []
        # What the cache is called depends on the model and on the version of transformers.
        arguments = inspect.signature(model.forward).parameters
        self._cache = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.model.device)

    def prefill(self, prompts: Sequence[np.ndarray], sizes: Sequence[int], shape: Shape) -> torch.Tensor:
        logits = []
        for prompt, size in zip(prompts, sizes, strict=True):
            output = self.model(self._tensor(prompt)[None], use_cache=True)
            cache = getattr(output, self._cache)
            cache.reorder_cache(self._tensor([0] * size))
            self.groups.append((cache, size))
            logits.append(output.logits[0, -1].clone())
        return torch.stack(logits)

    def paths(self, prompts: Sequence[np.ndarray]) -> list[np.ndarray]:
        ends = np.cumsum([len(prompt) for prompt in prompts])
        return np.split(np.arange(ends[-1]), ends[:-1])

    def decode(self, tokens: Sequence[int]) -> torch.Tensor:
        parts = self._tensor(tokens)[:, None].split([size for _, size in self.groups])
        outputs = (
            self.model(part, use_cache=True, **{self._cache: cache})
            for (cache, _), part in zip(self.groups, parts, strict=True)
        )
        return torch.cat([output.logits[:, -1] for output in outputs])

    def keep(self, alive: np.ndarray) -> np.ndarray:
        groups, self.groups, start = self.groups, [], 0
        for cache, size in groups:
            rows, start = np.flatnonzero(alive[start : start + size]), start + size
            if 0 < len(rows) < size:
                cache.reorder_cache(self._tensor(rows))
            if len(rows):
                self.groups.append((cache, len(rows)))
        return np.flatnonzero(alive)

    def clear(self, weights: bool = False) -> None:
        self.groups = []


def choose_runner(model: Any, vocab_size: int, tuned: bool) -> Runner:
    """The first route that passes a probe against the model's plain forward."""
    rows = probe_rows(vocab_size)
    steps = 3
    plain = torch.stack(
        [
            model(torch.as_tensor(row.tokens[None], device=model.device)).logits[0, row.prompt_length - 1 :][:steps]
            for row in rows
        ]
    )

    def failure(runner: Runner) -> str | None:
        def run() -> torch.Tensor:
            prompts = [row.tokens[: row.prompt_length] for row in rows[::2]]
            logits = [
                runner.prefill(prompts, [2, 2], Shape(2, max(map(len, prompts)), 4, steps)).repeat_interleave(2, 0)
            ]
            logits += [runner.decode([row.tokens[row.prompt_length + t] for row in rows]) for t in range(steps - 1)]
            return torch.stack(logits, 1).float().log_softmax(-1)

        reason = disagreement(run, plain.float().log_softmax(-1), model.dtype)
        runner.clear()
        return reason

    def plugged(tokens: torch.Tensor, positions: torch.Tensor, attend: attention.Attend, wanted: Any) -> torch.Tensor:
        options = {"attend": attend, "use_cache": False, "logits_to_keep": 0 if wanted is None else wanted}
        return model(tokens[None], position_ids=positions[None], **options).logits[0]

    runner: Runner
    if tuned and type(model).__name__ in FAMILIES:
        if not (reason := failure(runner := SharedPromptRunner(FusedDecoder(model), model.device))):
            return runner
        logger.warning("%s generates on the general path, because on the tuned one %s.", model.name_or_path, reason)
    if not (reason := attention.obstacle(model)):
        own_attention = model.config._attn_implementation
        model.set_attn_implementation(attention.IMPLEMENTATION)
        if not (reason := failure(runner := SharedPromptRunner(plugged, model.device))):
            return runner
        model.set_attn_implementation(own_attention)
    logger.warning("%s generates one group at a time, because %s.", model.name_or_path, reason)
    if reason := failure(runner := ModelCacheRunner(model)):
        raise HybridRLError(f"The native rollout cannot run {model.name_or_path}: with its own cache, {reason}.")
    return runner
