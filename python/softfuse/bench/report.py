"""Results as a table, as JSON and as a plot."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from softfuse.bench.contenders import PEERS
from softfuse.bench.measure import Result


def title_of(result: Result) -> str:
    threads = {None: "", 1: ", 1 thread"}.get(result.threads, f", {result.threads} threads")
    return f"{result.case.operation}, {result.case.dtype}{threads}"


def table(results: Sequence[Result]) -> Table:
    """For results of one operation, type and thread count."""
    peers = [name for name in PEERS if any(name in result.seconds for result in results)]
    grid = Table("shape", title=title_of(results[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    has_scratch = results[0].scratch_bytes is not None
    for heading in ("µs", "GB/s", "of limit", *peers, *["scratch KiB"] * has_scratch):
        grid.add_column(heading, justify="right")

    def ratios(rows: Sequence[Result]) -> list[str]:
        def mean(name: str, style: str) -> str:
            speedups = [row.speedup_over(name) for row in rows if name in row.seconds]
            return style.format(statistics.geometric_mean(speedups)) if speedups else ""

        return [mean("limit", "{:.1%}"), *(mean(name, "{:.2f}×") for name in peers)]

    for result in results:
        rate = "" if result.case.host_time else f"{result.gigabytes_per_second:,.1f}"
        time = f"{result.seconds['softfuse'] * 1e6:,.1f}"
        scratch = [] if result.scratch_bytes is None else [f"{result.scratch_bytes / 1024:,.0f}"]
        grid.add_row(result.case.label, time, rate, *ratios([result]), *scratch)
    if len(work := [result for result in results if not result.case.host_time]) > 1:
        grid.add_section()
        grid.add_row("geometric mean", "", "", *ratios(work))
    return grid


def exclusions(results: Sequence[Result]) -> list[str]:
    return sorted({f"{name}: {why}" for result in results for name, why in result.excluded.items()})


def to_json(machine: str, results: Sequence[Result]) -> str:
    records = [
        dataclasses.asdict(result.case)
        | {
            "threads": result.threads,
            "seconds": result.seconds,
            "gigabytes_per_second": result.gigabytes_per_second,
            "scratch_bytes": result.scratch_bytes,
            "speedup_over": {
                name: result.speedup_over(name) for name in result.seconds if name != "softfuse"
            },
            "errors": {
                name: error for name, error in result.errors.items() if name in result.seconds
            },
            "excluded": result.excluded,
        }
        for result in results
    ]
    return json.dumps({"machine": machine, "results": records}, indent=1)


def plot(machine: str, groups: Sequence[Sequence[Result]], path: Path) -> None:
    """A panel per group: each contender's share of the limit, by row length."""
    from matplotlib.figure import Figure

    columns = min(len(groups), 2)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(6.5 * columns, 4 * rows), layout="constrained")
    figure.suptitle(machine)
    for index, group in enumerate(groups, 1):
        panel = figure.add_subplot(rows, columns, index, title=title_of(group[0]))
        # Only cases of the largest size make a curve; a few rows measure latency.
        largest = max(result.case.input_bytes for result in group)
        curve = sorted(
            (
                r
                for r in group
                if r.case.dim == -1
                and r.case.width == group[0].case.width
                and 2 * r.case.input_bytes >= largest
                and not (r.case.host_time or r.case.has_options)
            ),
            key=lambda result: result.case.length,
        )
        for colour, name in enumerate(["softfuse", *PEERS]):
            if timed := [result for result in curve if name in result.seconds]:
                shares = [100 * r.seconds["limit"] / r.seconds[name] for r in timed]
                width = 2.5 if name == "softfuse" else 1.2
                panel.plot(
                    [r.case.length for r in timed],
                    shares,
                    ".-",
                    color=f"C{colour}",
                    linewidth=width,
                    label=name,
                )
        panel.set(xscale="log", xlabel="row length", ylabel="% of the memory limit", ylim=(0, None))
        panel.grid(alpha=0.3)
        panel.legend(loc="lower center", ncols=3, fontsize="small")
    figure.savefig(path, dpi=90)
