"""The record of measurements, and the tables and the charts that are made from it.

`python -m benchmarks.report` rewrites each table between `<!-- record: NAME -->` and `<!-- end -->`
in PAGES, and draws the charts, which needs the `benchmarks` extra.
"""

import argparse
import dataclasses
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import driver
from benchmarks.cases import GROUPS, contention
from benchmarks.driver import FORWARD, OURS, PASSES

_ROOT = Path(__file__).resolve().parents[1]
RECORD = _ROOT / "benchmarks/record.json"
PAGES = (_ROOT / "README.md", _ROOT / "docs/reference/benchmarks.md")
CHART = _ROOT / "docs/reference/speed.svg"
SWEEP_CHART = _ROOT / "docs/reference/sweep.svg"
NOT_MEASURED = "Not measured yet."

_PEERS = {"cudnn": "cuDNN", "fa3": "FA3", "tokamax": "tokamax", "xla": "XLA"}
# Charts have no background. These colours have a contrast of over 4 with both white and black.
_GREY, _BLUE, _RED = "#777777", "#2b7bd6", "#d9480f"
_CHART_STYLE = {"svg.hashsalt": "speed", "svg.fonttype": "none", "text.color": _GREY}
_SVG_OPTIONS = {"transparent": True, "metadata": {"Date": None, "Creator": None}}

Entry = dict[str, Any]  # what `stored` gives, with "card", "commit" and "versions"
Record = dict[str, Entry]
Rows = Iterator[list[str]]  # the first holds the headings


def key(case: str, which_pass: str = FORWARD, portable: bool = False) -> str:
    return f"{case} {which_pass}" + (" portable" if portable else "")


def stored(entry: driver.Entry) -> Entry:
    return {
        "ms": {name: taken.ms for name, taken in entry.times.items()},
        "figures": entry.figures,
        "status": {name: status for name, status in entry.status.items() if status != "ok"},
        "rounds": entry.rounds,
    }


def read(path: Path = RECORD) -> Record:
    return json.loads(path.read_text(encoding="utf-8"))


def write(path: Path, record: Record) -> None:
    """An entry is one line, so that a diff shows which cases ran."""
    short = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = (f"{json.dumps(name)}: {json.dumps(short[name])}" for name in sorted(short))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _number(value: float | None) -> str:
    """Three significant digits, or all of a larger whole number."""
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _times(entry: Entry, *names: str, per_ms: float = 1) -> Iterator[str]:
    """A name stands for the fastest of its forms. A star marks a wrong result."""
    for name in names:
        forms = [(ms, x) for x, ms in entry["ms"].items() if x.split("/")[0] == name]
        ms, form = min(forms, default=(None, name))
        status = entry["status"].get(form)
        star = "\\*" if status == "wrong" else ""
        yield (
            status if status in ("failed", "out of memory") else _number(ms and per_ms * ms) + star
        )


def _right_times(entry: Entry, *names: str) -> Iterator[str]:
    """A name stands for the fastest of its right forms, or for why it has none."""
    for name in names:
        faults = {x: why for x, why in entry["status"].items() if x.split("/")[0] == name}
        right = [ms for x, ms in entry["ms"].items() if x.split("/")[0] == name and x not in faults]
        yield _number(min(right)) if right else ", ".join(dict.fromkeys(faults.values()))


def _figure(entry: Entry, name: str, style: str = "{:.2f}") -> str:
    return style.format(entry["figures"][name]) if name in entry["figures"] else ""


def _ratio(entry: Entry, style: str = "**{:.2f}**") -> str:
    """A peer that gave a wrong result counts here, so that its fault is not our gain."""
    if "ratio" not in entry["figures"]:
        return ""
    ms, status = entry["ms"], entry["status"]
    to_wrong = [ms[name] / ms[OURS] for name in ms if status.get(name) == "wrong"]
    return style.format(min([entry["figures"]["ratio"], *to_wrong]))


def _describe(case: Any, *sizes: str) -> list[str]:
    """The name, the sizes, and any other field that is not at its default."""
    options = []
    for field in dataclasses.fields(case):
        value = getattr(case, field.name)
        hidden = ("name", "targets", "baseline", "runs_peers", "reports_wall_time", *sizes)
        if field.name not in hidden and value != field.default:
            if field.name == "lengths":
                value = (
                    value[0] if len({*value}) == 1 else f"{value[0]}, {value[1]}, ... {value[-1]}"
                )
            options.append(f"`{field.name}={value}`")
    return [case.name, ", ".join(str(getattr(case, size)) for size in sizes), ", ".join(options)]


