"""Turns a client's request into one for a prefill server and one for a decode server."""

import re
import secrets
from typing import NamedTuple

from vllm_piton.proxy.apis import Api, RequestError
from vllm_piton.proxy.bodies import Parts
from vllm_piton.proxy.json_fields import JsonFields, find_fields

_PARAMS = "kv_transfer_params"
_DECODE_ONLY = "min_tokens", "max_completion_tokens", "stream_options"
# The tools that a vLLM server runs itself, with a new prompt after each call.
_SERVER_TOOL = re.compile(rb'"type"\s*:\s*"(?:web_search\w*|code_interpreter|container|mcp)"')
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{4})[0-9a-f]{32}")


def server_tag_in(response_id: str) -> str:
    """Return the tag of the decode server that made a response, or "" if its id has none."""
    return match[1] if (match := _RESPONSE_ID.fullmatch(response_id)) else ""


async def without_transfer_params(fields: JsonFields) -> Parts:
    """Return a body without `kv_transfer_params`. Raises RequestError for nested ones."""
    nested = fields
    # `/inference/v1/generate` takes vLLM's whole `SamplingParams`.
    for name in ("sampling_params", "extra_args"):
        span = nested.spans.get(name)
        if not span or not nested.content.startswith(b"{", span.start):
            break
        nested = await find_fields(nested.content[span.start : span.stop])
        if _PARAMS in nested.spans:
            raise RequestError(400, f"The proxy does not pass {_PARAMS} in {name}.")
    return fields.edited({}, [_PARAMS])


class Generation(NamedTuple):
    """A request on a route that P/D serves. Any `kv_transfer_params` of the client's is dropped."""

    api: Api
    fields: JsonFields

    @property
    def previous_response_id(self) -> str:
        """The stored response that this request continues, or ""."""
        value = self.fields.get("previous_response_id") if self.api is Api.RESPONSES else None
        return value if isinstance(value, str) else ""

    @property
    def is_background(self) -> bool:
        """True if the server goes on with the request after its client has gone."""
        return self.api is Api.RESPONSES and bool(self.fields.get("background"))

    def benefits_from_prefill(self) -> bool:
        """Return whether a prefill server can save the decode server work on this request.

        Prompt logprobs come only from computing the prompt. Beam search and the server's own tools
        make further requests. Only the decode server has a stored response. A prompt that is cut
        to fit beside its output would be cut elsewhere for the prefill's one token.
        """
        get = self.fields.get
        if self.api is Api.RESPONSES:
            is_stateful = self.previous_response_id or self.is_background
            runs_tools = self.fields.contains("tools", _SERVER_TOOL)
            return not (is_stateful or runs_tools or get("truncation") == "auto")
        has_logprobs = get("logprobs") is not None and get("logprobs") is not False
        needs_prompt = get("prompt_logprobs") is not None or (get("echo") and has_logprobs)
        return not (needs_prompt or get("use_beam_search") or get("truncate_prompt_tokens") == -1)

    def for_decode_alone(self, server_tag: str) -> Parts:
        """Return the body for a decode server that computes the prompt itself."""
        return self.fields.edited(self._response_id(server_tag), [_PARAMS])

    def split(self, engine_token: str, server_tag: str) -> tuple[Parts, Parts]:
        """Return the bodies for the prefill and the decode server, joined by a new `transfer_id`.

        `engine_token` is the `engine_id` that the prefill server gave on `/query`.
        """
        transfer = {"transfer_id": secrets.token_hex(16)}
        prefill: dict[str, object] = {
            "stream": False,
            _PARAMS: transfer | {"do_remote_decode": True},
        }
        if self.api is Api.RESPONSES:
            prefill |= {"max_output_tokens": 1, "store": False}
        else:
            prefill |= {"max_tokens": 1}
        decode = {_PARAMS: transfer | {"do_remote_prefill": True, "remote_engine_id": engine_token}}
        return (
            self.fields.edited(prefill, _DECODE_ONLY),
            self.fields.edited(decode | self._response_id(server_tag)),
        )

    def _response_id(self, server_tag: str) -> dict[str, str]:
        """Name a response after its server, so that any proxy finds it again without a table."""
        if self.api is not Api.RESPONSES or "request_id" in self.fields.spans:
            return {}
        return {"request_id": f"resp_{server_tag}{secrets.token_hex(16)}"}
