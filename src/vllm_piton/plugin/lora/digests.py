"""Identifies a LoRA adapter by a digest of its weights, so that KV caches tell its versions apart.

vLLM's block hashes and Piton's KV connector know an adapter by `lora_name` and `lora_path`, and the
scheduler counts adapters by `lora_int_id`. New weights in the same folder change none of the three.
Only the worker knows which weights it has read, so the scheduler queries it for their digest.
"""

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from vllm_piton.plugin.compat.block_hashes import recompute_block_hashes

_MAX_CACHED_DIGESTS = 4096


class DigestLoRARequest(LoRARequest):
    """A client's `LoRARequest`, with `lora_path` and `lora_int_id` derived from the digest."""

    client_id: int = 0
    client_path: str = ""

    @classmethod
    def of(cls, lora_request: LoRARequest, digest: str) -> "DigestLoRARequest":
        """Wrap a client's request for the adapter whose weights have `digest`."""
        return cls(
            lora_request.lora_name,
            int_id_of(digest),
            digest,
            client_id=lora_request.lora_int_id,
            client_path=lora_request.lora_path,
        )

    @property
    def digest(self) -> str:
        """The digest of the adapter's weights, in hexadecimal."""
        return self.lora_path

    @property
    def adapter_id(self) -> int:
        """The client's adapter id, which vLLM's KV cache events report."""
        return self.client_id

    def original(self) -> LoRARequest:
        """Return the request with the client's id and path."""
        return LoRARequest(self.lora_name, self.client_id, self.client_path)


def int_id_of(digest: str) -> int:
    """Return the positive `lora_int_id` that stands for a digest where vLLM counts adapters."""
    return 1 + int(digest[:15], 16)


def has_adapter_digest(request: Request) -> bool:
    """Return False while a request waits for its adapter's digest, and True without an adapter."""
    return request.lora_request is None or isinstance(request.lora_request, DigestLoRARequest)


class AdapterDigests:
    """The scheduler's cache of adapter digests, and its digest queries for the next step."""

    def __init__(self, always_query: bool) -> None:
        """With `always_query`, no cached digest is used.

        A cached digest saves a request two steps, but may be stale. The model runner then skips the
        request, and the digest is queried again. That is too late if the digest has already gone to
        another server, so a scheduler with a KV connector always queries.
        """
        self._always_query = always_query
        self._cached: dict[tuple[int, str], str] = {}
        self._queries: dict[str, LoRARequest] = {}

    def add(self, request: Request) -> None:
        """Give a new request its adapter's cached digest, or queue a query for the digest."""
        if not (lora_request := request.lora_request):
            return
        digest = self._cached.get((lora_request.lora_int_id, lora_request.lora_path))
        if digest and not (lora_request.load_inplace or self._always_query):
            self.set_digest(request, digest)
        else:
            self._queries[request.request_id] = lora_request

    def set_digest(self, request: Request, digest: str) -> None:
        """Identify a request's adapter by `digest`, and recompute the request's block hashes."""
        lora_request = request.lora_request
        assert lora_request
        self._cached[lora_request.lora_int_id, lora_request.lora_path] = digest
        if len(self._cached) > _MAX_CACHED_DIGESTS:
            del self._cached[next(iter(self._cached))]
        request.lora_request = DigestLoRARequest.of(lora_request, digest)
        recompute_block_hashes(request)

    def invalidate(self, request: Request) -> None:
        """Drop the stale digest of a request that holds no blocks, and queue a new query."""
        assert isinstance(request.lora_request, DigestLoRARequest)
        lora_request = request.lora_request = request.lora_request.original()
        self._cached.pop((lora_request.lora_int_id, lora_request.lora_path), None)
        self._queries[request.request_id] = lora_request

    def take_queries(self) -> dict[str, LoRARequest]:
        """Return the queued digest queries by request id, and clear the queue."""
        queries, self._queries = self._queries, {}
        return queries
