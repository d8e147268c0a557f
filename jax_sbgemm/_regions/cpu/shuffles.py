"""Gathers vectors from the elements of others, by shuffles of two at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_sbgemm._regions.cpu.vectors import Vector

# The element that each lane wants.
Pattern = tuple[int, ...]


class Place(NamedTuple):
    source: int
    lane: int


class Sources:
    """Vectors of one width, which are made where they are needed."""

    def __init__(self, width: int, cycles: float) -> None:
        """`cycles` are those of a shuffle."""
        self.width, self.cycles, self.places = width, cycles, dict[int, Place]()
        self.vectors: list[Callable[[], Vector]] = []
        self._ready: dict[Pattern, int] = {}  # The vectors that have just these elements.

    def add(
        self, vector: Callable[[], Vector], lanes: dict[int, int], pattern: Pattern | None = None
    ) -> None:
        """Takes the lane of each element. One that an earlier vector has stays that one's.

        It serves its `pattern` all the same.
        """
        if pattern:
            self._ready[pattern] = len(self.vectors)
        for element, lane in lanes.items():
            self.places.setdefault(element, Place(len(self.vectors), lane))
        self.vectors.append(vector)

    def add_whole(self, vector: Callable[[], Vector], elements: Pattern) -> None:
        self.add(vector, {each: lane for lane, each in enumerate(elements)})

    def of(self, pattern: Pattern) -> list[int]:
        if pattern in self._ready:
            return [self._ready[pattern]]
        return sorted({self.places[each].source for each in pattern})

    def is_near(self, pattern: Pattern) -> bool:
        return len(self.of(pattern)) <= 2

    def shuffled(self, pattern: Pattern) -> Vector:
        """Takes a pattern that is near."""
        if pattern in self._ready:
            return self.vectors[self._ready[pattern]]()
        sources, places = self.of(pattern), map(self.places.__getitem__, pattern)
        vectors = [self.vectors[each]() for each in sources]
        order = [sources.index(source) * self.width + lane for source, lane in places]
        return vectors[0].function.shuffled(vectors, order, self.cycles)

    def gathered(self, patterns: Sequence[Pattern]) -> list[Vector]:
        """Each half of the sources packs its part of several patterns into one vector.

        So a square of n vectors is transposed by n log n shuffles.
        """
        far = [each for each in patterns if not self.is_near(each)]
        found = {x: self.shuffled(x) for x in patterns if self.is_near(x)}
        if far:
            sources = self.of(sum(far, ()))
            half = len(sources) // 2
            low, high = (self._packed(far, {*each}) for each in (sources[:half], sources[half:]))
            for pattern, *halves in zip(far, low, high, strict=True):
                pair = Sources(self.width, self.cycles)
                for vector, elements in filter(None, halves):
                    pair.add_whole(functools.partial(vector.widened, self.width), elements)
                found[pattern] = pair.shuffled(pattern)
        return [found[each] for each in patterns]

    def _packed(
        self, patterns: Sequence[Pattern], sources: set[int]
    ) -> list[tuple[Vector, Pattern] | None]:
        """Returns the vector that has each one's elements from these sources, and its elements."""
        bins, chosen = [dict[int, None]()], list[int | None]()
        for pattern in patterns:
            own = dict.fromkeys(x for x in pattern if self.places[x].source in sources)
            if len(bins[-1] | own) > self.width:
                bins.append({})
            bins[-1] |= own
            chosen.append(len(bins) - 1 if own else None)
        full = [(*each, *[next(iter(each))] * (self.width - len(each))) for each in bins]
        vectors = self.gathered(full)
        return [None if nth is None else (vectors[nth], full[nth]) for nth in chosen]
