"""A sample of a run's groups, token by token, for the report. Its size is bounded, however long the run."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from hybridrl import redaction
from hybridrl.algorithms.episodes import Episodes
from hybridrl.protocol import DataProto
from hybridrl.trainer.records import GROUPS, GROUPS_FORMAT, Record, read_records
from hybridrl.trainer.run_folder import RunFolder
from hybridrl.trainer.tracking.rollouts import mean_advantages, plain, prompt_text, safe_text, token_ids, truth_text

MAX_STEPS, MAX_ROWS, MAX_TOKENS, MAX_CHARACTERS = 32, 16, 32_768, 4000  # Of a run, a group, a step and a prompt.


def is_kept(step: int, latest: int) -> bool:
    """Evenly spread over the steps so far: whenever there would be too many, every other one goes."""
    return step == 1 or step % (1 << ((latest - 1) // MAX_STEPS).bit_length()) == 0


class GroupSample:
    def __init__(self, folder: RunFolder, count: int) -> None:
        self._store, self._path, self._count = folder.store, folder.path / GROUPS, count

    def go_back(self, step: int) -> None:
        if self._path.exists():
            self._rewrite(lambda kept: kept <= step, [])

    def add(self, batch: DataProto, step: int, tokenizer: Any, last: bool) -> None:
        if self._count and (last or is_kept(step, step)):
            new = [{"format_version": GROUPS_FORMAT, "step": step, **g} for g in _groups(batch, self._count, tokenizer)]
            self._rewrite(lambda kept: kept < step and is_kept(kept, step), new)

    def _rewrite(self, keep: Callable[[int], bool], new: list[Record]) -> None:
        groups = [*(group for group in read_records(self._path) if keep(group["step"])), *new]
        self._store.write(GROUPS, "".join(json.dumps(group, separators=(",", ":")) + "\n" for group in groups))


def _groups(batch: DataProto, count: int, tokenizer: Any) -> list[Record]:
    """The batch's first groups. They lie together in the object store, and the data's order is already random."""
    scores, lengths = Episodes(batch).totals("token_level_scores").numpy(), batch["response_length"].numpy()
    uids, room = batch["uid"], MAX_TOKENS
    chosen: list[tuple[np.ndarray, int]] = []
    for uid in itertools.islice(dict.fromkeys(uids), count):
        rows = np.flatnonzero(uids == uid)
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        shown = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_ROWS)).round().astype(int)]
        if (room := room - lengths[shown].sum()) < 0 and chosen:
            break
        chosen.append((shown, len(rows)))
    rows = np.concatenate([shown for shown, _ in chosen])
    limit = MAX_TOKENS // len(rows) if lengths[rows].sum() > MAX_TOKENS else MAX_TOKENS
    part = batch.only(["advantages", "response_mask"])[rows]
    per_token = zip(token_ids(batch, "response", rows), part["advantages"], part["response_mask"], strict=True)
    responses = {
        row: {
            "sample": batch["sample"][row],
            "part": batch["part"][row] if "part" in batch else 0,
            "score": scores[row],
            "parts": {k: safe_text(x, 200) if isinstance(x, str) else x for k, x in batch["reward_parts"][row].items()},
            "advantage": mean,
            "length": len(ids),
            "trained": int(mask.count_nonzero()),
            "truncated": batch["truncated"][row],
            "spans": _spans(_without_secrets(_pieces(ids, tokenizer)), advantages.tolist(), mask.tolist(), limit),
        }
        for row, mean, (ids, advantages, mask) in zip(rows, mean_advantages(batch, rows), per_token, strict=True)
    }
    return [
        {
            "uid": str(uids[shown[0]]),
            "source": safe_text(str(batch["data_source"][shown[0]]), MAX_CHARACTERS),
            "prompt": safe_text(prompt_text(batch["raw_prompt"][shown[0]]), MAX_CHARACTERS),
            "truth": safe_text(truth_text(batch, shown[0]), MAX_CHARACTERS),
            "size": size,
            "responses": [plain(responses[row]) for row in shown],
        }
        for shown, size in chosen
    ]


def _pieces(ids: list[int], tokenizer: Any) -> list[str]:
    """Each token's text. A character of several tokens goes to the last of them."""
    try:
        stream, backend = DecodeStream(skip_special_tokens=False), tokenizer.backend_tokenizer
        pieces = [stream.step(backend, token) or "" for token in ids]
    except Exception:  # A tokenizer of another kind, or one whose later tokens rewrite earlier text.
        return [tokenizer.decode([token]) for token in ids]
    if pieces and not pieces[-1]:  # The response ends inside a character.
        pieces[-1] = backend.decode(ids, skip_special_tokens=False)[sum(map(len, pieces)) :]
    return pieces


def _without_secrets(pieces: list[str]) -> list[str]:
    text = "".join(pieces)
    if (hidden := redaction.hide(text)) == text:
        return pieces
    start = _alike(text, hidden)
    end = max(start + 1, len(text) - _alike(text[::-1], hidden[::-1]))
    ends = itertools.accumulate(map(len, pieces))
    inside = [i for i, stop in enumerate(ends) if stop > start and stop - len(pieces[i]) < end] or [len(pieces) - 1]
    return [*pieces[: inside[0]], redaction.HIDDEN, *[""] * (inside[-1] - inside[0]), *pieces[inside[-1] + 1 :]]


def _alike(a: str, b: str) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _spans(pieces: list[str], advantages: list[float], mask: list[int], limit: int) -> list[Record]:
    """Runs of tokens with one advantage, which is null where they are not trained on. A long middle is left out."""

    def runs(start: int, end: int) -> list[Record]:
        found = itertools.groupby(range(start, end), lambda i: float(f"{advantages[i]:.3g}") if mask[i] else None)
        return [{"advantage": advantage, "tokens": [pieces[i] for i in run]} for advantage, run in found]

    if (length := len(pieces)) <= limit:
        return runs(0, length)
    half = limit // 2
    return [*runs(0, half), {"omitted": length - 2 * half}, *runs(length - half, length)]
