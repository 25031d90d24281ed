"""Try each architecture that has no result yet, and rewrite docs/reference/models.md."""

import argparse
import json
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tests.conftest  # noqa: F401  # It sets vLLM's variables.
from tests.conformance.configs import architectures
from tests.conformance.trial import AGREES, WRONG, Result, try_and_save
from tests.support.cluster import clean_processes

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "build/conformance", ROOT / "docs/reference/models.md"
TIMEOUT_SECONDS, MIN_AGREEING, MIN_AGREEING_WITH_DYNAMIC_ROPE = 600, 90, 50


def result_of(context, name):
    """Return the saved result for the architecture `name`, running its trial if there is none."""
    file = RESULTS / f"{name}.json"
    if not file.exists():
        (process := context.Process(target=try_and_save, args=(name, file))).start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
    crashed = Result(WRONG, "Its process ended or hung")
    result = Result(*json.loads(file.read_text())) if file.exists() else crashed
    print(f"{name}: {result.verdict}. {result.remark}", flush=True)
    return result


def table(results):
    """Return the Markdown for docs/reference/models.md."""
    counts = Counter(result.verdict for result in results.values())
    agreeing = (f"`{name}`" for name, result in results.items() if result.verdict == AGREES)
    lines = [
        f"**{counts[AGREES]} of {len(results)} agree:** {', '.join(agreeing)}.",
        "",
        "| Architecture | Result | Reason |",
        "|---|---|---|",
    ]
    for name, (verdict, remark) in sorted(
        results.items(), key=lambda item: item[1].verdict, reverse=True
    ):
        if verdict != AGREES:
            lines.append(f"| `{name}` | {verdict} | {remark.replace('|', '/')} |")
    return "\n".join(lines)


def main():
    """Run the trials, rewrite the page if they cover all, and return whether the run has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("again", nargs="*", help="architectures to try alone, or 'all' afresh")
    again, names = parser.parse_args().again, list(architectures())
    if unknown := set(again) - {"all", *names}:
        parser.error(f"vLLM and transformers do not both know {', '.join(unknown)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    is_subset = bool(again) and "all" not in again
    names = again if is_subset else names
    for name in names if again else ():
        (RESULTS / f"{name}.json").unlink(missing_ok=True)

    with (
        clean_processes() as context,
        ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool,
    ):
        results = dict(
            zip(names, pool.map(lambda name: result_of(context, name), names), strict=True)
        )
    if is_subset:
        return any(result.verdict == WRONG for result in results.values())
    marked = re.compile(r"(?<=<!-- conformance -->\n).*(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: f"{table(results)}\n", PAGE.read_text()))
    print(dict(counts := Counter(result.verdict for result in results.values())))
    dynamic = sum(f"With dynamic RoPE: {AGREES}" in result.remark for result in results.values())
    print(f"With dynamic RoPE, {dynamic} agree.")
    too_few = counts[AGREES] < MIN_AGREEING or dynamic < MIN_AGREEING_WITH_DYNAMIC_ROPE
    return bool(counts[WRONG]) or too_few


if __name__ == "__main__":
    sys.exit(main())
