"""Parses the command line of `piton`, and runs its subcommand."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

import shtab

from vllm_piton.cli import cache, proxy
from vllm_piton.cli.numbers import number, positive
from vllm_piton.cli.version import version_line
from vllm_piton.devices.openmp import restore_affinity
from vllm_piton.errors import StartupError


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of `piton` and its subcommands."""
    parser = argparse.ArgumentParser(prog="piton", description="Tools for vLLM's Piton plugin.")
    parser.add_argument("--version", action="version", version=version_line())
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check this machine and this installation")
    doctor.add_argument(
        "--additional-config", type=_json, default={}, help="settings to check, as for `vllm serve`"
    )
    doctor.add_argument(
        "--selftest",
        action="store_true",
        help="also check each operator, graphs and tiny models on the device, and time a step",
    )
    doctor.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=positive,
        default=1,
        metavar="N",
        help="with --selftest, also check the collectives between N ranks",
    )
    check = commands.add_parser(
        "check",
        help="tell whether a model will run, on which kernels and in how much memory",
        epilog="Other flags are those of `vllm serve`. No weights are downloaded or read.",
        allow_abbrev=False,
    )
    check.add_argument("model")
    check.add_argument("--chip", help="ask about this Ascend chip, which need not be present")
    check.add_argument(
        "--memory",
        type=positive,
        metavar="GIB",
        help="the free memory of each card, or of the host",
    )
    explain = commands.add_parser(
        "explain",
        help="print a model's captured graphs, with the time of each kernel here or on N cores",
        epilog="Other flags go to vLLM's engine.",
        allow_abbrev=False,
    )
    explain.add_argument("model")
    explain.add_argument(
        "--context",
        type=positive,
        default=512,
        help="context length, in tokens, to time a step at (default: 512)",
    )
    explain.add_argument(
        "--cores",
        type=number(int, "a number from 1 to 1024", 1, 1024),
        metavar="N",
        help="compute each kernel's time on N cores instead, from traces on one",
    )
    explain.add_argument(
        "--bandwidth",
        type=number(float, "from 1 to 100,000 GB/s", 1, 100_000),
        metavar="GB_PER_S",
        help="with --cores, that machine's memory bandwidth (default: 4 a core, and at least 50)",
    )
    explain.add_argument(
        "--requests",
        type=positive,
        metavar="N",
        help="with --cores, the requests in the decode step (default: 1)",
    )
    summary = "route requests to replicas, or to prefill and decode servers"
    proxy.add_arguments(commands.add_parser("proxy", help=summary))
    summary = "list or clear the packed-weight cache"
    cache.add_arguments(commands.add_parser("cache", help=summary))
    completion = commands.add_parser("completion", help="print a shell's completion script")
    completion.add_argument("shell", choices=shtab.SUPPORTED_SHELLS)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `piton` with `arguments`, or with `sys.argv`, and return its exit status."""
    parser = make_parser()
    args, vllm_flags = parser.parse_known_args(arguments)
    if args.command == "completion":
        print(shtab.complete(parser, parser.parse_args(arguments).shell))
        return 0
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # Without CANN, torch_npu's hook would end `import torch` before Piton could say why.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    restore_affinity()
    # Imported late, so that `--help` does not wait for torch.
    if args.command == "doctor":
        args = parser.parse_args(arguments)
        if args.tensor_parallel_size > 1 and not args.selftest:
            parser.error("--tensor-parallel-size needs --selftest")
        from vllm_piton.cli.doctor import doctor

        return doctor(args.additional_config, args.selftest, args.tensor_parallel_size)

    try:
        if args.command == "check":
            from vllm_piton.cli.check import check

            return check(args.model, vllm_flags, args.chip, args.memory)
        if args.command == "cache":
            return cache.run(parser.parse_args(arguments))
        if args.command == "proxy":
            return proxy.run(parser.parse_args(arguments))
        if (args.bandwidth or args.requests) and not args.cores:
            parser.error("--bandwidth and --requests need --cores")
        from vllm_piton.plugin.tools.explain import explain
        from vllm_piton.scaling.model import Machine

        bandwidth = args.bandwidth and args.bandwidth * 1e9
        machine = Machine.with_cores(args.cores, bandwidth) if args.cores else None
        print(explain(args.model, vllm_flags, args.context, machine, args.requests or 1))
    except StartupError as error:
        print(f"Piton cannot start: {error}", file=sys.stderr)
        return 1
    return 0
