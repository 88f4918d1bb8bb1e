"""The examples of a supervised run, checked and tokenised once, at start-up."""

import hashlib
import logging
from array import array
from collections import Counter
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from hybridrl.config.sections.examples import ExamplesConfig
from hybridrl.data.encoding import truncate
from hybridrl.data.errors import DataError
from hybridrl.data.images import ImageStore, Shelf
from hybridrl.data.layout import find_column
from hybridrl.data.processor import Processor
from hybridrl.data.readers import read_records
from hybridrl.data.supervised.examples import Example, parse_example
from hybridrl.data.supervised.tokens import Encoder, Tokens

logger = logging.getLogger(__name__)
_OPTIONAL_COLUMNS = ("system_prompt_key", "tools_key", "enable_thinking_key", "image_key")


class SupervisedDataset:
    """An item is a list of sequences: one for SFT, the chosen and the rejected for DPO."""

    def __init__(
        self,
        files: list[str],
        tokenizer: Any,
        config: ExamplesConfig,
        *,
        split: Literal["train", "val"] = "train",
        seed: int = 0,
        processor: Processor | None = None,
        seq2seq: bool = False,
        section: str = "data",
        encoder: Encoder | None = None,
    ) -> None:
        """`seed` picks the rows under `*_max_samples`. `section` is where `config` stands, for the messages."""
        self._config, self._section, self._processor = config, section, processor
        self._ids, self._trained, self._ends = array("i"), bytearray(), array("q", [0])
        self._album, self._count, self._each = ImageStore(), 0, 1
        self._shelves: dict[int, tuple[str, list[Shelf]]] = {}
        self.longest = 0
        self.layouts: Counter[str] = Counter()  # How rows were read, in words.
        self.dropped: Counter[str] = Counter()  # By the reason.
        key, encode, blank = f"{section}.{split}_files", encoder or Encoder(tokenizer, config, processor, seq2seq), []
        rows = read_records(files, key, split, config.encoding)
        if (limit := config[f"{split}_max_samples"]) > 0:
            size = sum(1 for _ in read_records(files, key, split, config.encoding))
            picked = set((np.random.default_rng(seed).permutation(size) if config.shuffle else range(size))[:limit])
            rows = (row for index, row in enumerate(rows) if index in picked)
        # Any row may lack these, so a misspelt one shows only in that none has it.
        unseen = [name for name in _OPTIONAL_COLUMNS if config[name] and config[name] != ExamplesConfig()[name]]
        for origin, raw in tqdm(rows, key, unit=" rows", delay=3, disable=None, leave=False):
            unseen = [name for name in unseen if not find_column(dict.fromkeys(map(str, raw)), config[name])]
            example = parse_example(raw, origin, config, section, processor is not None)
            if any(map(_is_blank, example.replies)):
                if not example.prompt and len(example.replies) == 1 and isinstance(example.prompt, str):
                    self.dropped["are blank"] += 1
                    continue
                blank.append(origin)
            self.layouts[_layout(example, encode.has_template)] += 1
            self._add(example, encode(example))
        if blank:
            logger.warning("%s: %d examples have an empty reply, such as %s.", key, len(blank), blank[0])
        if not self._count:
            raise DataError(f"{key} has {self}.")
        if unseen and split == "train" and limit <= 0:
            raise DataError(f"No row of {key} has the column that {section}.{unseen[0]}={config[unseen[0]]} names.")

    def _add(self, example: Example, sequences: list[Tokens]) -> None:
        config, section = self._config, self._section
        if (length := max(len(ids) for ids, _ in sequences)) > config.max_length:
            if config.filter_overlong_prompts:
                self.dropped[f"are longer than {section}.max_length"] += 1
                return
            problem = f"the example has {length} tokens, more than {section}.max_length={config.max_length}"
            remedy = f"Raise that, or set {section}.filter_overlong_prompts=true"
            if config.truncation == "error":
                raise example.error(f"{problem}. {remedy}, or {section}.truncation=left, right or middle.")
            whole, sequences = sequences, list(map(self._cut, sequences))
            if self._pictured(whole) != self._pictured(sequences):
                raise example.error(f"{problem}, and truncation would cut an image. {remedy}.")
        for _, trained in sequences:
            trained[:1] = False  # Nothing predicts the first token.
        if not all(trained.any() for _, trained in sequences):
            self.dropped[f"have no token to train on within {section}.max_length"] += 1
            return
        for ids, trained in sequences:
            self._ids.frombytes(ids.tobytes())
            self._trained += trained.tobytes()
            self._ends.append(len(self._ids))
            self.longest = max(self.longest, len(ids))
        if example.images:
            self._shelves[self._count] = example.origin, [self._album.put(i, example.origin) for i in example.images]
        self._count, self._each = self._count + 1, len(sequences)

    def _cut(self, tokens: Tokens) -> Tokens:
        places, limit = list(range(len(tokens.ids))), self._config.max_length
        kept = truncate(places, limit, self._config.truncation) if len(places) > limit else places
        return Tokens(tokens.ids[kept], tokens.trained[kept])

    def _pictured(self, sequences: list[Tokens]) -> int:
        return sum(int((ids == self._processor.token_id).sum()) for ids, _ in sequences) if self._processor else 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> list[Tokens]:
        first = range(self._count)[position] * self._each
        spans = [slice(self._ends[i], self._ends[i + 1]) for i in range(first, first + self._each)]
        return [Tokens(np.array(self._ids[span]), np.frombuffer(self._trained[span], bool)) for span in spans]

    def images(self, position: int) -> tuple[bytes, ...] | None:
        """None if the model takes none."""
        origin, shelves = self._shelves.get(position, ("", []))
        return tuple(self._album.get(shelf, origin) for shelf in shelves) if self._processor else None

    def identity(self) -> dict[str, Any]:
        """By what training sees of the rows, whatever their files' names and formats."""
        pictures = array("q", [checksum for _, shelves in self._shelves.values() for _, checksum in shelves])
        parts = {"tokens": self._ids, "lengths": self._ends, "trained tokens": self._trained, "images": pictures}
        return {"number of examples": len(self)} | {k: hashlib.sha256(v).hexdigest() for k, v in parts.items()}  # type: ignore[arg-type]

    def __str__(self) -> str:
        dropped = ", ".join(f"{count} more {reason}" for reason, count in self.dropped.items())
        return f"{len(self)} {'pairs' if self._each == 2 else 'examples'}" + (f" ({dropped})" if dropped else "")


def _is_blank(reply: Any) -> bool:
    if isinstance(reply, list):
        own = (message for message in reply if message["role"] == "assistant")
        return any(not message["content"].strip() and not message.get("tool_calls") for message in own)
    return isinstance(reply, str) and not reply.strip()


def _layout(example: Example, has_template: bool) -> str:
    columns = ", ".join(map(ascii, example.columns))
    if isinstance(example.replies[0], tuple):
        return f"{columns} as tokens"
    if isinstance(example.prompt, list) and has_template:
        return f"{columns} in the chat template"
    is_choice = has_template and example.prompt and len(example.columns) > len(example.replies)
    return f"{columns} as plain text" + (" (text_pairs=chat would apply the chat template)" if is_choice else "")
