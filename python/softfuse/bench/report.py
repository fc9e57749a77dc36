"""Results as a table, as JSON and as a plot."""

import dataclasses
import io
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.table import Table

from softfuse.bench.cases import Case
from softfuse.bench.contenders import PEERS
from softfuse.bench.measure import BEST_OF_TORCH, TORCH_PEERS, Result

# How much longer than its rival softfuse may take.
_ROW_SLACK, _PRODUCT_SLACK = 1.05, 1.15


def title_of(result: Result) -> str:
    threads = {None: "", 1: ", 1 thread"}.get(result.threads, f", {result.threads} threads")
    return f"{result.case.operation}, {result.case.dtype}{threads}"


def table(results: Sequence[Result]) -> Table:
    """For results of one operation, type and thread count."""
    peers = [name for name in (*PEERS, BEST_OF_TORCH) if any(name in r.speedups for r in results)]
    grid = Table("shape", title=title_of(results[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    rates = ["GB/s", *["TFLOP/s"] * results[0].case.kind.counts_flops]
    scratch = list(dict.fromkeys(heading for result in results for heading in _scratch(result)))
    for heading in ("µs", *rates, "of limit", *peers, *scratch):
        grid.add_column(heading, justify="right")

    def ratios(rows: Sequence[Result]) -> list[str]:
        def mean(among: Sequence[Result], name: str, style: str) -> str:
            speedups = [row.speedups[name] for row in among if name in row.speedups]
            return style.format(statistics.geometric_mean(speedups)) if speedups else ""

        limited = [row for row in rows if not row.is_bound_by_arithmetic]
        return [mean(limited, "limit", "{:.1%}"), *(mean(rows, name, "{:.2f}×") for name in peers)]

    for result in results:
        case, seconds = result.case, result.seconds["softfuse"]
        cells = _scratch(result)
        if not case.host_time:
            cells["GB/s"] = f"{result.gigabytes_per_second:,.1f}"
            cells["TFLOP/s"] = f"{case.flops / seconds / 1e12:.3g}"
        grid.add_row(
            case.label,
            f"{seconds * 1e6:,.1f}",
            *(cells.get(heading) for heading in rates),
            *ratios([result]),
            *(cells.get(heading) for heading in scratch),
        )
    if len(work := [result for result in results if not result.case.host_time]) > 1:
        grid.add_section()
        grid.add_row("geometric mean", "", *[""] * len(rates), *ratios(work))
    return grid


def _scratch(result: Result) -> dict[str, str]:
    """By heading."""
    sizes = {"scratch": result.scratch_bytes, **result.peer_scratch_bytes}
    cells = {f"{name} KiB": size / 1024 for name, size in sizes.items() if size is not None}
    cells |= {f"{name} MiB": size / 2**20 for name, size in result.peak_bytes.items()}
    return {heading: f"{size:,.0f}" for heading, size in cells.items()}


def laggards(results: Sequence[Result]) -> Iterator[str]:
    """Row operations well behind the faster PyTorch, and products behind the unfused steps."""
    for result in results:
        is_fused, speedups = result.case.kind.is_fused, result.speedups
        rivals = [name for name in (["eager"] if is_fused else TORCH_PEERS) if name in speedups]
        rival = min(rivals, key=speedups.__getitem__, default=None)
        if rival and speedups[rival] * (_PRODUCT_SLACK if is_fused else _ROW_SLACK) < 1:
            yield f"{title_of(result)}, {result.case.label}: {speedups[rival]:.2f}× {rival}"


def to_json(machine: str, results: Sequence[Result]) -> str:
    records = []
    for result in results:
        record: dict[str, Any] = dataclasses.asdict(result) | {
            "gigabytes_per_second": result.gigabytes_per_second,
            "bound_by_arithmetic": result.is_bound_by_arithmetic,
            "speedup_over": result.speedups,
        }
        records.append(record.pop("case") | record)
    return json.dumps({"machine": machine, "results": records}, indent=1)


def plot(machine: str, groups: Sequence[Sequence[Result]], file_format: str) -> bytes:
    """A panel per group."""
    from matplotlib.figure import Figure

    columns = min(len(groups), 2)
    rows = -(-len(groups) // columns)
    figure = Figure(figsize=(6.5 * columns, 4 * rows), layout="constrained")
    figure.suptitle(machine)
    for index, group in enumerate(groups, 1):
        panel = figure.add_subplot(rows, columns, index, title=title_of(group[0]))
        (_draw_speedups if group[0].case.kind.counts_flops else _draw_shares)(panel, group)
    figure.savefig(drawn := io.BytesIO(), format=file_format, dpi=90)
    return drawn.getvalue()


def _draw_shares(panel: Any, group: Sequence[Result]) -> None:
    """Each contender's share of the limit, by row length."""
    first, largest = group[0].case, max(math.prod(result.case.shape) for result in group)

    def is_on_curve(case: Case) -> bool:
        """Only cases of the largest size make a curve; a few rows measure latency."""
        is_alike = (case.dim, case.width, case.layout) == (-1, first.width, first.layout)
        is_plain = not (case.host_time or case.has_options)
        return is_alike and is_plain and 2 * math.prod(case.shape) >= largest

    curve = sorted((r for r in group if is_on_curve(r.case)), key=lambda r: r.case.length)
    for colour, name in enumerate(["softfuse", *PEERS]):
        if timed := [result for result in curve if name in result.seconds]:
            lengths = [r.case.length for r in timed]
            shares = [100 * r.seconds["limit"] / r.seconds[name] for r in timed]
            width = 2.5 if name == "softfuse" else 1.2
            panel.plot(lengths, shares, ".-", color=f"C{colour}", linewidth=width, label=name)
    panel.set(xscale="log", xlabel="row length", ylabel="% of the memory limit", ylim=(0, None))
    panel.grid(alpha=0.3)
    panel.legend(loc="lower center", ncols=3, fontsize="small")


def _draw_speedups(panel: Any, group: Sequence[Result]) -> None:
    """Bars for each case, since layers and heads differ in more than one size."""
    peers = [name for name in PEERS if any(name in result.seconds for result in group)]
    thickness = 0.8 / max(len(peers), 1)
    for place, name in enumerate(peers):
        panel.barh(
            [row + (place + 0.5) * thickness - 0.4 for row in range(len(group))],
            [result.speedups.get(name, 0) for result in group],
            thickness,
            color=f"C{1 + list(PEERS).index(name)}",
            label=name,
        )
    panel.axvline(1, color="C0", label="softfuse")
    panel.set_yticks(range(len(group)), [result.case.label for result in group], fontsize="small")
    panel.set(xlabel="time, as a multiple of softfuse's", ylim=(len(group) - 0.5, -0.5))
    panel.legend(fontsize="small")
