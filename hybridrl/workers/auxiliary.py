"""A frozen model that answers chats, as a judge or a simulated user."""

import functools
import json
import zlib
from dataclasses import replace
from typing import Any

from hybridrl.agent.endpoint import Conversation, Endpoint, Question
from hybridrl.agent.endpoint.conversation import Show
from hybridrl.agent.policy import Policy, Reply
from hybridrl.agent.template import Template
from hybridrl.config import Config
from hybridrl.config.sections.entries import AuxiliaryConfig
from hybridrl.data import stop_token_ids
from hybridrl.engine.hf.model import distinct_weights, load_model, load_model_config
from hybridrl.reward.chat_client import Access
from hybridrl.rollout import SamplingParams
from hybridrl.single_controller import Dispatch, register
from hybridrl.workers.rollout import RolloutWorker

_LONGEST_CHAT = 32768


class AuxiliaryWorker(RolloutWorker):
    """It is the rollout role on a config of its own, behind an endpoint."""

    def __init__(self, own: AuxiliaryConfig) -> None:
        positions = getattr(load_model_config(own.model).get_text_config(), "max_position_embeddings", _LONGEST_CHAT)
        config: Any = Config()
        config.actor_rollout_ref.model = replace(own.model, longest_sequence=min(positions, _LONGEST_CHAT))
        config.actor_rollout_ref.rollout = replace(own.rollout, free_cache_engine=False)
        config.data.max_response_length = min(own.max_tokens, positions // 2)
        config.data.max_prompt_length = min(positions, _LONGEST_CHAT) - config.data.max_response_length
        super().__init__(config)
        if self.rollout:
            self.rollout.load_weights(distinct_weights(load_model(own.model, self.rollout.dtype)), 0)
        self._template = Template(self.tokenizer, {}, min(positions, _LONGEST_CHAT))
        self._stops = stop_token_ids(self.tokenizer, own.model.path, trust_remote_code=own.model.trust_remote_code)

    @register(Dispatch.ONE_TO_ALL)
    async def serve(self, max_request_mb: float) -> Access | None:
        """On the node's address, where the driver and every replica reach it."""
        if not self.rollout:
            return None
        self._batcher, self._endpoint = self.batcher(lockstep=0), Endpoint(self.address, max_request_mb)
        await self._endpoint.start()
        return self._endpoint.admit(self._conversation)

    def _conversation(self) -> Conversation:
        sampling = SamplingParams(self.config.data.max_response_length, stop_token_ids=tuple(self._stops))
        generate = functools.partial(self._batcher.generate, self)
        return _OneCall(Policy(self.config, self._template, generate, sampling, seed=0))


class _OneCall(Conversation):
    async def ask(self, question: Question, repeated: bool, show: Show | None) -> list[Reply]:
        # So that a run repeats.
        self.policy.seed = zlib.crc32(json.dumps([question.messages, question.seed], default=repr).encode())
        return await super().ask(replace(question, train=False), repeated, show)