def _shape(case: Any) -> str:
    sizes = case.batch, case.tokens, case.key_tokens, case.heads, case.kv_heads, case.head_dim
    return ", ".join(map(str, sizes))


class Tables:
    """Each public method is a table. It leaves out the cases that the record lacks."""

    _SIZES = ("batch", "tokens", "heads", "kv_heads", "head_dim")

    def __init__(self, record: Record) -> None:
        self._record = record
        self.origins: dict[tuple[Any, ...], dict[str, None]] = {}  # of the cases used so far

    def _cases(
        self, group: str, wanted: Callable[[Any], Any] = bool, portable: bool = False
    ) -> Iterator[tuple[Any, ...]]:
        """Each case, followed by the entry of each of its passes."""
        for case in filter(wanted, GROUPS[group].values()):
            entries = [self._record.get(key(case.name, each, portable)) for each in case.passes]
            if all(entries):
                for entry in entries:
                    origin = tuple(entry[x] for x in ("card", "commit", "rounds", "versions"))
                    self.origins.setdefault(origin, {})[case.name] = None
                yield case, *entries

    def _passes(self, group: str) -> Iterator[tuple[Any, str, Entry]]:
        for case, *entries in self._cases(group):
            for which_pass, entry in zip(case.passes, entries, strict=True):
                yield case, which_pass, entry

    def _sweep(self) -> list[tuple[float, str, Any, Entry]]:
        """From the worst ratio up. Ours rates 0 if it is not right, and nothing with no peer."""
        rated = (
            (0.0 if OURS in entry["status"] else entry["figures"].get("ratio"), title, case, entry)
            for case, title, entry in self._passes("sweep")
        )
        return sorted((x for x in rated if x[0] is not None), key=lambda x: x[0])

    def _peers(self, group: str, *usual: str) -> dict[str, str]:
        """Those with a column: any that was timed has one, since it counts for the ratio."""
        entries = (self._record.get(key(x, each), {}) for x in GROUPS[group] for each in PASSES)
        timed = {name.split("/")[0] for entry in entries for name in entry.get("ms", ())}
        return {name: title for name, title in _PEERS.items() if name in {*usual, *timed}}

    def headline(self) -> Rows:
        titles = {
            "llama-512": "Causal, 512 tokens",
            "llama-2k": "Causal, 2k tokens",
            "llama-8k": "Causal, 8k tokens",
            "llama-32k": "Causal, 32k tokens",
            "d64-4k": "Causal, 4k tokens, head size 64",
            "drop-llama-8k": "Causal, 8k tokens, dropout",
            "bias-2k": "A learned bias, 2k tokens",
        }
        yield ["Case", "Forward", "Forward + backward"]
        for case, *entries in self._cases("training", lambda case: case.name in titles):
            yield [titles[case.name], *(_ratio(entry, "{:.2f}x") for entry in entries)]

        def span(group: str, wanted: Callable[[Any], Any], which_pass: int = 0) -> str:
            ratios = [_ratio(x[which_pass], "{:.2f}x") for _, *x in self._cases(group, wanted)]
            ratios = sorted(filter(None, ratios), key=lambda text: float(text[:-1]))
            return " to ".join(dict.fromkeys(ratios[:1] + ratios[-1:]))

        masks = (
            span("patterns", lambda case: case.targets[0] and not case.baseline, i) for i in (0, 1)
        )
        yield ["Seven masks as a `mask_mod`", *masks]
        yield ["Decoding one token, over all cases", span("decoding", lambda x: x.tokens == 1), ""]
        for title, prefix in (("A training step of a 1B Llama", ""), ("With dropout", "drop-")):
            names = (f"{prefix}llama-1b", f"{prefix}d128-1b")
            yield [title, "", span("model", lambda case, names=names: case.name in names)]

    def training(self) -> Rows:
        peers = self._peers("training", "cudnn", "fa3")
        each_pass = [x for title in PASSES for x in (title.capitalize(), *peers.values(), "Ratio")]
        yield ["Case", "B, T = S, N, K, D", "Options", *each_pass]
        for case, *entries in self._cases("training", lambda case: not case.baseline):
            cells = (x for e in entries for x in (*_times(e, OURS, *peers), _ratio(e)))
            yield [*_describe(case, *self._SIZES), *cells]

    def wall(self) -> Rows:
        yield ["Case", "Pass", "Ours, TFLOP/s", "Ours, wall", "cuDNN, wall", "FA3, wall"]
        for case, *entries in self._cases("training", lambda case: case.reports_wall_time):
            for title, entry in zip(PASSES, entries, strict=True):
                walls = (_figure(entry, f"{name} wall") for name in (OURS, "cudnn", "fa3"))
                yield [case.name, title, _figure(entry, "TFLOP/s", "{:.0f}"), *walls]

    def options(self) -> Rows:
        yield ["Case", "B, T = S, N, K, D", "Options", "Baseline", *map(str.capitalize, PASSES)]
        for case, *entries in self._cases("training", lambda case: case.baseline):
            shares = (_figure(entry, "ratio", "{:.0%}") for entry in entries)
            yield [*_describe(case, *self._SIZES), case.baseline.name, *shares]

    def shapes(self) -> Rows:
        peers = self._peers("shapes", "cudnn", "tokamax", "xla")
        yield ["Case", "Pass", "Ours", *peers.values(), "Ratio", "TFLOP/s", "Target"]
        for case, title, entry in self._passes("shapes"):
            figures = _figure(entry, "ratio", "**{:.2f}**"), _figure(entry, "TFLOP/s", "{:.0f}")
            target = case.targets[PASSES.index(title)]
            target = f"{target} TFLOP/s" if isinstance(target, int) else f"{target:.2f}"
            yield [case.name, title, *_right_times(entry, OURS, *peers), *figures, target]

    def sweep(self) -> Rows:
        yield ["Pass", "Shapes", "We lead on", "Median ratio", "Worst ratio"]
        for title in PASSES:
            if ratios := [ratio for ratio, each, *_ in self._sweep() if each == title]:
                lead = sum(ratio > 1 for ratio in ratios) / len(ratios)
                middle, worst = statistics.median(ratios), min(ratios)
                yield [title, str(len(ratios)), f"{lead:.1%}", f"{middle:.2f}", f"{worst:.2f}"]

    def sweep_losses(self) -> Rows:
        peers = self._peers("sweep", "cudnn", "xla")
        yield ["Seed", "B, T, S, N, K, D", "Causal", "Pass", "Ours", *peers.values(), "Ratio"]
        for ratio, title, case, entry in self._sweep():
            if ratio <= 1:
                cells = [case.name.partition("-")[0], _shape(case), "Yes" * case.is_causal, title]
                yield [*cells, *_right_times(entry, OURS, *peers), f"{ratio:.2f}"]

    def plain(self) -> Rows:
        yield ["Case", "Pass", "Ours", "XLA", "Times as long", "Ours, wall", "XLA, wall"]
        for case, title, entry in self._passes("plain"):
            cells = [*_right_times(entry, OURS, "xla"), _figure(entry, "slowdown", "**{:.2f}**")]
            yield [case.name, title, *cells, *(_figure(entry, f"{x} wall") for x in (OURS, "xla"))]

    def jvp(self) -> Rows:
        yield ["Case", "B, T, S, N, K, D", "`jax.jvp`", "Forward", "Times as long"]
        for case, entry in self._cases("jvp"):
            times = _right_times(entry, OURS, driver.BASELINE)
            yield [case.name, _shape(case), *times, _figure(entry, "slowdown", "**{:.2f}**")]

    def float8(self) -> Rows:
        yield ["Case", "B, T, S, N, K, D", "Ours", "TFLOP/s", "cuDNN", "Ratio", "Our bf16", "Gain"]
        for case, entry in self._cases("float8"):
            ours, cudnn, wide = _right_times(entry, OURS, "cudnn", "bfloat16")
            rate, ratio = _figure(entry, "TFLOP/s", "{:.0f}"), _figure(entry, "ratio", "**{:.2f}**")
            gain = _figure(entry, "gain", "{:.2f}")
            yield [case.name, _shape(case), ours, rate, cudnn, ratio, wide, gain]

    def patterns(self) -> Rows:
        each_pass = [x for title in PASSES for x in (title.capitalize(), "Flex", "Ratio")]
        yield ["Case", "B, T = S, N, K, D", "Tiles skipped", "Finding them", *each_pass]
        for case, *entries in self._cases("patterns", lambda case: not case.baseline):
            cells = [
                _figure(entries[0], "skipped", "{:.0%}"),
                _figure(entries[0], "finding", "{:.1%}"),
            ]
            cells += [x for e in entries for x in (*_times(e, OURS, "flex"), _ratio(e))]
            yield [*_describe(case, *self._SIZES)[:2], *cells, *[""] * (8 - len(cells))]

    def causal_share(self) -> Rows:
        yield ["Case", *map(str.capitalize, PASSES)]
        for case, *entries in self._cases("patterns", lambda case: case.baseline):
            yield [case.name, *(_figure(entry, "ratio", "{:.0%}") for entry in entries)]

    def portable(self) -> Rows:
        yield ["Case", *map(str.capitalize, PASSES)]
        for case, *entries in self._cases("training", portable=True):
            yield [case.name, *(_figure(entry, "TFLOP/s", "{:.0f}") for entry in entries)]

    def decoding(self) -> Rows:
        times = ["Ours", "Step", "Paged", "cuDNN", "FA3"]
        yield ["Case", "B, T, S", "Options", *times, "Ratio", "TB/s"]
        for case, entry in self._cases("decoding"):
            cells = [*_times(entry, *map(str.lower, times), per_ms=1e3), _ratio(entry)]
            yield [*_describe(case, "batch", "tokens", "capacity"), *cells, _figure(entry, "TB/s")]

    def serving(self) -> Rows:
        times = {
            OURS: "Ours",
            driver.BASELINE: "Baseline",
            "fa3": "FA3",
            "flashinfer": "FlashInfer",
        }
        yield ["Case", *times.values(), "Ratio", "Target is for", "Result", "Target"]
        for case, entry in self._cases("serving"):
            style = "{:.0f}" if case.goal == "TFLOP/s" else "{:.2f}"
            result = (
                _ratio(entry, style) if case.goal == "ratio" else _figure(entry, case.goal, style)
            )
            cells = [*_times(entry, *times, per_ms=1e3), _ratio(entry, "{:.2f}"), case.goal]
            target = style.format(*case.targets) if case.targets[0] else ""
            yield [case.name, *cells, result and f"**{result}**", target]

    def norms(self) -> Rows:
        yield ["Rows x columns", "Pass", "Ours", "XLA", "Flax's", "Ratio", "To Flax's", "TB/s"]
        for case, *entries in self._cases("norms"):
            for title, entry in zip(PASSES, entries, strict=True):
                cells = [*_times(entry, OURS, "xla", "fast", per_ms=1e3), _ratio(entry)]
                yield [
                    case.name,
                    title,
                    *cells,
                    _figure(entry, "fast/ours"),
                    _figure(entry, "TB/s"),
                ]

    def matmul(self) -> Rows:
        yield ["M x K x N", "Ours", "XLA", "Ratio", "TFLOP/s", "`autotune` chose"]
        for case, entry in self._cases("matmul"):
            figures = _figure(entry, "TFLOP/s", "{:.0f}"), _figure(entry, "winner", "{}")
            yield [case.name, *_times(entry, OURS, "xla", per_ms=1e3), _ratio(entry), *figures]

    def model(self) -> Rows:
        yield ["Case", "Ours, ms", "cuDNN, ms", "Ratio", "Ours, tokens/s", "cuDNN, tokens/s"]
        for case, entry in self._cases("model"):
            rates = (_figure(entry, f"{name} tok/s", "{:,.0f}") for name in (OURS, "cudnn"))
            yield [case.name, *_times(entry, OURS, "cudnn"), _ratio(entry), *rates]

    def contention(self) -> Rows:
        yield ["Case", "Pass", "Idle, ms", *contention.HELD]
        for case, entry in self._cases("contention"):
            slowdowns = (_figure(entry, f"{name}/idle") for name in contention.HELD)
            yield [case.name, *case.passes, *_times(entry, OURS), *slowdowns]


