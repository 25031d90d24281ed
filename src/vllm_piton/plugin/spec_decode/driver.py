"""Builds an engine's proposer, and takes a rank through its part in drafting."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import States, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import TokenRelay
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.config.spec_methods import Kind, kind_of
from vllm_piton.plugin.forward.part import Part
from vllm_piton.plugin.spec_decode.draft_forward import DraftNetwork
from vllm_piton.plugin.spec_decode.hidden_states import StateRecorder
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.settings import parse_settings
from vllm_piton.spec_decode.backlog import Backlog
from vllm_piton.spec_decode.block import Block, BlockShape, Markov
from vllm_piton.spec_decode.chain import FromStates, FromTokens
from vllm_piton.spec_decode.ngram import Lookup
from vllm_piton.spec_decode.pacing import Pacer
from vllm_piton.spec_decode.proposer import Proposer
from vllm_piton.spec_decode.speculator import Outcome, Speculator
from vllm_piton.spec_decode.suffix_corpus import Corpus


class Speculation:
    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        target: Part,
        drafter: Part | None,
        plan: KVCacheConfig,
        sampler: Sampler,
        relay: TokenRelay,
    ) -> None:
        kind, ranks = kind_of(config), target.partition.ranks
        assert kind
        self._relay, self._most = relay, config.num_speculative_tokens
        crew = ranks.peers(ranks.place[:2]) if kind.is_learned else Peers()
        pacer = None if parse_settings(config.additional_config).fixed_draft_length else Pacer()
        self.network: DraftNetwork | None = None
        self._lookup: Lookup | None = None
        proposer: Proposer | None = None
        if drafter:
            vocabulary = config.model_config.get_vocab_size()
            self.network = network = DraftNetwork(drafter, device, plan, vocabulary, relay.samples)
            if kind is Kind.BLOCK:
                proposer = _block(config, drafter.model, network, sampler)
            elif kind is Kind.FROM_STATES:
                proposer = FromStates(network, sampler.guess, crew, self._most)
            else:
                rows = config.scheduler_config.max_num_batched_tokens
                backlog = _backlog(config, drafter, plan) if pacer and not network.peers else None
                proposer = FromTokens(network, sampler.guess, crew, self._most, rows, backlog)
        elif relay.samples and kind is Kind.LOOKUP:
            proposer = self._lookup = _lookup(config.speculative_config)
        elif relay.samples:
            proposer = StateRecorder(config)
        self.speculator = None if proposer is None else Speculator(proposer, pacer, crew)

    def after(
        self,
        scheduled: SchedulerOutput,
        step: Step,
        states: States,
        new_tokens: Mapping[str, Sequence[int]],
        seconds: float,
    ) -> None:
        if self.speculator:
            self._relay.settle(scheduled.num_scheduled_tokens)
            outcome = Outcome(new_tokens, seconds, scheduled.num_spec_tokens_to_schedule)
            self.speculator.after(step, states, outcome if self._relay.samples else None)
        self._relay.share_drafts(step, self._most)

    def idle(self, states: States) -> None:
        if self.speculator:
            self.speculator.after(Step(()), states, None)

    def remember(self, finished: Sequence[Request]) -> None:
        if self._lookup:
            for request in finished:
                self._lookup.remember(request)


def _lookup(given: Any) -> Lookup:
    if given.method != "suffix":
        return Lookup(range(given.prompt_lookup_min, given.prompt_lookup_max + 1))
    sizes = given.suffix_decoding_corpus_tokens, given.suffix_decoding_max_cached_requests
    lengths = range(1, given.suffix_decoding_max_tree_depth + 1)
    return Lookup(lengths, Corpus(*sizes) if all(sizes) else None)


def _backlog(config: VllmConfig, drafter: Part, plan: KVCacheConfig) -> Backlog | None:
    """None where it must keep up: its blocks would be gone, or on their way to another server."""
    groups, layers = kv_cache.layer_groups(config, plan), kv_cache.attention_layers(config)
    own = {groups[name] for name, layer in layers.items() if layer.impl.of_drafter}
    sends = config.kv_transfer_config and config.kv_transfer_config.is_kv_producer
    if sends or any(plan.kv_cache_groups[each].sliding_window_reach for each in own):
        return None
    size = plan.kv_cache_groups[min(own)].block_size * drafter.partition.spread.cache.size
    return Backlog(min(own), size)


def _block(config: VllmConfig, model: Any, network: DraftNetwork, sampler: Sampler) -> Block:
    given: Any = config.speculative_config
    if (mask := model.model.mask_token_id) is None:
        raise StartupError(f"The config.json of {given.model} has no mask_token_id. Add it.")
    first = int(not given.speculator_config.sample_from_anchor)
    rows = first + given.num_speculative_tokens
    shape = BlockShape(rows, mask, first, config.model_config.max_model_len)
    top = getattr(given.draft_model_config.hf_config, "dspark_draft_topk", None)
    markov = Markov(network.markov_bias, top) if given.method == "dspark" else None
    return Block(network, sampler.guess, shape, markov)
