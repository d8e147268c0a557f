"""The plans that `explain` gives, and the page that they print as."""

import functools
import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tabulate import tabulate

from jax_sbgemm._api.explanation.entries import Entry, Row
from jax_sbgemm._jaxprs.baseline import Cost

_MOST_ROWS, _MOST_LEFT = 6, 5
Group = tuple[Row, list[Entry]]


@dataclass(frozen=True)
class Plan:
    """How one product runs. Only `route` and `reason` are here to stay."""

    route: str
    reason: str
    _others: str


class Findings(NamedTuple):
    entries: Sequence[Entry] = ()
    is_accelerated: bool = False
    has_estimates: bool = False  # Only where our kernels can run.
    obstacles: Sequence[str] = ()  # Why whole jaxprs are left to XLA.


class Plans(tuple[Plan, ...]):
    """A function's plans in program order."""

    _findings = Findings()

    @classmethod
    def of(cls, findings: Findings) -> Self:
        rows = (each.row for each in findings.entries for _ in range(each.products))
        plans = cls(Plan(row.route, row.why, row.why_not) for row in rows)
        plans._findings = findings
        return plans

    def __repr__(self) -> str:
        fill = textwrap.TextWrapper(100, subsequent_indent="  ", break_on_hyphens=False).fill
        table = self._table("grid", maxcolwidths=[None, None, 28, 48])
        return "\n".join([*map(fill, self._lead()), *table, *map(fill, self._notes())])

    def _repr_html_(self) -> str:
        lead, notes = (
            [f"<p>{html.escape(x)}</p>" for x in each] for each in (self._lead(), self._notes())
        )
        page = "".join(lead + self._table("html") + notes)
        return f'<div style="white-space: pre-line">{page}</div>'

    def _lead(self) -> Iterator[str]:
        """Says what the program gains, and what stops it gaining more."""
        entries, is_accelerated, has_estimates, obstacles = self._findings
        if obstacles:
            for each in dict.fromkeys(obstacles):
                yield f"Left to XLA as a whole: {each.rstrip('.')}."
        elif not self and not is_accelerated:
            yield (
                "The function does not call accelerate, and has no product of jax_sbgemm. "
                "Try explain(accelerate(f))."
            )
        elif is_accelerated and all(plan.route == "xla" for plan in self):
            yield "The function calls accelerate, but nothing in it can be sped up."
        if is_accelerated and has_estimates and entries:
            yield _summary(entries)
        yield from _left_to_xla(entries, has_estimates)

    def _planned(self) -> list[Group]:
        return _groups(each for each in self._findings.entries if each.products)

    def _table(self, style: str, **options: Any) -> list[str]:
        rows = [
            (
                "\n".join([row.what, *_place(row, entries)]).replace(" through ", "\nthrough "),
                row.route,
                row.why,
                row.why_not,
            )
            for row, entries in self._planned()[:_MOST_ROWS]
        ]
        headers = "product", "route", "why", "why not"
        return [str(tabulate(rows, headers, style, **options))] if rows else []

    def _notes(self) -> Iterator[str]:
        planned = self._planned()
        if rest := [entry for _, entries in planned[_MOST_ROWS:] for entry in entries]:
            share = _total(rest).seconds / (_total(self._findings.entries).seconds or 1)
            count = sum(each.products for each in rest)
            yield f"Not shown: {count:,} more, with {share:.0%} of the estimated time."
        yield from (row.region for row, _ in planned[:_MOST_ROWS] if row.region)


def _summary(entries: Sequence[Entry]) -> str:
    after, before = _total(entries), _total(entries, "stock")
    covered = _total((each for each in entries if each.row.region), "stock")
    whiles = ", with one step of each while loop" if any(x.is_in_while for x in entries) else ""
    return (
        f"A rough estimate{whiles}: {_show(before)} in stock JAX, and {_show(after)} under "
        f"accelerate. Regions cover {covered.seconds / (before.seconds or 1):.0%} of stock's time."
    )


def _left_to_xla(entries: Sequence[Entry], has_estimates: bool) -> Iterator[str]:
    groups, shown = _groups(each for each in entries if each.is_left), 0
    whole = _total(entries).seconds or 1
    for row, own in groups:
        share = _total(own).seconds / whole
        is_news = not own[0].is_fused or share > 0.01
        if is_news and shown < _MOST_LEFT:
            shown += 1
            heading = f"Left to XLA, {share:.0%} of the time" if has_estimates else "Left to XLA"
            what = " ".join(row.what.splitlines()[:2])
            yield f"{heading}: {', '.join([what, *_place(row, own)])}: {row.why}."
    if len(groups) > shown:
        yield f"Left to XLA: {len(groups) - shown:,} more."


def _show(cost: Cost) -> str:
    milliseconds = float(f"{cost.seconds * 1e3:.2g}")
    noun = "launch" if cost.launches == 1 else "launches"
    return f"{milliseconds:,g} ms in {cost.launches:,.0f} {noun}"


def _groups(entries: Iterable[Entry]) -> list[Group]:
    """Gathers like entries, with the longest time in all first."""
    groups: dict[Row, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.row, []).append(entry)
    return sorted(groups.items(), key=lambda group: -_total(group[1]).seconds)


def _total(entries: Iterable[Entry], field: str = "cost") -> Cost:
    return functools.reduce(Cost.plus, (getattr(x, field).times(x.runs) for x in entries), Cost())


def _place(row: Row, entries: Sequence[Entry]) -> list[str]:
    runs, is_in_while = sum(x.runs for x in entries), any(x.is_in_while for x in entries)
    often = f"{runs:,} times" if runs != 1 else "once" if is_in_while else ""
    often += " a step of a while" if is_in_while else ""
    parts = f"at {row.source}" if str(row.source) else "", "" if row.is_loop else often
    return [each for each in parts if each]
