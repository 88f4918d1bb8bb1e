"""Following a generation while it goes on: finished responses are scored at once, and stragglers can be aborted."""

import threading
import uuid
from collections import Counter
from typing import Any

import numpy as np

from hybridrl.protocol import DataProto
from hybridrl.reward import RewardManager, Rewards
from hybridrl.trainer.background import in_background

_HEAD_START = 0.25  # Seconds. A generation that ends sooner is not worth following.


class Progress:
    """Stands in for the rollout and then for the reward manager, for one batch of requests.

    With `keep`, only that many groups are waited for. A row is known by its `seed`.
    """

    def __init__(self, replicas: Any, requests: DataProto, rules: RewardManager | None, keep: int | None) -> None:
        self._replicas, self._requests, self._rules = replicas, requests[:], rules
        self._rows = {seed: row for row, seed in enumerate(requests["seed"].tolist())}
        self._sizes = Counter(requests["uid"])
        self._keep = keep if keep is not None and keep < len(self._sizes) else None
        # An episode's row is only whole on the driver, once all have ended.
        self._scores_early = bool(rules and rules.scores_rows_apart and "task" not in requests)
        self._finished: set[int] = set()
        self._counts: Counter[str] = Counter()
        self._whole: list[str] = []  # Groups, in the order in which they finished.
        self._scoring: list[Any] = []
        self._ticket, self._ended = uuid.uuid4().hex, threading.Event()

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        """Rows of groups that were not kept are left out. If there may be any, `request` says whose a row is."""
        if not (self._keep or self._scores_early) or not hasattr(self._replicas, "rollouts"):
            return self._replicas.generate_sequences(prompts)
        prompts = prompts[:]
        prompts.meta_info |= {"ticket": self._ticket, "ranked": bool(self._keep)}
        following = in_background(self._follow)
        try:
            batch = self._replicas.generate_sequences(prompts)
        finally:
            self._ended.set()
        following.result()
        if not self._keep:
            return batch
        if "request" not in batch:
            batch["request"] = np.arange(len(batch))
        requests = np.asarray(batch["request"])
        uids, ranks = prompts["uid"][requests], batch.pop(["finish_rank"])["finish_rank"].tolist()
        last: dict[str, float] = {}
        for uid, rank in zip(uids, ranks, strict=True):
            last[uid] = max(last.get(uid, 0), rank)
        first = [uid for uid in sorted(last, key=last.__getitem__) if last[uid] < np.inf][: self._keep]
        return batch[np.isin(uids, first)]

    def _follow(self) -> None:
        self._ended.wait(0 if self._keep else _HEAD_START)
        while not self._ended.is_set():
            try:
                news = self._replicas.rollouts.finished_rows(self._ticket, bool(self._keep))
                found = [pair for pairs in news for pair in pairs]
                self._note([(seed, text) for seed, text in found if seed not in self._finished])
                if self._keep and len(self._whole) >= self._keep:
                    self._replicas.rollouts.abort_rest(self._ticket)
                    return
            except Exception:  # The generation itself reports a lost replica, and is then made again.
                found = []
                self._finished, self._counts, self._whole = set(), Counter(), []
            if not found:
                self._ended.wait(0.02)

    def _note(self, finished: list[tuple[int, str]]) -> None:
        rows = [self._rows[seed] for seed, _ in finished]
        self._finished.update(seed for seed, _ in finished)
        for uid in self._requests["uid"][rows]:
            self._counts[uid] += 1
            if self._counts[uid] == self._sizes[uid]:
                self._whole.append(uid)
        if finished and self._scores_early and not self._ended.is_set():
            part = self._requests[rows]
            part["response_text"] = [text for _, text in finished]
            self._scoring.append((finished, in_background(self._rules, part)))  # type: ignore[arg-type]

    def __call__(self, batch: DataProto) -> Rewards:
        assert self._rules is not None
        if not self._scoring:
            return self._rules(batch)
        keys = list(zip(batch["seed"].tolist(), batch["response_text"], strict=True))
        begun = {key for finished, _ in self._scoring for key in finished}
        late = [row for row, key in enumerate(keys) if key not in begun]
        results = [([keys[row] for row in late], self._rules(batch[late]))] if late else []
        results += [(finished, future.result()) for finished, future in self._scoring]
        known: dict[Any, Any] = {}
        for finished, (scores, parts) in results:
            known |= zip(finished, zip(scores, parts or [{}] * len(finished), strict=True), strict=True)
        return Rewards([known[key][0] for key in keys], [known[key][1] for key in keys])
