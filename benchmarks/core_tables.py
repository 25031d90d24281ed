"""Format the results of cores.py, many_cores.py and loading.py, as tables.py does the others."""

from statistics import median

from benchmarks.tables import median_and_range, ratio, table


def curve(results: dict) -> str:
    """Tabulate each step's speed by the number of threads, measured and computed."""
    cores, rows = results["cores"], []
    for title in next(iter(cores["steps"].values())):
        for threads, steps in cores["steps"].items():
            x = steps[title]
            rates = (
                median_and_range([x["tokens"] / s for s in x[n]]) for n in ("one core", "measured")
            )
            speedups = (
                f"{ratio(x['one core'], x[name]):.2f}x" for name in ("measured", "computed")
            )
            error = ratio(x["computed"], x["measured"]) - 1
            read = median_and_range(x["bandwidth"], 1e-9)
            rows.append([title.capitalize(), threads, *rates, *speedups, f"{error:+.1%}", read])
    rates = "Tokens/s on one core", "Tokens/s"
    header = (
        "Step",
        "Threads",
        *rates,
        "Speed-up",
        "Computed speed-up",
        "Error of the computed time",
    )
    return f"{table((*header, 'Read limit, GB/s'), rows)}\n\nThe model is {cores['model']}."


def many_cores(results: dict) -> str:
    """Tabulate the computed steps of models at their published sizes."""
    rows = [
        [
            model,
            title.capitalize(),
            f"{x['computed'] * 1e3:,.2f}",
            f"**{x['efficiency']:.0%}**",
            f"{x['without the host']:.0%}",
            f"{x['longest task']:.2%}, `{x['its kernel']}`",
        ]
        for model, steps in results["many"].items()
        for title, x in steps.items()
    ]
    header = "Model", "Step", "Computed ms", "Share of the limit", "Without Python", "Longest task"
    return table(header, rows)


def loading(results: dict) -> str:
    """Tabulate the time that a billion quantized weights take to load."""
    rows = [
        [
            name,
            *(f"{median(x[threads]):.2f}" for threads in ("one", "all")),
            f"**{ratio(x['one'], x['all']):.2f}x**",
        ]
        for name, x in results["loading"].items()
    ]
    return table(["Checkpoint", "Seconds on one core", "Seconds on all cores", "Speed-up"], rows)