def _markdown(record: Record, name: str) -> str:
    """The table, and under it where its figures come from."""
    tables = Tables(record)
    headings, *rows = (f"| {' | '.join(row)} |" for row in getattr(tables, name)())
    lines = [headings, "|---" * (headings.count("|") - 1) + "|", *rows, ""]
    if not tables.origins:
        return NOT_MEASURED
    if not rows:
        return "There are none."
    if name == "sweep":
        lines += [f"![Each shape's ratio, by its length]({SWEEP_CHART.name})", ""]
    if name == "headline":
        cards = dict.fromkeys(card for card, *_ in tables.origins)
        return "\n".join([*lines, f"Measured on: {', '.join(cards)}."])
    by_size = sorted(tables.origins.items(), key=lambda item: -len(item[1]))
    for index, ((card, commit, rounds, versions), cases) in enumerate(by_size):
        named = f"{len(cases)} shapes" if name.startswith("sweep") else ", ".join(cases)
        which = f"But {named}: " if index else ""
        lines.append(f"{which}{card}, commit {commit}, {rounds} rounds; {versions}.")
    return "\n".join(lines)


def with_tables(page: str, record: Record) -> str:
    marked = re.compile(r"(<!-- record: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}{_markdown(record, match[2])}\n{match[3]}", page)


