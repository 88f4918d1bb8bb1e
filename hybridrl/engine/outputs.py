"""A language model's outputs from its last hidden states, and their way into a loss or back to the driver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from hybridrl.engine.base import ROUTING, LossFn
from hybridrl.engine.device import to_device
from hybridrl.engine.logprobs import Readout, Softmax, exact_kl, likeliest, token_log_probs
from hybridrl.engine.packing import Row
from hybridrl.protocol import DataProto

PROMPT_STATES = "prompt_hidden_states"
OF_THE_SOFTMAX = ("log_probs", "entropy", "sum_pi_squared")
WIDE = ("hidden_states", "topk_ids", "topk_log_probs", "candidate_log_probs")
TOKEN_OUTPUTS = (*OF_THE_SOFTMAX, "kl", *WIDE, PROMPT_STATES)


@dataclass(frozen=True)
class Places:
    """Where a micro-batch's rows lie among the states that this rank holds."""

    rows: Sequence[Row]
    paths: Sequence[np.ndarray]  # For each row's tokens. A negative entry is another rank's.

    @cached_property
    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The states that predict a scored token, and which of all scored tokens those are."""
        pairs = zip(self.rows, self.paths, strict=True)
        sources = np.concatenate([path[row.prompt_length - 1 + row.scored] for row, path in pairs])
        return sources[sources >= 0], sources >= 0

    def spread(self, name: str, flat: torch.Tensor, width: int) -> torch.Tensor:
        """This rank's part of an output, as `(rows, width, ...)`."""
        if name == PROMPT_STATES:
            return flat
        slots = np.concatenate([i * width + row.scored for i, row in enumerate(self.rows)])[self.scored[1]]
        blank = flat.new_zeros(len(self.rows) * width, *flat.shape[1:])
        return blank.index_put_((to_device(slots, flat.device),), flat).unflatten(0, (len(self.rows), width))

    def targets(self) -> np.ndarray:
        return np.concatenate([row.tokens[row.prompt_length + row.scored] for row in self.rows])[self.scored[1]]


def token_outputs(
    head: Readout, places: Places, names: Sequence[str], other: Readout | None, softmax: type[Softmax] = Softmax
) -> dict[str, torch.Tensor]:
    """For each scored token. `head` has the states of all tokens."""
    hidden, rows, (sources, own) = head.states, places.rows, places.scored
    index, flat = to_device(sources, hidden.device), {}
    asked = {"log_probs": places.targets()[:, None]}
    if {"topk_ids", "topk_log_probs"} & set(names):
        flat["topk_ids"] = likeliest(head._replace(states=hidden[index]), rows[0].topk)
        asked["topk_log_probs"] = flat["topk_ids"].cpu().numpy()
    if "candidate_log_probs" in names:  # A filler has none.
        given = [np.zeros((len(row.scored), 1), np.int64) if row.candidates is None else row.candidates for row in rows]
        asked["candidate_log_probs"] = np.concatenate(given)[own]
    # All in one pass over the output layer.
    targets = np.concatenate(list(asked.values()), axis=1)
    each = targets.shape[1]
    found = token_log_probs(hidden, *head[1:3], sources.repeat(each), targets.ravel(), head.logit_map, names, softmax)
    found = {name: values.view(len(sources), each) for name, values in found.items()}
    flat |= zip(asked, found["log_probs"].split([part.shape[1] for part in asked.values()], 1), strict=True)
    flat |= {name: found[name][:, 0] for name in OF_THE_SOFTMAX}
    if other is not None:
        flat["kl"] = exact_kl(head._replace(states=hidden[index]), other)
    if {"hidden_states", PROMPT_STATES} & set(names):
        if shard := head.logit_map.shard:  # These ranks' gradients are added up, and each gets the whole of this one.
            hidden = torch.lerp(hidden.detach(), hidden, 1 / shard.group.size())
        flat |= {"hidden_states": hidden[index].float(), PROMPT_STATES: _prompt_means(hidden, places)}
    return flat


def _prompt_means(hidden: torch.Tensor, places: Places) -> torch.Tensor:
    prompts = [path[: row.prompt_length] for row, path in zip(places.rows, places.paths, strict=True)]
    own = [prompt[prompt >= 0] for prompt in prompts]
    tokens, starts = np.concatenate(own), np.cumsum([0, *map(len, own[:-1])])
    sums = F.embedding_bag(
        to_device(tokens, hidden.device), hidden.float(), to_device(starts, hidden.device), mode="sum"
    )
    return sums / to_device(np.array(list(map(len, prompts)))[:, None], hidden.device)


class Kept:
    """Outputs of a whole pass, without their gradients."""

    def __init__(self, batch: DataProto, names: Sequence[str], device: torch.device) -> None:
        shape, listed = batch["responses"].shape, (ROUTING, PROMPT_STATES, *WIDE)
        self._outputs: dict[str, Any] = {
            name: [None] * shape[0] if name in listed else torch.zeros(shape, device=device) for name in names
        }

    def add(self, picked: list[int], rows: Sequence[Row], outputs: Mapping[str, Any]) -> None:
        """A filler has outputs, but nothing is `picked` for it."""
        for name, kept in self._outputs.items():
            if torch.is_tensor(kept):
                kept[to_device(np.array(picked, np.int64), kept.device)] = outputs[name][: len(picked)].detach()
                continue
            for i, row, values in zip(picked, rows, outputs[name], strict=False):
                values = values[: len(row.tokens) - row.prompt_length] if name in WIDE else values
                if name != ROUTING:
                    values = values.detach().to("cpu", torch.int32 if name == "topk_ids" else None, copy=True).numpy()
                kept[i] = values

    def on_host(self) -> dict[str, Any]:
        return {name: values.cpu() if torch.is_tensor(values) else values for name, values in self._outputs.items()}


class LossCall:
    """A loss on the micro-batches of one batch. Columns that are no tensors reach it as NumPy arrays."""

    def __init__(self, loss: LossFn, batch: DataProto, device: torch.device) -> None:
        columns = {name: batch[name] for name in loss.columns if name in batch}
        self._columns = {name: c.to(device) if torch.is_tensor(c) else c for name, c in columns.items()}
        self._loss, self._device, self._info = loss, device, batch.meta_info.get("global_batch_info", {})

    def __call__(self, picked: list[int], outputs: Mapping[str, Any]) -> tuple[torch.Tensor, Mapping[str, Any]]:
        outputs = {name: outputs[name] for name in self._loss.outputs}
        if not picked:  # Its backward pass must take the same collectives as any other's.
            return torch.stack([0 * each.sum() for each in outputs.values() if each.is_floating_point()]).sum(), {}
        index = to_device(np.array(picked), self._device)
        rows = {name: column[index if torch.is_tensor(column) else picked] for name, column in self._columns.items()}
        return self._loss(outputs, rows, self._info)
