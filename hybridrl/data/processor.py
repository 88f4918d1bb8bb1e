"""What a vision-language model's own processor makes of an image: the tokens that stand for it, and its pixels."""

import inspect
import json
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hybridrl.data.errors import first_line
from hybridrl.data.images import decode_image, upright_size
from hybridrl.data.tokenizer import load_tokenizer
from hybridrl.errors import ConfigError, HybridRLError, did_you_mean, import_extra

_KEY = "data.mm_processor_kwargs"
_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TRIAL_SIZES = (900, 900), (1100, 200)


def is_multimodal(hf_config: Any) -> bool:
    """Whether it is a decoder of text with towers in front of it."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as whole

    return (
        not hf_config.is_encoder_decoder and hf_config.get_text_config() is not hf_config and type(hf_config) in whole
    )


def takes_images(hf_config: Any) -> bool:
    return is_multimodal(hf_config) and getattr(hf_config, "image_token_id", None) is not None


class _Expansion(NamedTuple):
    """What takes the place of the one marker that the chat template writes for an image."""

    ids: np.ndarray
    places: np.ndarray  # Of the placeholders among them, which its features replace.


class Processor:
    """It is loaded at the first image, so a run on text needs neither its files nor Pillow.

    Pixels come from Pillow, so that every process gets the same, with torchvision or not.
    """

    def __init__(self, path: str, hf_config: Any, options: Mapping[str, Any], tokenizer_path: str | None) -> None:
        self.path, self.config, self.token_id = path, hf_config, hf_config.image_token_id
        self._options, self._tokenizer_path = options, tokenizer_path or path
        self._expansions: dict[Any, _Expansion] = {}
        if options:  # Wrong ones are refused at once.
            self._own  # noqa: B018

    @cached_property
    def _own(self) -> Any:
        import_extra("PIL", "vision")
        from transformers import PROCESSOR_MAPPING, AutoImageProcessor

        try:
            images = AutoImageProcessor.from_pretrained(self.path, backend="pil", trust_remote_code=False)
            own = _without_video_and_sound(
                PROCESSOR_MAPPING[type(self.config)], self.path, images, self._tokenizer_path
            )
        except Exception as error:  # Each family's constructor reads its tokenizer in its own way.
            raise HybridRLError(f"Cannot load the image processor of {self.path!r}: {first_line(error)}") from None
        known = images.valid_kwargs.__annotations__
        for name in self._options.keys() - known.keys():
            raise ConfigError(f"{_KEY}: the processor of {self.path} has no {name!r}.{did_you_mean(name, known)}")
        try:
            own.image_processor = images = type(images).from_dict(images.to_dict(), **self._options)
            if getattr(images, "do_resize", None) is False:
                raise ValueError("tokens are counted for resized images, so do_resize must stay on.")
            if hasattr(images, "max_image_size") and hasattr(self.config, "scale_factor"):
                own.image_seq_len = _tokens_of_idefics_crop(images, self.config)
            images([_blank(64, 64)])
        except Exception as error:
            raise ConfigError(f"{_KEY}={dict(self._options)} does not suit {self.path}: {first_line(error)}") from None
        return own

    @property
    def marker(self) -> str:
        """What the chat template writes for an image."""
        return str(self._own.image_token)

    def inputs(self, images: Sequence[bytes], between: str = "\n") -> dict[str, Any]:
        """The model's arguments for one text that shows all these images."""
        text = between + "".join(self.marker + between for _ in images)
        return self._run(text, [decode_image(image) for image in images])

    def _run(self, text: str, images: list[Any]) -> dict[str, Any]:
        return dict(self._own(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))

    def _measured(self, width: int, height: int) -> _Expansion:
        ids = self._run(self.marker, [_blank(width, height)])["input_ids"][0].numpy()
        return _Expansion(ids, np.flatnonzero(ids == self.token_id))

    def _count(self, width: int, height: int) -> int:
        return int(self._own._get_num_multimodal_tokens(image_sizes=[[height, width]]).num_image_tokens[0])

    @cached_property
    def _is_one_run(self) -> bool:
        """Whether any image is a run of placeholders, whose length the processor can tell without the pixels."""
        try:
            trials = [(self._measured(*size).places, self._count(*size)) for size in _TRIAL_SIZES]
        except (AttributeError, TypeError, ValueError, KeyError):
            return False
        return all(len(places) == places[-1] + 1 - places[0] == count for places, count in trials)

    def _expansion(self, width: int, height: int) -> _Expansion:
        """A data set may have as many sizes as images, so those that must give the same tokens share a key."""
        key: Any = width, height
        if self._is_one_run:
            key = self._count(width, height)
        elif hasattr(self._own, "image_seq_len") and hasattr(self.config, "scale_factor"):  # Idefics' rows and columns.
            key = self._own.image_processor.get_number_of_image_patches(height, width, {})
        if key not in self._expansions:
            self._expansions[key] = self._measured(width, height)
        return self._expansions[key]

    def text(self, width: int, height: int) -> str:
        return self._decoded(self._expansion(width, height).ids)

    def _decoded(self, ids: np.ndarray) -> str:
        return str(self._own.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    def count(self, image: bytes) -> int:
        return len(self._expansion(*upright_size(image)).places)

    def places(self, tokens: np.ndarray, images: Sequence[bytes]) -> list[np.ndarray]:
        """Each image's placeholders, found by its whole pattern: one that the policy samples is an ordinary token."""
        text, start, found = _as_text(tokens), 0, []
        for number, image in enumerate(images, 1):
            ids, places = self._expansion(*upright_size(image))
            if (start := text.find(_as_text(ids[places[0] : places[-1] + 1]), start)) < 0:
                raise HybridRLError(f"A sequence lacks the {len(places)} image tokens that its image {number} needs.")
            found.append(start + places - places[0])
            start = found[-1][-1] + 1
        return found

    def collapsed(self, tokens: Sequence[int], images: Sequence[bytes], keep_frames: bool = False) -> list[int]:
        """With a marker for each image again, as a server takes a prompt.

        `keep_frames` is for one that only repeats a placeholder, and would not put Gemma 4's tokens around them.
        """
        ids = list(tokens)
        for image, found in reversed(list(zip(images, self.places(np.asarray(tokens), images), strict=True))):
            if keep_frames and self._is_one_run and self._own.tokenizer.decode([self.token_id]) == self.marker:
                del ids[found[0] : found[-1]]
                continue
            whole, places = self._expansion(*upright_size(image))
            around = slice(found[0] - places[0], found[0] - places[0] + len(whole))
            # As text, since the line breaks around Gemma 3's images merge with their neighbours.
            text = self._decoded(np.array(ids[around])).replace(self._decoded(whole), self.marker)
            ids[around] = self._own.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def save(self, folder: Path) -> None:
        """The model's own files, with the run's options, so that the saved model sees images as it did in training."""
        from transformers.utils import cached_file

        folder.mkdir(parents=True, exist_ok=True)
        lenient: Any = {f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors")}
        for name in _FILES:
            if file := cached_file(self.path, name, **lenient):
                shutil.copyfile(file, folder / name)
        if self._options:
            own, file = self._own, folder / "processor_config.json"
            own.image_processor.save_pretrained(folder)
            settings = json.loads(file.read_text()) if file.exists() else {}
            settings |= {"image_seq_len": own.image_seq_len} if hasattr(own, "image_seq_len") else {}
            settings["image_processor"] = json.loads(own.image_processor.to_json_string())
            file.write_text(json.dumps(settings, indent=2))


def _without_video_and_sound(cls: Any, path: str, images: Any, tokenizer_path: str) -> Any:
    """Their processors need torchvision and audio libraries."""

    class ImagesOnly(cls):
        def check_argument_for_proper_class(self, *_: Any) -> None:
            pass

    accepted = inspect.signature(cls.__init__).parameters
    settings = {name: value for name, value in cls.get_processor_dict(path)[0].items() if name in accepted}
    parts = dict.fromkeys(cls.get_attributes()) | {"image_processor": images}
    return ImagesOnly(**settings | parts | {"tokenizer": load_tokenizer(tokenizer_path)})


def _tokens_of_idefics_crop(images: Any, hf_config: Any) -> int:
    """Its processor holds them as a constant, which a smaller `max_image_size` would leave as it is."""
    side, step = images.max_image_size["longest_edge"], hf_config.vision_config.patch_size * hf_config.scale_factor
    if side % step:
        raise ValueError(f"max_image_size must be a multiple of {step}.")
    # Otherwise transformers counts an image's crops differently from how it cuts them.
    if images.do_image_splitting and (edge := images.size["longest_edge"]) > side and edge % side:
        raise ValueError(f"size.longest_edge must be a multiple of max_image_size, which is {side}.")
    return (side // step) ** 2


def _blank(width: int, height: int) -> Any:
    from PIL import Image

    return Image.new("RGB", (width, height))


def _as_text(tokens: np.ndarray) -> str:
    """A character for each token, to search in."""
    return "".join(map(chr, tokens.tolist()))


def load_processor(
    path: str, hf_config: Any, options: Mapping[str, Any], tokenizer_path: str | None = None
) -> Processor | None:
    """None for a model that reads only text."""
    if takes_images(hf_config):
        return Processor(path, hf_config, options, tokenizer_path)
    if options:
        raise ConfigError(f"{_KEY} is set, but {path} takes no images.")
    return None
