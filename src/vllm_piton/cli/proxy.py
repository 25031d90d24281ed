"""`piton proxy`: its flags, and the call that runs it."""

import argparse
from pathlib import Path
from typing import Any

import shtab

from vllm_piton.cli.numbers import number
from vllm_piton.errors import StartupError
from vllm_piton.proxy.settings import MIB, ProxySettings, parse_server_url


def _url(text: str) -> str:
    try:
        return parse_server_url(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _route(text: str) -> str:
    if not text.startswith("/") or set(text) & set("*?# "):
        raise argparse.ArgumentTypeError(f"not a path, such as /reset_prefix_cache: {text!r}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `piton proxy` to its parser."""
    defaults = ProxySettings()
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    mebibytes: dict[str, Any] = {"type": number(int, "1 or more", 1), "metavar": "MIB"}
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            type=_url,
            metavar="URL",
            help=f"the {role} servers. dns+http://NAME:PORT stands for every address of NAME",
            **several,
        )
    parser.add_argument(
        "--servers-file",
        type=Path,
        metavar="PATH",
        help='a watched JSON file with more servers: {"prefill": [URL, ...], "decode": [URL, ...]}',
    ).complete = shtab.FILE  # type: ignore[attr-defined]
    parser.add_argument("--host", default=defaults.host, help="default: %(default)s")
    parser.add_argument(
        "--port",
        type=number(int, "a port", 1, 65535),
        default=defaults.port,
        help="default: %(default)s",
    )
    parser.add_argument(
        "--shutdown-timeout",
        type=number(float, "0 or more seconds", 0),
        default=defaults.shutdown_timeout,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--frozen-timeout",
        type=number(float, "5 or more seconds", 5),
        default=defaults.frozen_timeout,
        metavar="SECONDS",
        help="how long requests wait on a silent or frozen server (default: %(default)s)",
    )
    parser.add_argument(
        "--max-retries",
        type=number(int, "0 or more", 0),
        default=defaults.max_retries,
        metavar="N",
        help="how often a request that has not begun is tried again (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-route",
        type=_route,
        metavar="PATH",
        help="administrative routes, or routes of a vLLM plugin, that clients may call",
        **several,
    )
    parser.add_argument(
        "--max-body-size",
        default=defaults.max_body_bytes // MIB,
        help="the largest request body (default: %(default)s)",
        **mebibytes,
    )
    parser.add_argument(
        "--max-open-bodies",
        default=defaults.max_open_body_bytes // MIB,
        help="the most that all request bodies in memory may add up to (default: %(default)s)",
        **mebibytes,
    )
    parser.add_argument(
        "--no-prefix-affinity",
        action="store_true",
        help="pick prefill servers by their load alone, whatever prompts they have seen",
    )


def run(args: argparse.Namespace) -> int:
    """Run the proxy until it is told to stop. Raises StartupError if it cannot start."""
    if not args.decode and not args.servers_file:
        raise StartupError("The proxy needs decode servers. Give --decode URL or --servers-file.")
    if args.max_body_size > args.max_open_bodies:
        raise StartupError(
            f"--max-body-size {args.max_body_size} is more than --max-open-bodies "
            f"{args.max_open_bodies}, so such a body could never pass. Change one of them."
        )
    # Imported late, so that `--help` does not wait for aiohttp.
    from vllm_piton.proxy.process import serve

    serve(
        ProxySettings(
            prefill=tuple(args.prefill),
            decode=tuple(args.decode),
            servers_file=args.servers_file,
            host=args.host,
            port=args.port,
            shutdown_timeout=args.shutdown_timeout,
            frozen_timeout=args.frozen_timeout,
            max_retries=args.max_retries,
            allowed_routes=frozenset(args.allow_route),
            max_body_bytes=args.max_body_size * MIB,
            max_open_body_bytes=args.max_open_bodies * MIB,
            prefix_affinity=not args.no_prefix_affinity,
        )
    )
    return 0
