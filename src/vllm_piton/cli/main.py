import argparse
import json
from collections.abc import Sequence

from vllm_piton.cli.doctor import doctor


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="piton", description="Tools for vLLM's Piton plugin.")
    commands = parser.add_subparsers(dest="command", required=True)
    checkup = commands.add_parser("doctor", help="check this machine and this installation")
    checkup.add_argument(
        "--additional-config", type=_json, default={}, help="settings to check, as for `vllm serve`"
    )
    return doctor(parser.parse_args(arguments).additional_config)
