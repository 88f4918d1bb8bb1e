"""Showing images to a vision-language model, with no knowledge of its family.

Its own forward pass, stopped where it calls its decoder, gives each distinct image's features and positions. These are
then put into what the decoder is given for a batch of tokens. The tokens that an image is not at stay as they are.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hybridrl.data.errors import first_line
from hybridrl.data.processor import Processor
from hybridrl.engine.device import to_device
from hybridrl.engine.hf.mixing import layer_kinds, layer_window, mixing
from hybridrl.engine.hf.parts import arguments_of, language_part, tower
from hybridrl.engine.packing import Placed, Row
from hybridrl.engine.tree.attention import Images, additive_mask
from hybridrl.errors import HybridRLError

# Qwen3-VL adds further features of an image to the states after its first layers.
_DEEP, _DEEP_AT = "deepstack_visual_embeds", "visual_pos_masks"
_FULL, _SLIDING = "full_attention", "sliding_attention"


class Sight(NamedTuple):
    """What the images mean for the tokens of a pass."""

    features: torch.Tensor
    deep: list[torch.Tensor]
    sources: np.ndarray  # For each token, its feature or -1.
    positions: np.ndarray | None  # Under M-RoPE, each token's coordinates.
    horizons: np.ndarray  # For each token, the last of its run of placeholders, or else itself.


class Vision:
    def __init__(self, model: Any, processor: Processor) -> None:
        self.model, self.processor, self._decoder = model, processor, language_part(model)
        self.joins_sums = False  # Give the tower a gradient, if only of zeros, since some rank has an image.
        self._two_way: dict[str, bool] | None = None  # By kind of layer, once the first image has shown it.

    def place(self, rows: Sequence[Row], images: Sequence[Sequence[bytes]]) -> list[Row]:
        """Equal images get the same number. Those after a row's last scored token are left out."""
        numbers: dict[bytes, int] = {}
        placed = []
        for row, own in zip(rows, images, strict=True):
            pairs = zip(own, self.processor.places(row.tokens, own), strict=True) if len(own) else ()
            read = [(image, places) for image, places in pairs if places[-1] < len(row.inputs)]
            each = (Placed(image, numbers.setdefault(image, len(numbers) + 1), places) for image, places in read)
            placed.append(replace(row, images=tuple(each)))
        return placed

    def see(self, rows: Sequence[Row], paths: Sequence[np.ndarray], size: int) -> Sight | None:
        """`paths` says where each row lies among the pass's `size` tokens."""
        if not (distinct := list({image.number: image for row in rows for image in row.images}.values())):
            return None
        if self._two_way is None:
            self._check(distinct[0].data)
        return self._see(distinct, rows, paths, size)

    def _see(self, images: list[Placed], rows: Sequence[Row], paths: Sequence[np.ndarray], size: int) -> Sight:
        inputs = self.processor.inputs([image.data for image in images])
        given, at = self._given(inputs), np.flatnonzero(inputs["input_ids"][0].numpy() == self.processor.token_id)
        ends = np.cumsum([len(image.places) for image in images])
        if len(at) != ends[-1]:
            raise HybridRLError(f"{self.model.name_or_path} gives {len(at)} features for {ends[-1]} image tokens.")
        numbers = dict(zip((image.number for image in images), np.split(np.arange(len(at)), ends[:-1]), strict=True))
        shown = given.get("position_ids")
        shown = shown[:, 0].T.cpu().numpy() if shown is not None and shown.ndim == 3 else None
        positions = None if shown is None else np.zeros((size, shown.shape[1]), np.int64)
        sources, horizons = np.full(size, -1), np.arange(size)
        for row, path in zip(rows, paths, strict=True):
            # How far each token's coordinates are from those of the token before it.
            steps = np.ones((len(row.inputs) + 1, 1 if shown is None else shown.shape[1]), np.int64)
            for image in row.images:
                sources[path[image.places]] = own = numbers[image.number]
                for run in np.split(image.places, np.flatnonzero(np.diff(image.places) > 1) + 1):
                    horizons[path[run]] = path[run[-1]]
                if shown is not None:
                    around = shown[at[own[0]] - 1 : at[own[-1]] + 2]
                    steps[image.places[0] : image.places[-1] + 2] = np.diff(around, axis=0)
            if positions is not None:
                positions[path[: len(row.inputs)]] = steps[:-1].cumsum(0) - 1
        deep = list(given.get(_DEEP) or ())
        return Sight(given["inputs_embeds"][0, self._tensor(at)], deep, sources, positions, horizons)

    def _given(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The decoder's arguments. Those of a critic come from the model under its head."""
        whole = self.model.base_model if hasattr(self.model, "score") else self.model
        inputs = {name: x.to(self._device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        with mixing(None):
            return arguments_of(self._decoder, lambda: whole(**inputs, use_cache=False))[1]

    def two_way(self, sight: Sight | None) -> Images | None:
        kinds = self._two_way or {}
        return Images(sight.horizons, kinds[_FULL], kinds[_SLIDING]) if sight and any(kinds.values()) else None

    @contextmanager
    def showing(self, sight: Sight | None, padded: bool = False) -> Iterator[None]:
        """Within it, the model is called with tokens alone."""

        def with_images(_: Any, args: Any, given: dict[str, Any]) -> Any:
            return args, given | self._changes(given, sight, padded)

        with self._decoder.register_forward_pre_hook(with_images, with_kwargs=True):
            yield

    def _changes(self, given: dict[str, Any], sight: Sight | None, padded: bool) -> dict[str, Any]:
        joins = self.joins_sums and torch.is_grad_enabled()
        if not (sight or joins):
            return {}
        if (embedded := given.get("inputs_embeds")) is None:
            embedded = self.model.get_input_embeddings()(given["input_ids"])
        shape, changes = embedded.shape[:2], dict[str, Any](input_ids=None)
        if joins:  # FSDP sums only the gradients that a rank has, and no layout may change the update.
            weights = [p for name, p in tower(self.model).items() if p.requires_grad and "audio" not in name]
            embedded = embedded + 0 * sum(p.flatten()[0].to(embedded.dtype) for p in weights)
        if not sight:
            return changes | {"inputs_embeds": embedded}
        changes["inputs_embeds"] = with_features(embedded.flatten(0, 1), sight).unflatten(0, shape)
        if sight.positions is not None:
            changes["position_ids"] = self._tensor(sight.positions.T.copy()).unflatten(1, shape)
        if sight.deep:
            sources = self._tensor(sight.sources[sight.sources >= 0])
            changes |= {_DEEP: [x[sources] for x in sight.deep], _DEEP_AT: self._tensor(sight.sources >= 0).view(shape)}
        if padded and self.two_way(sight):
            changes["attention_mask"] = self._masks(sight, embedded, shape[1])
        return changes

    def _masks(self, sight: Sight, like: torch.Tensor, width: int) -> dict[str, torch.Tensor]:
        assert self._two_way is not None
        config, columns, masks = self._decoder.config, np.arange(width), {}
        for kind, layer in {kind: layer for layer, kind in enumerate(layer_kinds(config))}.items():
            last = sight.horizons if self._two_way[kind] else np.arange(len(sight.horizons))
            visible = columns <= (last % width).reshape(-1, 1, width, 1)
            masks[kind] = additive_mask(
                visible & (columns[:, None] - columns < (layer_window(config, layer) or width)), like
            )
        return masks

    @torch.no_grad()
    def _check(self, image: bytes) -> None:
        """For a text with two images, the decoder must get from us what it gets from the model's own forward pass."""
        config = self._decoder.config
        own, config._attn_implementation = config._attn_implementation, "eager"  # So that it makes its masks.
        try:
            self._compare(self.processor.inputs([image, image], between="One more: "), image)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever a model does with inputs that it was not written for.
            self._two_way = None
            raise HybridRLError(f"Images cannot be given to {self.model.name_or_path}: {first_line(error)}") from error
        finally:
            config._attn_implementation = own

    def _compare(self, inputs: dict[str, Any], image: bytes) -> None:
        theirs, tokens = self._given(inputs), inputs["input_ids"][0].numpy()
        [row] = self.place([Row(tokens, len(tokens), np.arange(0))], [[image, image]])
        sight = self._see([row.images[0]], [row], [columns := np.arange(len(tokens))], len(tokens))
        masks, self._two_way = theirs.get("attention_mask"), {}
        for kind in (_FULL, _SLIDING):
            mask = masks.get(kind) if isinstance(masks, dict) else masks
            ahead = np.triu((mask[0, 0] == 0).cpu().numpy(), 1) if mask is not None and mask.ndim == 4 else np.zeros(1)
            self._two_way[kind] = bool(ahead.any())
            if ahead.any() and not np.array_equal(ahead, np.triu(columns <= sight.horizons[:, None], 1)):
                raise NotImplementedError("its prompt is read in both directions.")
        ours = self._given({"input_ids": inputs["input_ids"], "position_ids": torch.tensor(columns[None])})
        ours |= self._changes(ours, sight, padded=False)
        for name in inspect.signature(self._decoder.forward).parameters.keys() - {"attention_mask"}:
            wanted, made = theirs.get(name), ours.get(name)
            if name == _DEEP and wanted:
                wanted, made = torch.stack(list(wanted)), torch.stack(list(made or ()))
            if torch.is_tensor(wanted) and not (torch.is_tensor(made) and _alike(made, wanted)):
                raise NotImplementedError(f"its decoder gets {name} in a way that is not supported.")

    @property
    def _device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self._device)


def with_features(embedded: torch.Tensor, sight: Sight) -> torch.Tensor:
    at = np.flatnonzero(sight.sources >= 0)
    places, sources = (to_device(x, embedded.device) for x in (at, sight.sources[at]))
    return embedded.index_copy(0, places, sight.features[sources].to(embedded.dtype))


def _alike(made: torch.Tensor, wanted: torch.Tensor) -> bool:
    """A tower rounds differently for one image than for two."""
    share = 0.1 if wanted.dtype in (torch.bfloat16, torch.float16) else 1e-3 if wanted.is_floating_point() else 0
    return bool((made.float() - wanted.float()).norm() <= share * wanted.float().norm())


def with_images(vision: Vision | None, rows: Sequence[Row], images: Sequence[Sequence[bytes]]) -> list[Row]:
    if not any(map(len, images)):
        return list(rows)
    if vision is None:
        raise HybridRLError(
            "A sequence has images, from its prompt or a tool, and a model that scores it cannot read them. The"
            " reference policy and the critic must be of the actor's kind."
        )
    return vision.place(rows, images)
