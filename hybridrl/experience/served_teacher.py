"""A teacher on a vLLM or SGLang server, which gives the log-probs of the tokens that it is sent."""

import asyncio
import os
from typing import Any

import aiohttp
import numpy as np
import tenacity
import torch

from hybridrl.config.sections.distillation import TeacherConfig
from hybridrl.engine.base import IMAGES
from hybridrl.engine.packing import Row, read_rows
from hybridrl.errors import ConfigError, HybridRLError
from hybridrl.protocol import DataProto
from hybridrl.protocol.columns import Ragged, width_of
from hybridrl.runtime import redaction
from hybridrl.runtime.threads import run_to_end
from hybridrl.workers.ref_policy import TEACHER_COLUMNS

_AT_ONCE, _TRIES = 64, 4
_SAMPLE = "The 2027 naïve teacher's    words:\n\tprint(x**2) 你好"

_IMPOSSIBLE = -1e4  # A log-prob that is finite, so that it can be multiplied by its probability of 0.

Scores = tuple[list[float], np.ndarray, np.ndarray]  # A response's log-probs; its likeliest tokens, and theirs.


class _Unavailable(HybridRLError):
    pass


class ServedTeacher:
    def __init__(self, name: str, config: TeacherConfig, timeout: float, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._key, self._config, self._timeout = f"distillation.teacher_models.{name}", config, timeout
        self._url = str(config.url).rstrip("/").removesuffix("/v1")

    def check(self, tokenizer: Any, topk: int) -> None:
        """That it answers, reads the actor's tokens, and gives `topk` of them."""
        ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)

        async def ask() -> None:
            async with self._session() as http:
                theirs = await self._post(http, "/tokenize", {"prompt": _SAMPLE, "add_special_tokens": False})
                if theirs.get("tokens") != ids:
                    raise ConfigError(f"{self._key} reads the actor's tokens, but its server's tokenizer is another.")
                await self._score(http, Row(np.array(ids), 1, np.arange(0)), topk)

        run_to_end(ask())

    def teach(self, batch: DataProto, topk: int = 0) -> DataProto:
        """As `TeacherWorker.teach`."""
        if IMAGES in batch and any(batch[IMAGES]):
            raise ConfigError(f"{self._key} is served, and so cannot be shown images. Give it a model_path.")

        async def score_all(rows: list[Row]) -> list[Scores]:
            async with self._session() as http:
                return await asyncio.gather(*(self._score(http, row, topk) for row in rows))

        rows, width = run_to_end(score_all(read_rows(batch))), width_of(batch.tensor_columns["response_mask"])
        result = DataProto()
        result[TEACHER_COLUMNS[0]] = Ragged.from_rows([row[0] for row in rows], width, dtype=torch.float32)
        for part in (1, 2) if topk else ():
            result[TEACHER_COLUMNS[part]] = [row[part] for row in rows]
        return result

    def _session(self) -> aiohttp.ClientSession:
        key = os.environ.get(self._config.api_key_env)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_AT_ONCE),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=self._timeout),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            trust_env=True,
        )

    async def _score(self, http: aiohttp.ClientSession, row: Row, topk: int) -> Scores:
        try:
            found = await self._ask(http, row, topk)
            pairs = np.array([top for _, top in found], np.float32).reshape(len(found), topk, 2)
        except (LookupError, TypeError, ValueError) as error:
            raise HybridRLError(
                f"{self._key}: its answer lacks the log-probs of the tokens that it was sent ({error!r}). Is the "
                f"server {self._config.engine}, as its key `engine` says?"
            ) from None
        known = pairs[..., 0] < self._vocabulary  # A model may have more rows than its tokenizer has tokens.
        ids, log_probs = np.where(known, pairs[..., 0], 0), np.where(known, pairs[..., 1], _IMPOSSIBLE)
        return [own for own, _ in found], ids.astype(np.int32), log_probs.astype(np.float32)

    async def _ask(self, http: aiohttp.ClientSession, row: Row, topk: int) -> list[tuple[float, list[Any]]]:
        ids, start = row.tokens.tolist(), int(row.prompt_length)
        if self._config.engine == "sglang":
            asked = {"return_logprob": True, "logprob_start_len": start - 1, "top_logprobs_num": topk}
            body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}} | asked
            info = (await self._post(http, "/generate", body))["meta_info"]
            own = [entry[0] for entry in info["input_token_logprobs"][1:]]
            tops = info["input_top_logprobs"][1:] if topk else [[]] * len(own)
            return [(value, [(entry[1], entry[0]) for entry in top]) for value, top in zip(own, tops, strict=True)]
        answer = await self._post(http, "/v1/completions", {"prompt": ids, "max_tokens": 1, "prompt_logprobs": topk})
        scores = []
        for token, found in zip(ids[start:], answer["choices"][0]["prompt_logprobs"][start:], strict=True):
            pairs = sorted(((int(key), entry["logprob"]) for key, entry in found.items()), key=lambda pair: -pair[1])
            scores.append((found[str(token)]["logprob"], pairs[:topk]))
        return scores

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_Unavailable),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_exponential(),
        reraise=True,
    )
    async def _post(self, http: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> Any:
        server = f"{self._key}: {redaction.hide(self._url)}"
        try:
            async with http.post(self._url + path, json=body) as answer:
                if answer.ok:
                    return await answer.json()
                kind = _Unavailable if answer.status >= 500 or answer.status == 429 else HybridRLError
                raise kind(f"{server} answered {path} with {answer.status}: {(await answer.text())[:400]}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Unavailable(f"{server} gave no answer ({str(error) or type(error).__name__}).") from None