def chart_contents(record: Record) -> tuple[str, dict[str, list[str]]]:
    """The title, and the ratios of each case in the training table."""
    tables = Tables(record)
    headings, *rows = tables.training()
    columns = [index for index, heading in enumerate(headings) if heading == "Ratio"]
    cards = ", ".join(dict.fromkeys(card for card, *_ in tables.origins))
    has_more = {"tokamax", "XLA"} & {*headings}
    peers = "the fastest peer" if has_more else "the faster of cuDNN and FlashAttention-3"
    title = f"{cards}: jax_gqa's speed over {peers} (log scale)"
    return title, {row[0]: [row[index].strip("*") for index in columns] for row in rows}


def draw_chart(record: Record, path: Path) -> None:
    """Bars start at 1 on a log scale, so that half the speed is as long a bar as twice."""
    import matplotlib
    from matplotlib.figure import Figure

    title, ratios = chart_contents(record)
    with matplotlib.rc_context(_CHART_STYLE | {"ytick.color": _GREY, "ytick.left": False}):
        figure = Figure((8, 1 + 0.22 * len(ratios)), layout="constrained")
        figure.suptitle(title, fontsize=11, fontweight="bold")
        for index, axes in enumerate(figure.subplots(1, len(PASSES), sharex=True, sharey=True)):
            labels = [row[index] for row in ratios.values()]
            values = [float(label or 1) for label in labels]
            colours = [_RED if value < 1 else _BLUE for value in values]
            bars = axes.barh([*ratios], [math.log(value) for value in values], color=colours)
            for name, bar in zip(ratios, bars, strict=True):
                bar.set_gid(f"{name}.{index}")
            axes.bar_label(bars, [label or "no result" for label in labels], padding=3)
            axes.axvline(0, color=_GREY, linewidth=1)
            axes.use_sticky_edges = False
            axes.set(title=PASSES[index], xticks=[], frame_on=False, xmargin=0.2)
            axes.set_ylim(len(ratios) - 0.4, -0.6)
        figure.savefig(path, **_SVG_OPTIONS)


