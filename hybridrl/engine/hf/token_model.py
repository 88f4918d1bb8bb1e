"""A Hugging Face model as a function from rows of tokens to per-token outputs, by the fastest route that is right."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed import ProcessGroup

from hybridrl.data.processor import Processor
from hybridrl.engine.base import ROUTING, Head
from hybridrl.engine.device import to_device
from hybridrl.engine.hf import mixing, seq2seq
from hybridrl.engine.hf.optional_kernels import flash_package
from hybridrl.engine.hf.parts import arguments_of, language_part
from hybridrl.engine.hf.routing import FREE, Routers
from hybridrl.engine.hf.vision import Sight, Vision
from hybridrl.engine.logprobs import LogitMap, Readout, Softmax
from hybridrl.engine.outputs import OF_THE_SOFTMAX, PROMPT_STATES, TOKEN_OUTPUTS, Places, token_outputs
from hybridrl.engine.packing import Row, pack_rows
from hybridrl.engine.tree.mixer import Mixer, TreeMixer
from hybridrl.engine.tree.ulysses import SequenceShard, ShardMixer
from hybridrl.errors import HybridRLError


class _Layout(NamedTuple):
    inputs: dict[str, Any]
    paths: list[np.ndarray]  # Where each row's tokens lie among the flattened tokens of the micro-batch.
    size: int  # How many those are.
    stretch: SequenceShard | None = None  # The part of them that `inputs` holds, if not all.
    mixer: Mixer | None = None
    sight: Sight | None = None


class TokenModel(nn.Module):
    """The root of the sharded module, so that the output layer runs while its weights are gathered."""

    def __init__(
        self,
        model: Any,
        head: Head,
        logit_map: LogitMap,
        share_prefixes: bool,
        label: int = 0,
        processor: Processor | None = None,
    ) -> None:
        super().__init__()
        self.model, self.head, self.logit_map, self.label = model, head, logit_map, label
        self.share_prefixes = share_prefixes
        self.packed = self.chunked_head = False
        self.flash: str | None = None
        self.softmax = Softmax
        self.routers = Routers(model)
        self.vision = Vision(model, processor) if processor else None
        self.is_seq2seq = head != "score" and seq2seq.is_seq2seq(model.config)
        self._plain_attention = language_part(model).config._attn_implementation
        # An encoder reads in both directions and pools in its own way, so only its own forward will do.
        self.is_encoder = head != "tokens" and not hasattr(model, "score")
        if head == "values" and self.is_encoder:
            raise HybridRLError(
                f"A critic, or a reward model that is trained, must be a causal model, and {model.name_or_path} is not."
            )

    def set_attention(self, packed: bool, flash: str | None = None) -> None:
        if packed:
            mixing.plug(self.model)
        else:
            language_part(self.model).set_attn_implementation(flash or self._plain_attention)
        self.packed, self.flash = packed, flash

    def forward(
        self,
        rows: Sequence[Row],
        width: int,
        outputs: Sequence[str],
        other: Readout | None = None,
        group: ProcessGroup | None = None,
        replay: bool = True,
    ) -> dict[str, Any]:
        """Each named output as a `(rows, width)` tensor, 0 where a row is not scored.

        The output `readout` stands alone: it is what another model takes as `other` to give the output `kl`.
        The ranks of `group` have the same rows, split their tokens, and all get the whole outputs.
        """
        layout = self._lay_out(rows, group)
        self.routers.replay(self._routes(rows, layout) if replay else None)
        with (
            mixing.mixing(layout.mixer),
            self.vision.showing(layout.sight, not self.packed) if self.vision else nullcontext(),
        ):
            return self._outputs(rows, layout, width, outputs, other)

    def _outputs(
        self, rows: Sequence[Row], layout: _Layout, width: int, outputs: Sequence[str], other: Readout | None
    ) -> dict[str, Any]:
        inputs, paths, stretch = layout.inputs, layout.paths, layout.stretch
        own = [np.where(stretch.holds(path), path - stretch.start, -1) for path in paths] if stretch else paths
        places = Places(rows, own)
        sources = places.scored[0]
        if "readout" in outputs:
            return {"readout": self._readout(self._hidden(inputs), sources)}
        names = [name for name in outputs if name != ROUTING]
        with self.routers.recording() if ROUTING in outputs else nullcontext() as choice:
            if self.head == "tokens":
                flat = self._token_outputs(inputs, places, names, other)
            else:
                flat = {"values": self._values(inputs, sources)}
        if unknown := set(names) - flat.keys():
            raise ValueError(f"This model has no output named {unknown.pop()!r}; it has {sorted(flat)}.")
        results: dict[str, Any] = {name: places.spread(name, flat[name], width) for name in names}
        if stretch:
            results = {name: stretch.total(part) for name, part in results.items()}
        if choice:
            experts = choice().experts
            chosen = (stretch.join(experts) if stretch else experts).short().cpu().numpy()
            results[ROUTING] = [chosen[path[: len(row.inputs)]] for row, path in zip(rows, paths, strict=True)]
        return results

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self.model.get_input_embeddings().weight.device)

    def _lay_out(self, rows: Sequence[Row], group: ProcessGroup | None) -> _Layout:
        if self.is_seq2seq:
            return _Layout(*seq2seq.lay_out(self.model, rows))
        return self._as_stream(rows, group) if self.packed else self._padded(rows)

    def _as_stream(self, rows: Sequence[Row], group: ProcessGroup | None) -> _Layout:
        stream = pack_rows(rows, self.share_prefixes)
        tokens, positions, size = stream.tokens, stream.positions, len(stream.tokens)
        sight = self.vision.see(rows, stream.paths, size) if self.vision else None
        flash = flash_package(self.flash) if self.flash else None
        mixer: Mixer = TreeMixer(stream, flash, self.vision.two_way(sight) if self.vision else None)
        if stretch := SequenceShard(group, size) if group else None:
            # Some rotary embeddings scale with the furthest position, so padding shows it to every rank.
            tokens, positions = stretch.cut(tokens, 0), stretch.cut(positions, positions.max())
            mixer = ShardMixer(mixer, stretch)
            if sight:
                coordinates = None if sight.positions is None else stretch.cut(sight.positions, sight.positions.max())
                sight = sight._replace(sources=stretch.cut(sight.sources, -1), positions=coordinates)
        inputs = {"input_ids": self._tensor(tokens[None]), "position_ids": self._tensor(positions[None])}
        return _Layout(inputs, stream.paths, size, stretch, mixer, sight)

    def _padded(self, rows: Sequence[Row]) -> _Layout:
        # Padding on the right is invisible to any causal model, recurrent ones too.
        lengths = np.array([len(row.inputs) for row in rows])
        columns = np.arange(lengths.max())
        ids = self._tensor(np.stack([np.pad(row.inputs, (0, len(columns) - len(row.inputs))) for row in rows]))
        # It is told of it only where that matters or saves work: some take all padding to be on the left.
        tells = self.is_encoder or self.flash or self.head == "score"
        mask = self._tensor(columns < lengths[:, None]).long() if tells else torch.ones_like(ids)
        paths = [i * len(columns) + columns for i in range(len(rows))]
        sight = self.vision.see(rows, paths, ids.numel()) if self.vision else None
        return _Layout({"input_ids": ids, "attention_mask": mask}, paths, ids.numel(), sight=sight)

    def _routes(self, rows: Sequence[Row], layout: _Layout) -> torch.Tensor | None:
        """The experts to replay at each token of the inputs, if any row has some."""
        if all(row.routes is None for row in rows):
            return None
        experts = np.full((layout.size, *self.routers.shape), FREE, np.int16)
        for row, path in zip(rows, layout.paths, strict=True):
            if row.routes is not None:
                routes = row.routes[: len(row.inputs)]
                self.routers.check(routes)
                experts[path[: len(routes)]] = routes
        return self._tensor(layout.stretch.cut(experts, FREE) if layout.stretch else experts)

    def _hidden(self, inputs: dict[str, Any]) -> torch.Tensor:
        if self.is_seq2seq:
            return seq2seq.decoder_states(self.model, inputs).flatten(0, 1)
        if self.head != "tokens":
            return self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        # Some models scale or transform their last states before the output layer.
        args, _ = arguments_of(self.model.get_output_embeddings(), lambda: self.model(**inputs, use_cache=False))
        return args[0].flatten(0, 1)

    def _readout(self, hidden: torch.Tensor, sources: np.ndarray) -> Readout:
        layer = self.model.get_output_embeddings() if self.head == "tokens" else self.model.score
        return Readout(hidden[self._tensor(sources)], layer.weight, layer.bias, self.logit_map)

    def _token_outputs(
        self, inputs: dict[str, Any], places: Places, outputs: Sequence[str], other: Readout | None
    ) -> dict[str, torch.Tensor]:
        lacking = [PROMPT_STATES] * self.is_seq2seq if self.chunked_head else TOKEN_OUTPUTS[len(OF_THE_SOFTMAX) :]
        for name in set(outputs) & set(lacking):
            raise HybridRLError(f"The output {name} needs a decoder-only model for which use_fused_kernels works.")
        if not self.chunked_head:
            sources, targets = places.scored[0], places.targets()
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            logits = logits[self._tensor(sources), : self.logit_map.vocab_size]
            log_p = (logits.float() / self.logit_map.temperature).log_softmax(-1)
            p, picked = log_p.exp(), log_p.gather(1, self._tensor(targets)[:, None])[:, 0]
            return {"log_probs": picked, "entropy": -(p * log_p).sum(-1), "sum_pi_squared": p.detach().square().sum(-1)}
        hidden, layer = self._hidden(inputs), self.model.get_output_embeddings()
        head = Readout(hidden, layer.weight, layer.bias, self.logit_map)
        return token_outputs(head, places, outputs, other, self.softmax)

    def _values(self, inputs: dict[str, Any], sources: np.ndarray) -> torch.Tensor:
        if self.is_encoder:
            logits = self.model(**inputs).logits
            places = sources if logits.ndim == 3 else sources // inputs["input_ids"].shape[1]
            logits = logits.flatten(0, -2)[self._tensor(places)].float()
        else:
            logits = self.model.score(self._hidden(inputs)[self._tensor(sources)]).float()
        return logits[:, 0] if logits.shape[1] == 1 else logits.softmax(-1)[:, self.label]
