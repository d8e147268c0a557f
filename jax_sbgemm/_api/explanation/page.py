"""The plans that `explain` gives, and the page that they print as."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tabulate import tabulate

from jax_sbgemm._api.explanation.entries import Entry, Row

_MOST_ROWS, _MOST_LEFT_ALONE = 6, 5


@dataclass(frozen=True)
class Plan:
    """How one product runs. Only `route` and `reason` are here to stay."""

    route: str
    reason: str
    _others: str


class Plans(tuple[Plan, ...]):
    """A function's plans in program order."""

    _entries: Sequence[Entry] = ()
    _is_accelerated = False

    @classmethod
    def of(cls, entries: Sequence[Entry], is_accelerated: bool) -> Self:
        rows = (each.row for each in entries for _ in range(each.products))
        plans = cls(Plan(row.route, row.why, row.why_not) for row in rows)
        plans._entries, plans._is_accelerated = entries, is_accelerated
        return plans

    def __repr__(self) -> str:
        notes = (textwrap.fill(each, 100, subsequent_indent="  ") for each in self._notes())
        return "\n".join([*self._table("grid", maxcolwidths=[None, None, 28, 48]), *notes])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(each)}</p>" for each in self._notes())
        return f'<div style="white-space: pre-line">{"".join([*self._table("html"), *notes])}</div>'

    def _groups(self, are_planned: bool) -> list[tuple[Row, list[Entry]]]:
        """Like entries, with the longest time in all first."""
        groups: dict[Row, list[Entry]] = {}
        for entry in self._entries:
            if bool(entry.products) == are_planned:
                groups.setdefault(entry.row, []).append(entry)
        return sorted(groups.items(), key=lambda group: -_seconds(group[1]))

    def _table(self, style: str, **options: Any) -> list[str]:
        rows = [
            ("\n".join([row.what, *_place(row, entries)]), row.route, row.why, row.why_not)
            for row, entries in self._groups(are_planned=True)[:_MOST_ROWS]
        ]
        headers = "product", "route", "why", "why not"
        return [str(tabulate(rows, headers, style, **options))] if rows else []

    def _notes(self) -> list[str]:
        planned, alone = self._groups(are_planned=True), self._groups(are_planned=False)
        notes = []
        if rest := [entry for _, entries in planned[_MOST_ROWS:] for entry in entries]:
            share = _seconds(rest) / sum(_seconds(entries) for _, entries in planned)
            count = sum(each.products for each in rest)
            notes.append(f"Not shown: {count:,} more, with {share:.0%} of the estimated time.")
        notes += (row.region for row, _ in planned[:_MOST_ROWS] if row.region)
        for row, entries in alone[:_MOST_LEFT_ALONE]:
            notes.append(f"Left alone: {', '.join([row.what, *_place(row, entries)])}: {row.why}.")
        if unlisted := sum(len(entries) for _, entries in alone[_MOST_LEFT_ALONE:]):
            notes.append(f"Left alone: {unlisted:,} more.")
        if not self and not self._is_accelerated:
            notes.append(
                "The function does not call accelerate, and has no product of jax_sbgemm. "
                "Try explain(accelerate(f))."
            )
        elif self._is_accelerated and all(plan.route == "xla" for plan in self):
            notes.append("The function calls accelerate, but nothing in it can be sped up.")
        return notes


def _seconds(entries: Sequence[Entry]) -> float:
    return sum(each.seconds * each.runs for each in entries)


def _place(row: Row, entries: Sequence[Entry]) -> list[str]:
    runs, is_in_while = sum(x.runs for x in entries), any(x.is_in_while for x in entries)
    often = f"{runs:,} times" if runs != 1 else "once" * is_in_while
    parts = row.source and f"at {row.source}", often + " a step of a while" * is_in_while
    return [each for each in parts if each]
