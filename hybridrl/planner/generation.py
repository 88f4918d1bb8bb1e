"""The rollout's memory on one device, and what a sync moves."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hybridrl.config import Config, ConfigError
from hybridrl.planner.activations import FLOAT
from hybridrl.planner.roles import ROLLOUT, Pool, Role
from hybridrl.planner.usage import Usage
from hybridrl.resharding.choice import choose_transport
from hybridrl.rollout.native.decoder import FAMILIES
from hybridrl.rollout.native.memory import cache_bytes, fixed_cache_bytes, has_device_to_itself


class Sync(NamedTuple):
    transport: str
    payload: float  # What one replica gets.
    receivers: int  # Each takes the whole stream, and keeps its part.
    sending: float  # Memory on a training device.
    receiving: float


@dataclass(frozen=True)
class Generation:
    config: Config
    actor: Role
    pool: Pool | None  # None for the user's own servers.
    memory: float
    free: float  # What the other roles leave of the usable memory while they rest.

    @property
    def _native(self) -> bool:
        return self.config.actor_rollout_ref.rollout.name == "native"

    @property
    def tensor(self) -> int:
        return 1 if self._native else self.config.actor_rollout_ref.rollout.tensor_model_parallel_size

    @property
    def replicas(self) -> int:
        return self.pool.workers // self.tensor if self.pool else len(self.config.actor_rollout_ref.rollout.urls)

    def check(self) -> None:
        """What vLLM and SGLang would refuse as they start."""
        heads, ranks = self.actor.architecture.heads, self.tensor
        if self.pool and (heads.queries % ranks or (heads.kv % ranks and ranks % heads.kv)):
            raise ConfigError(
                f"{ROLLOUT}.tensor_model_parallel_size={ranks} does not divide the model's {heads.queries} attention "
                f"heads and {heads.kv} key and value heads."
            )

    def _model_bytes(self, ranks: int) -> float:
        model, width = self.actor.architecture, self.actor.width
        whole, split = sum(x.whole for x in model.layers), sum(x.split + x.experts for x in model.layers)
        in_layers = 1 + FLOAT / 128**2 if self.config.actor_rollout_ref.rollout.quantization else width
        return ((model.embedding + model.output) * width + split * in_layers) / ranks + whole * width

    @property
    def weights(self) -> float:
        model = self.actor.architecture
        adapters = model.adapters * self.actor.width / self.tensor if model.sends_adapter and not self._native else 0
        return self._model_bytes(self.tensor) + adapters

    @property
    def token_bytes(self) -> int:
        """A token in the KV cache of one device. The native rollout caches latent attention's keys expanded."""
        layers = [layer.attention for layer in self.actor.architecture.layers]
        values = [(not self._native and x.latent) or max(1, x.kv // self.tensor) * x.both for x in layers]
        return sum(values) * self.actor.width

    @property
    def state_bytes(self) -> int:
        """What recurrent layers keep of each sequence on one device, whatever its length."""
        return sum(layer.state for layer in self.actor.architecture.layers) // self.tensor

    @property
    def longest(self) -> int:
        return self.config.data.max_prompt_length + self.config.data.max_response_length

    @property
    def _groups(self) -> int:
        data = self.config.data
        return math.ceil((data.gen_batch_size or data.train_batch_size) / self.replicas)

    @property
    def _running(self) -> int:
        """The most sequences that a replica would decode at once, with room to spare."""
        rollout = self.config.actor_rollout_ref.rollout
        whole_groups = rollout.max_num_seqs // rollout.n * rollout.n if self._native else 0
        return min(self._groups * rollout.n, whole_groups or rollout.max_num_seqs)

    @property
    def cache_room(self) -> float:
        rollout = self.config.actor_rollout_ref.rollout
        if fixed := fixed_cache_bytes(rollout, self.actor.device):
            return fixed
        if self._native:
            alone = has_device_to_itself(self.config)
            return cache_bytes(rollout, self.memory, self.free - self.weights, self.weights, alone)
        # Only vLLM counts its activations within its share.
        inside = self.weights + (self._activations(self._running) if rollout.name == "vllm" else 0)
        return rollout.memory_share * self.memory - inside

    @property
    def shortfall(self) -> float:
        """How far the cache is from holding the longest sequence."""
        return max(0, self.longest * self.token_bytes + self.state_bytes - self.cache_room) if self.pool else 0

    @property
    def sequences(self) -> int:
        """How many are decoded at once, if all are of full length. A group holds its prompt once."""
        data, samples = self.config.data, self.config.actor_rollout_ref.rollout.n
        room, prompt = int(max(0, self.cache_room)), data.max_prompt_length * self.token_bytes
        response = max(1, data.max_response_length * self.token_bytes + self.state_bytes)
        groups, alone = room // (prompt + samples * response), max(0, room - prompt) // response
        return min(self._running, groups * samples or alone)

    def _cached_tokens(self, sequences: int) -> int:
        data, samples = self.config.data, self.config.actor_rollout_ref.rollout.n
        return math.ceil(sequences / samples) * data.max_prompt_length + sequences * data.max_response_length

    def _activations(self, sequences: int) -> float:
        """The larger of a prefill and a step of decoding, with the logits, log-probs and their running sums."""
        model, width, data = self.actor.architecture, self.actor.width, self.config.data
        tokens = self.config.actor_rollout_ref.rollout.max_num_batched_tokens
        if self._native:
            tokens = max(data.max_prompt_length, min(tokens, self._groups * data.max_prompt_length))
        inner = max(x.mlp + x.expert_mlp * model.experts_per_token for x in model.layers) / self.tensor
        prefill = tokens * width * (3 * inner + (4 + model.experts_per_token) * model.hidden)
        return max(prefill, sequences * model.vocab * (width + (2 if self._native else 3) * FLOAT))

    def generating(self) -> Usage:
        """vLLM and SGLang take their whole cache at once, and the native rollout what its sequences need."""
        cache, weights = max(0, self.cache_room), self.weights
        if self._native:
            cache = min(cache, self._cached_tokens(self._running) * self.token_bytes + self._running * self.state_bytes)
        if self._blocks_weights():
            weights += self.weights - self.actor.architecture.embedding * FLOAT * (self.actor.architecture.output > 0)
        return Usage(
            weights, activations=self._activations(self._running if self._native else self.sequences), kv_cache=cache
        )

    def _blocks_weights(self) -> bool:
        """The tuned decoder keeps a second copy of the matrices on CPU, in float32."""
        tuned = self._native and self.config.actor_rollout_ref.rollout.use_tuned_decoder
        family = self.actor.architecture.class_name in FAMILIES
        return tuned and family and self.actor.device == "cpu" and self.actor.width == FLOAT

    def idle(self) -> Usage:
        return Usage(self.weights, kv_cache=self.generating().kv_cache)

    @property
    def _sleeps(self) -> bool:
        rollout = self.config.actor_rollout_ref.rollout
        can = self._native or self.actor.device != "cpu"
        return can and rollout.placement == "colocated" and rollout.free_cache_engine

    def resting(self) -> Usage:
        return Usage() if self._sleeps else self.idle()

    def syncing(self) -> Usage:
        """A rollout that slept takes its cache back only after the weights."""
        return (Usage(self.weights) if self._sleeps else self.idle()) + Usage(buckets=self.sync().receiving)

    def sync(self) -> Sync:
        model, width, transport = self.actor.architecture, self.actor.width, choose_transport(self.config)
        payload, largest = self._model_bytes(1), model.largest * width
        if model.sends_adapter and not self._native:
            payload, largest = model.adapters * FLOAT, max(x.adapters for x in model.layers) * FLOAT
        elif model.adapters and self._native and transport != "in_place":
            payload = sum(x.adapted for x in model.layers) * width
        receivers = self.replicas * self.tensor
        if transport == "in_place":
            return Sync(transport, payload, receivers, largest, 0)
        bucket = self.config.actor_rollout_ref.rollout.sync.bucket_bytes
        buckets = 0 if transport == "checkpoint" else 2 * bucket
        # Under `ipc` the receiver reads the sender's own buckets.
        return Sync(transport, payload, receivers, buckets + largest, largest + bucket * (transport == "collective"))