def draw_sweep(record: Record, path: Path) -> None:
    """A point for each shape with a right result of ours. With no sweep there is no file."""
    import matplotlib
    from matplotlib.figure import Figure

    tables = Tables(record)
    if not (points := [point for point in tables._sweep() if point[0]]):
        return
    greys = dict.fromkeys(
        ("xtick.color", "ytick.color", "axes.labelcolor", "axes.edgecolor"), _GREY
    )
    with matplotlib.rc_context(_CHART_STYLE | greys):
        figure = Figure((8, 3.5), layout="constrained")
        cards = ", ".join(dict.fromkeys(card for card, *_ in tables.origins))
        title = f"{cards}: jax_gqa's speed over the fastest peer, on random shapes"
        figure.suptitle(title, fontsize=11, fontweight="bold")
        for title, axes in zip(PASSES, figure.subplots(1, 2, sharey=True), strict=True):
            shown = [
                (math.sqrt(x.tokens * x.key_tokens), y) for y, of, x, _ in points if of == title
            ]
            colours = [_BLUE if ratio > 1 else _RED for _, ratio in shown]
            axes.scatter([x for x, _ in shown], [y for _, y in shown], 12, colours)
            axes.axhline(1, color=_GREY, linewidth=1)
            axes.set(title=title, xlabel="Geometric mean of T and S")
            axes.loglog(base=2)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
        figure.savefig(path, **_SVG_OPTIONS)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--json", type=Path, help="only print the tables of this other record")
    if trial := parser.parse_args(argv).json:
        for name in (name for name in vars(Tables) if not name.startswith("_")):
            if (table := _markdown(read(trial), name)) != NOT_MEASURED:
                print(f"{name}\n\n{table}\n")
        return
    record = read()
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), record), encoding="utf-8")
    try:
        draw_chart(record, CHART)
        draw_sweep(record, SWEEP_CHART)
    except ImportError as error:
        raise SystemExit(f"The charts need pip install '.[benchmarks]': {error}") from error


if __name__ == "__main__":
    main()
