"""`piton proxy`: its flags, and the call that runs it."""

import argparse
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit


def _url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        is_plain = not (parts.query or parts.fragment or parts.username) and parts.port != 0
        if parts.scheme in ("http", "https") and parts.hostname and is_plain:
            return text.rstrip("/").removesuffix("/v1")
    raise argparse.ArgumentTypeError(f"not a server's address, such as http://HOST:PORT: {text!r}")


def _port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 65535:
        raise argparse.ArgumentTypeError(f"not a port: {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `piton proxy` to its parser."""
    url_list: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _url, "metavar": "URL"}
    parser.add_argument("--prefill", default=[], help="the prefill servers", **url_list)
    parser.add_argument("--decode", required=True, help="the decode servers", **url_list)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=_port, default=8000)


def run(args: argparse.Namespace) -> int:
    """Run the proxy until it is told to stop. Raises StartupError if it cannot start."""
    from vllm_piton.proxy.app import serve

    serve(args.prefill, args.decode, args.host, args.port)
    return 0
