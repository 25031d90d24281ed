from torch import Tensor

PANEL: int
COMPRESSED_STEP_BYTES: int
HEADER_WORDS: int
ESCAPE_WORDS: int

def instruction_sets() -> list[str]: ...

class Link:
    def __init__(self, file: int, rank: int, size: int, /) -> None: ...
    @staticmethod
    def file_bytes(size: int, /) -> int: ...

class Launcher:
    def exchange(
        self, link: Link, out: Tensor, x: Tensor, experts: Tensor | None, per_rank: int, /
    ) -> None: ...
    def linear_all_reduce(
        self, link: Link, out: Tensor, x: Tensor, weight: list[Tensor], bias: Tensor | None, /
    ) -> None: ...
    def ring_shift(self, link: Link, out: Tensor, x: Tensor, /) -> None: ...
    def broadcast(self, link: Link, x: Tensor, root: int, /) -> None: ...
    def assign(
        self,
        out: Tensor,
        chosen: Tensor,
        table: Tensor,
        keys: Tensor | None,
        load: Tensor | None,
        /,
    ) -> None: ...
    def linear(
        self, out: Tensor, x: Tensor, weight: list[Tensor], bias: Tensor | None, gate: str, /
    ) -> None: ...
    def route(
        self,
        shares: Tensor,
        experts: Tensor,
        logits: Tensor,
        correction: Tensor | None,
        top_k: int,
        groups: int,
        top_groups: int,
        scoring: str,
        renormalize: bool,
        scale: float,
        given: Tensor | None,
        /,
    ) -> None: ...
    def experts(
        self,
        out: Tensor,
        x: Tensor,
        shares: Tensor,
        experts: Tensor,
        gate_up: list[Tensor],
        gate_up_bias: Tensor | None,
        down: list[Tensor],
        down_bias: Tensor | None,
        count: int,
        inner: int,
        activation: str,
        limit: float,
        shift: float,
        /,
    ) -> None: ...
    def linear_by_head(self, out: Tensor, x: Tensor, weight: list[Tensor], /) -> None: ...
    def low_rank(
        self,
        out: Tensor,
        base: Tensor,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        ranks: Tensor,
        bounds: Tensor,
        adapters: Tensor,
        /,
    ) -> None: ...
    def integers(
        self, out: Tensor, left: Tensor, right: Tensor | None, scalar: int, operation: str, /
    ) -> None: ...
    def hyper_connection_pre(
        self,
        out: Tensor,
        mixing: Tensor,
        streams: Tensor,
        weight: Tensor,
        scales: Tensor,
        offsets: Tensor,
        norm_epsilon: float,
        epsilon: float,
        iterations: int,
        /,
    ) -> None: ...
    def hyper_connection_post(
        self, out: Tensor, streams: Tensor, x: Tensor, mixing: Tensor, /
    ) -> None: ...
    def dense_attention(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_starts: Tensor,
        scale: float,
        window: int,
        /,
    ) -> None: ...
    def write_dsa_cache(
        self,
        key: Tensor,
        value: Tensor | None,
        key_cache: Tensor,
        value_cache: Tensor | None,
        token_scales: Tensor | None,
        slots: Tensor,
        /,
    ) -> None: ...
    def indexer_topk(
        self,
        chosen: Tensor,
        query: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        token_scales: Tensor | None,
        owners: Tensor,
        lengths: Tensor,
        block_table: Tensor,
        top_k: int,
        /,
    ) -> None: ...
    def dsa_attention(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        rotary_query: Tensor | None,
        key_cache: Tensor,
        value_cache: Tensor | None,
        token_scales: Tensor | None,
        owners: Tensor,
        lengths: Tensor,
        block_table: Tensor,
        chosen: Tensor | None,
        window: int,
        rank: int,
        size: int,
        interleave: int,
        scale: float,
        sinks: Tensor | None,
        /,
    ) -> None: ...
    def compress(
        self,
        out: Tensor,
        key_cache: Tensor,
        owners: Tensor,
        lengths: Tensor,
        block_table: Tensor,
        bias: Tensor,
        /,
    ) -> None: ...
    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        states: Tensor,
        depths: Tensor,
        sources: Tensor,
        targets: Tensor,
        activation: str,
        /,
    ) -> None: ...
    def ssm_scan(
        self,
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decays: Tensor,
        strengths: Tensor | None,
        states: Tensor,
        query_starts: Tensor,
        sources: Tensor,
        targets: Tensor,
        scale: float,
        corrects: bool,
        /,
    ) -> None: ...
    def unpack(self, out: Tensor, weight: list[Tensor], columns: int, first: int, /) -> None: ...
    def gather(self, out: Tensor, ids: Tensor, table: Tensor, /) -> None: ...
    def embedding(
        self,
        out: Tensor,
        ids: Tensor,
        weight: list[Tensor],
        vocabulary: int,
        first: int | None,
        /,
    ) -> None: ...
    def norm(
        self,
        out: Tensor,
        sum: Tensor | None,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        centered: bool,
        /,
    ) -> None: ...
    def activate(self, out: Tensor, x: Tensor, up: Tensor | None, activation: str, /) -> None: ...
    def elementwise(
        self, out: Tensor, left: Tensor, right: Tensor | None, scalar: float, operation: str, /
    ) -> None: ...
    def rotary(
        self, out: Tensor, x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool, /
    ) -> None: ...
    def write_kv_cache(
        self,
        positions: Tensor | None,
        cos_sin: Tensor | None,
        interleaved: bool,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        token_scales: Tensor | None,
        channel_scales: Tensor | None,
        slots: Tensor,
        /,
    ) -> None: ...
    def attention(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        token_scales: Tensor | None,
        channel_scales: Tensor | None,
        query_starts: Tensor,
        seq_lens: Tensor,
        block_table: Tensor,
        scale: float,
        window: int,
        soft_cap: float,
        sinks: Tensor | None,
        alibi_slopes: Tensor | None,
        causal: bool,
        /,
    ) -> None: ...
    def merge_attention(
        self, out: Tensor, log_sum_exp: Tensor | None, results: Tensor, sums: Tensor, /
    ) -> None: ...
    def latent_attention(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        rotary_query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        token_scales: Tensor | None,
        channel_scales: Tensor | None,
        query_starts: Tensor,
        seq_lens: Tensor,
        block_table: Tensor,
        absorb: list[Tensor],
        key_up: list[Tensor],
        value_up: list[Tensor],
        latent: int,
        scale: float,
        expand_from: int,
        causal: bool,
        /,
    ) -> None: ...
    def penalize(
        self, logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor, /
    ) -> None: ...
    def sample(
        self,
        tokens: Tensor,
        logits: Tensor,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        min_p: Tensor,
        seeds: Tensor,
        positions: Tensor,
        /,
    ) -> None: ...

class Runtime(Launcher):
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(self, panels: Tensor, matrix: Tensor, release: bool, /) -> None: ...
    def plan_compression(self, headers: Tensor, matrix: Tensor, /) -> int: ...
    def pack_compressed(
        self, steps: Tensor, headers: Tensor, escapes: Tensor, matrix: Tensor, release: bool, /
    ) -> None: ...

class Program(Launcher):
    def __init__(self, runtime: Runtime, capacity: int, /) -> None: ...
    def __len__(self) -> int: ...
    def run(self, rows: int, begin: int, end: int, /) -> None: ...
