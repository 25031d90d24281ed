"""Extends the servers' `--api-key` to the routes that vLLM leaves open, such as `/invocations`."""

from aiohttp import web

from vllm_piton.proxy.apis import RequestError
from vllm_piton.proxy.fleet import Fleet
from vllm_piton.proxy.servers import ServerLostError, State

# vLLM itself checks the key on these.
GUARDED_PREFIXES = "/v1", "/v2", "/inference", "/cohere"


async def check_api_key(fleet: Fleet, request: web.Request) -> None:
    """Raise RequestError unless a decode server checks the request's key, or has accepted it."""
    # A browser's preflight has no key, and runs no route.
    if request.path.startswith(GUARDED_PREFIXES) or request.method == "OPTIONS":
        return
    headers = [("Authorization", key) for key in request.headers.getall("Authorization", ())]
    servers = sorted(fleet.decode.servers, key=lambda x: (x.state is not State.UP, x.open_requests))
    for server in servers[: fleet.settings.max_retries + 1]:
        target = server.target("/v1/models")
        target.update(headers=headers, allow_redirects=False)
        try:
            async with server.guard(), server.session.get(**target) as response:
                await response.read()
        except ServerLostError:
            continue
        if response.status == 200:
            return
        if response.status in (401, 403):
            raise RequestError(response.status, "The API key is missing or wrong.")
    raise RequestError(503, "No decode server is up to check the API key.")
