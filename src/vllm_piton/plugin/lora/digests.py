"""Names each request's adapter by its content, so that caches tell two versions of it apart.

vLLM's block hashes and Piton's KV connector know an adapter by `lora_name` and `lora_path`, and the
scheduler counts adapters by `lora_int_id`. New weights in the same folder change none of the three.
Only the worker knows which weights it has read, so the scheduler asks it for their digest.
"""

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

_MAX_KNOWN = 4096


class NamedAdapter(LoRARequest):
    """A client's `LoRARequest`, with `lora_path` and `lora_int_id` taken from the digest."""

    client_id: int = 0
    client_path: str = ""

    @classmethod
    def of(cls, asked: LoRARequest, digest: str) -> "NamedAdapter":
        return cls(
            asked.lora_name,
            slot_key(digest),
            digest,
            client_id=asked.lora_int_id,
            client_path=asked.lora_path,
        )

    @property
    def digest(self) -> str:
        return self.lora_path

    @property
    def adapter_id(self) -> int:
        """The id in vLLM's KV cache events."""
        return self.client_id

    def unnamed(self) -> LoRARequest:
        return LoRARequest(self.lora_name, self.client_id, self.client_path)


def slot_key(digest: str) -> int:
    """A positive integer that stands for the digest wherever adapters are counted."""
    return 1 + int(digest[:15], 16)


def has_adapter_digest(request: Request) -> bool:
    """False while the request waits for its adapter's digest."""
    return request.lora_request is None or isinstance(request.lora_request, NamedAdapter)


def recompute_block_hashes(request: Request) -> None:
    """Computes the request's block hashes anew, after a change to what they cover."""
    request.block_hashes.clear()
    request.update_block_hashes()


class AdapterDigests:
    """The scheduler's side: the digests that it has heard, and the questions for the next step."""

    def __init__(self, always_query: bool) -> None:
        """A digest that was heard earlier saves a request two steps, but may be outdated.

        The runner then skips the request, and it is named again. That is too late where the name
        has already gone to another server, so a scheduler with a KV connector `always_asks`.
        """
        self._always_asks = always_query
        self._known: dict[tuple[int, str], str] = {}
        self._questions: dict[str, LoRARequest] = {}

    def add(self, request: Request) -> None:
        """Names the adapter of a new request, or asks for its digest."""
        if not (asked := request.lora_request):
            return
        digest = self._known.get((asked.lora_int_id, asked.lora_path))
        if digest and not (asked.load_inplace or self._always_asks):
            self.set_digest(request, digest)
        else:
            self._questions[request.request_id] = asked

    def set_digest(self, request: Request, digest: str) -> None:
        asked = request.lora_request
        assert asked
        self._known[asked.lora_int_id, asked.lora_path] = digest
        if len(self._known) > _MAX_KNOWN:
            del self._known[next(iter(self._known))]
        request.lora_request = NamedAdapter.of(asked, digest)
        recompute_block_hashes(request)

    def invalidate(self, request: Request) -> None:
        """Takes an outdated name from a request that holds no blocks."""
        assert isinstance(request.lora_request, NamedAdapter)
        asked = request.lora_request = request.lora_request.unnamed()
        self._known.pop((asked.lora_int_id, asked.lora_path), None)
        self._questions[request.request_id] = asked

    def take_queries(self) -> dict[str, LoRARequest]:
        questions, self._questions = self._questions, {}
        return questions
