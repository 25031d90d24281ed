"""Keep each benchmark's last results, in build/bench/results.json."""

import json

from benchmarks.engines import BUILD_DIR

RESULTS = BUILD_DIR / "bench/results.json"


def saved_results() -> dict:
    """Return the last results of each benchmark, and under "machines" where each was measured."""
    return {"machines": {}} | (json.loads(RESULTS.read_text()) if RESULTS.exists() else {})


def save(benchmark: str, figures: dict, machine: str) -> None:
    """Replace one benchmark's results."""
    results = saved_results() | {benchmark: figures}
    results["machines"][benchmark] = machine
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))
