"""Speculative decoding in the model runner: builds the proposer, and runs it after each step."""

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
from vllm_piton.plugin.config.spec_methods import (
    BlockDrafter,
    DraftKind,
    block_drafter_of,
    draft_kind_of,
    drafter_max_len,
)
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.kv_connector.config import exports_kv_cache
from vllm_piton.plugin.spec_decode.dflash2 import candidate_selector_of
from vllm_piton.plugin.spec_decode.draft_forward import DraftForward
from vllm_piton.plugin.spec_decode.hidden_states import HiddenStatesRecorder
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.settings import parse_settings
from vllm_piton.spec_decode.autoregressive import DraftModelProposer, EagleProposer
from vllm_piton.spec_decode.backlog import DraftBacklog
from vllm_piton.spec_decode.block import BlockHead, BlockProposer, DraftBlockShape, MarkovHead
from vllm_piton.spec_decode.draft_length import DraftLengthPolicy
from vllm_piton.spec_decode.ngram import NgramProposer
from vllm_piton.spec_decode.proposer import Proposer
from vllm_piton.spec_decode.speculator import Speculator, StepOutcome
from vllm_piton.spec_decode.suffix_corpus import SuffixCorpus


class SpecDecodeDriver:
    """One rank's part in speculative decoding.

    `drafter` is None on a rank without a draft model, and `speculator` on a rank that proposes
    nothing and only receives the drafts.
    """

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        target: RankModel,
        drafter: RankModel | None,
        kv_cache_config: KVCacheConfig,
        sampler: Sampler,
        relay: TokenRelay,
    ) -> None:
        kind, ranks = draft_kind_of(config), target.parallel.ranks
        assert kind
        self._relay, self._max_num_drafts = relay, config.num_speculative_tokens
        peers = ranks.new_peers(ranks.coords[:2]) if kind.has_draft_model else Peers()
        is_fixed = parse_settings(config.additional_config).fixed_draft_length
        length_policy = None if is_fixed else DraftLengthPolicy()
        self.drafter: DraftForward | None = None
        self._ngram: NgramProposer | None = None
        proposer: Proposer | None = None
        if drafter:
            max_len = drafter_max_len(config)
            self.drafter = forward = DraftForward(
                drafter, device, kv_cache_config, config.model_config, relay.is_sampler
            )
            if kind is DraftKind.BLOCK:
                proposer = _block_proposer(config, device, drafter.model, forward, sampler)
            elif kind is DraftKind.FROM_HIDDEN_STATES:
                proposer = EagleProposer(
                    forward, sampler.sample_drafts, peers, self._max_num_drafts, max_len
                )
            else:
                max_num_tokens = config.scheduler_config.max_num_batched_tokens
                backlog = (
                    _backlog(config, drafter, kv_cache_config)
                    if length_policy and not forward.peers
                    else None
                )
                proposer = DraftModelProposer(
                    forward,
                    sampler.sample_drafts,
                    peers,
                    self._max_num_drafts,
                    max_len,
                    max_num_tokens,
                    backlog,
                )
        elif relay.is_sampler and kind is DraftKind.LOOKUP:
            proposer = self._ngram = _ngram_proposer(config.speculative_config)
        elif relay.is_sampler:
            proposer = HiddenStatesRecorder(config)
        self.speculator = None if proposer is None else Speculator(proposer, length_policy, peers)

    def propose(
        self,
        scheduled: SchedulerOutput,
        step: Step,
        hidden_states: HiddenStates,
        new_tokens: Mapping[str, Sequence[int]],
        seconds: float,
    ) -> None:
        """Propose the drafts for the next step, and share them with all ranks.

        `hidden_states`, `new_tokens` (by request id) and `seconds` are those of the target model's
        `step`. The drafts end up in each request's `draft_state`.
        """
        if self.speculator:
            self._relay.commit_received(scheduled.num_scheduled_tokens)
            outcome = StepOutcome(new_tokens, seconds, scheduled.num_spec_tokens_to_schedule)
            self.speculator.after_step(
                step, hidden_states, outcome if self._relay.is_sampler else None
            )
        self._relay.share_drafts(step, self._max_num_drafts)

    def dummy_step(self, hidden_states: HiddenStates) -> None:
        """Join the drafter's collectives for other DP ranks, with no requests on this rank."""
        if self.speculator:
            self.speculator.after_step(Step(()), hidden_states, None)

    def add_finished(self, finished: Sequence[Request]) -> None:
        """Add finished requests' outputs to the corpus of suffix decoding, if that is in use."""
        if self._ngram:
            for request in finished:
                self._ngram.add_finished(request)


def _ngram_proposer(spec_config: Any) -> NgramProposer:
    if spec_config.method != "suffix":
        return NgramProposer(
            range(spec_config.prompt_lookup_min, spec_config.prompt_lookup_max + 1)
        )
    sizes = (
        spec_config.suffix_decoding_corpus_tokens,
        spec_config.suffix_decoding_max_cached_requests,
    )
    lengths = range(1, spec_config.suffix_decoding_max_tree_depth + 1)
    return NgramProposer(lengths, SuffixCorpus(*sizes) if all(sizes) else None)


def _backlog(
    config: VllmConfig, drafter: RankModel, kv_cache_config: KVCacheConfig
) -> DraftBacklog | None:
    """Return what lets the draft model's KV cache lag behind, or None if it must keep up.

    It must keep up if a sliding window frees its blocks, or if they leave this server.
    """
    groups, layers = (
        kv_cache.layer_group_ids(config, kv_cache_config),
        kv_cache.kv_cache_layers(config),
    )
    draft_groups = {groups[name] for name, layer in layers.items() if layer.impl.spec.is_draft}
    if exports_kv_cache(config) or any(
        kv_cache_config.kv_cache_groups[i].sliding_window_reach for i in draft_groups
    ):
        return None
    size = (
        kv_cache_config.kv_cache_groups[min(draft_groups)].block_size
        * drafter.parallel.context_parallel.dcp_group.size
    )
    return DraftBacklog(min(draft_groups), size)


def _block_proposer(
    config: VllmConfig, device: Device, model: Any, forward: DraftForward, sampler: Sampler
) -> BlockProposer:
    spec_config: Any = config.speculative_config
    if (mask_token_id := model.model.mask_token_id) is None:
        raise StartupError(f"The config.json of {spec_config.model} has no mask_token_id. Add it.")
    first = int(not spec_config.speculator_config.sample_from_anchor)
    num_tokens = first + spec_config.num_speculative_tokens
    shape = DraftBlockShape(num_tokens, mask_token_id, first)
    head: BlockHead | None = None
    if spec_config.method == "dspark":
        top_k = getattr(spec_config.draft_model_config.hf_config, "dspark_draft_topk", None)
        head = MarkovHead(forward.markov_bias, top_k)
    elif block_drafter_of(config) is BlockDrafter.DFLASH2:
        head = candidate_selector_of(model, device)
    return BlockProposer(forward, sampler.sample_drafts, shape, drafter_max_len(config), head)
