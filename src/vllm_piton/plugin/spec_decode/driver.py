"""Builds an engine's proposer, and takes a rank through its part in drafting."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import TokenRelay
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.spec_decode.draft_forward import DraftForward
from vllm_piton.plugin.spec_decode.hidden_states import HiddenStatesRecorder
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.settings import parse_settings
from vllm_piton.spec_decode.autoregressive import DraftModelProposer, EagleProposer
from vllm_piton.spec_decode.backlog import DraftBacklog
from vllm_piton.spec_decode.block import BlockProposer, DraftBlockShape, MarkovHead
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.ngram import NgramProposer
from vllm_piton.spec_decode.proposer import Proposer
from vllm_piton.spec_decode.speculator import Speculator, StepOutcome
from vllm_piton.spec_decode.suffix_corpus import SuffixCorpus


class SpecDecodeDriver:
    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        target: RankModel,
        drafter: RankModel | None,
        plan: KVCacheConfig,
        sampler: Sampler,
        relay: TokenRelay,
    ) -> None:
        kind, ranks = draft_kind_of(config), target.parallel.ranks
        assert kind
        self._relay, self._most = relay, config.num_speculative_tokens
        crew = ranks.new_peers(ranks.coords[:2]) if kind.has_draft_model else Peers()
        pacer = (
            None
            if parse_settings(config.additional_config).fixed_draft_length
            else DraftLengthPolicy()
        )
        self.drafter: DraftForward | None = None
        self._lookup: NgramProposer | None = None
        proposer: Proposer | None = None
        if drafter:
            vocabulary = config.model_config.get_vocab_size()
            self.drafter = network = DraftForward(
                drafter, device, plan, vocabulary, relay.is_sampler
            )
            if kind is DraftKind.BLOCK:
                proposer = _block(config, drafter.model, network, sampler)
            elif kind is DraftKind.FROM_HIDDEN_STATES:
                proposer = EagleProposer(network, sampler.sample_drafts, crew, self._most)
            else:
                rows = config.scheduler_config.max_num_batched_tokens
                backlog = _backlog(config, drafter, plan) if pacer and not network.peers else None
                proposer = DraftModelProposer(
                    network, sampler.sample_drafts, crew, self._most, rows, backlog
                )
        elif relay.is_sampler and kind is DraftKind.LOOKUP:
            proposer = self._lookup = _lookup(config.speculative_config)
        elif relay.is_sampler:
            proposer = HiddenStatesRecorder(config)
        self.speculator = None if proposer is None else Speculator(proposer, pacer, crew)

    def propose(
        self,
        scheduled: SchedulerOutput,
        step: Step,
        states: HiddenStates,
        new_tokens: Mapping[str, Sequence[int]],
        seconds: float,
    ) -> None:
        if self.speculator:
            self._relay.commit_received(scheduled.num_scheduled_tokens)
            outcome = StepOutcome(new_tokens, seconds, scheduled.num_spec_tokens_to_schedule)
            self.speculator.after_step(step, states, outcome if self._relay.is_sampler else None)
        self._relay.share_drafts(step, self._most)

    def dummy_step(self, states: HiddenStates) -> None:
        if self.speculator:
            self.speculator.after_step(Step(()), states, None)

    def remember(self, finished: Sequence[Request]) -> None:
        if self._lookup:
            for request in finished:
                self._lookup.add_finished(request)


def _lookup(given: Any) -> NgramProposer:
    if given.method != "suffix":
        return NgramProposer(range(given.prompt_lookup_min, given.prompt_lookup_max + 1))
    sizes = given.suffix_decoding_corpus_tokens, given.suffix_decoding_max_cached_requests
    lengths = range(1, given.suffix_decoding_max_tree_depth + 1)
    return NgramProposer(lengths, SuffixCorpus(*sizes) if all(sizes) else None)


def _backlog(config: VllmConfig, drafter: RankModel, plan: KVCacheConfig) -> DraftBacklog | None:
    """None where it must keep up: its blocks would be gone, or on their way to another server."""
    groups, layers = kv_cache.layer_group_ids(config, plan), kv_cache.kv_cache_layers(config)
    own = {groups[name] for name, layer in layers.items() if layer.impl.spec.is_draft}
    sends = config.kv_transfer_config and config.kv_transfer_config.is_kv_producer
    if sends or any(plan.kv_cache_groups[each].sliding_window_reach for each in own):
        return None
    size = (
        plan.kv_cache_groups[min(own)].block_size * drafter.parallel.context_parallel.dcp_group.size
    )
    return DraftBacklog(min(own), size)


def _block(
    config: VllmConfig, model: Any, network: DraftForward, sampler: Sampler
) -> BlockProposer:
    given: Any = config.speculative_config
    if (mask := model.model.mask_token_id) is None:
        raise StartupError(f"The config.json of {given.model} has no mask_token_id. Add it.")
    first = int(not given.speculator_config.sample_from_anchor)
    rows = first + given.num_speculative_tokens
    shape = DraftBlockShape(rows, mask, first, config.model_config.max_model_len)
    top = getattr(given.draft_model_config.hf_config, "dspark_draft_topk", None)
    markov = MarkovHead(network.markov_bias, top) if given.method == "dspark" else None
    return BlockProposer(network, sampler.sample_drafts, shape, markov)
