"""What `plugin/server/` relies on in vLLM's launcher. See docs/internals/vllm-internals.md."""

import asyncio
import signal
import socket
from contextlib import asynccontextmanager

from fastapi import FastAPI
from vllm.entrypoints.launchers.launcher import serve_http


def test_vllm_has_its_signal_handlers_and_its_server_in_place_before_the_lifespan():
    """So a handler that is added there replaces vLLM's, and can end the server by itself."""
    events = []

    @asynccontextmanager
    async def lifespan(app):
        def stop():
            events.append("signal")
            app.state.server.should_exit = True

        loop = asyncio.get_running_loop()
        assert loop.remove_signal_handler(signal.SIGTERM)
        loop.add_signal_handler(signal.SIGTERM, stop)
        loop.call_later(0.2, signal.raise_signal, signal.SIGTERM)
        yield
        events.append("shutdown")

    async def serve():
        app = FastAPI(lifespan=lifespan)
        app.state.engine_client = None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await (await serve_http(app, listener, port=0, log_config=None))

    asyncio.run(asyncio.wait_for(serve(), 30))
    assert events == ["signal", "shutdown"]
