"""From the last stage's hidden states to per-token outputs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from hybridrl.engine.base import Head
from hybridrl.engine.logprobs import LogitMap, Readout, VocabShard, sum_parts
from hybridrl.engine.megatron.inputs import MicroBatch
from hybridrl.engine.megatron.layout import Layout
from hybridrl.engine.megatron.model import Chunk
from hybridrl.engine.outputs import TOKEN_OUTPUTS, token_outputs


class OutputHead:
    """Every rank of the last stage gets the whole outputs, computes the same loss, and has its share's gradient."""

    def __init__(self, chunk: Chunk, layout: Layout, kind: Head, logit_map: LogitMap, label: int) -> None:
        self.chunk, self.layout, self.kind, self.label = chunk, layout, kind, label
        self.names = TOKEN_OUTPUTS if kind == "tokens" else ("values",)
        self.rows = chunk.vocab_size // layout.tp.size()
        shard = VocabShard(layout.tp, layout.tp.rank() * self.rows, self.rows)
        self.logit_map = replace(logit_map, shard=shard if layout.tp.size() > 1 else None)

    def __call__(
        self, hidden: torch.Tensor, micro: MicroBatch, width: int, outputs: Sequence[str], other: Readout | None
    ) -> dict[str, torch.Tensor]:
        """Each named output as a `(rows, width)` tensor, 0 where a row is not scored."""
        places, group = micro.places(), self.layout.cp
        hidden, weight = self._gathered(hidden), self.chunk.head_weight
        if self.kind == "tokens":
            flat = token_outputs(Readout(hidden, weight, None, self.logit_map), places, outputs, other)
        else:
            logits = F.linear(hidden[micro.tensor(places.scored[0])], weight).float()
            flat = {"values": logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, self.label]}
        placed = {name: places.spread(name, flat[name], width) for name in outputs}
        return {name: sum_parts(part, group) if group.size() > 1 else part for name, part in placed.items()}

    def readout(self, hidden: torch.Tensor, micro: MicroBatch) -> Readout:
        """What another model's head takes as `other`, for the output `kl`."""
        states = self._gathered(hidden)[micro.tensor(micro.places().scored[0])]
        return Readout(states, self.chunk.head_weight, None, self.logit_map)

    def _gathered(self, hidden: torch.Tensor) -> torch.Tensor:
        """All this context-parallel rank's states. A split output layer gives each rank only part of their gradient."""
        split, group = self.kind == "tokens", self.layout.tp
        if self.chunk.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, split, group)
        elif split:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group)
        return hidden[:, 0]
