"""`piton cache`: lists and clears the weight cache."""

import argparse
import sys
from datetime import datetime

from vllm_piton.kv_cache.budget import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `piton cache`."""
    parser.add_argument(
        "action", nargs="?", choices=("list", "clear"), default="list", help="default: list"
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="only the entries of these models, or with these IDs (default: all entries)",
    )


def run(args: argparse.Namespace) -> int:
    """Run `piton cache`, and return its exit status."""
    from vllm_piton.plugin.loader.weight_cache.listing import list_entries
    from vllm_piton.plugin.loader.weight_cache.location import cache_folder

    folder = cache_folder()
    try:
        entries = list_entries(folder)
        if unknown := [name for name in args.names if not any(x.is_named(name) for x in entries)]:
            print(f"{folder.path} has no entry of {unknown[0]!r}.", file=sys.stderr)
            return 1
        entries = [x for x in entries if not args.names or any(map(x.is_named, args.names))]
        if args.action == "clear" and not args.names:
            folder.clear()
        elif args.action == "clear":
            for entry in entries:
                folder.remove(entry.file.path)
    except OSError as error:
        print(f"Piton cannot use the weight cache: {error}.", file=sys.stderr)
        return 1

    size = format_bytes(sum(entry.file.size for entry in entries))
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    if args.action == "clear":
        print(f"Removed {count} ({size}) from {folder.path}.")
        return 0
    for entry in entries:
        file = entry.file
        used = f"{datetime.fromtimestamp(file.last_used):%Y-%m-%d %H:%M}"
        columns = (
            entry.id,
            f"{format_bytes(file.size):>10}",
            f"{'in use' if file.is_in_use else used:16}",
        )
        print(*columns, entry.description, sep="  ")
    print(f"{count} ({size}) in {folder.path}")
    return 0
