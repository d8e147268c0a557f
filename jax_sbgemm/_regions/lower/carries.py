"""What a loop carries from step to step: in the lanes' registers, or in a buffer."""

import itertools
import math
from collections.abc import Sequence

from jax_sbgemm._regions.lower.team import Store, Team, Value, fills_buffer
from jax_sbgemm._regions.scalar.code import Scalar, count_words

# An array that a step updates in part stays in registers if a lane has no more words of it.
_MOST_WORDS_TO_SELECT = 48


class Carries:
    def __init__(self, team: Team) -> None:
        self._team, self._all = team, list[_Constant | _InRegisters | _InBuffer]()

    def add_constant(self, value: Value) -> None:
        self._all.append(_Constant(self._team, value))

    def add(self, initial: Value, is_updated: bool, is_owned: bool) -> None:
        """`is_updated` says that a step may write only a part. Nothing else reads an owned one."""
        team, size = self._team, math.prod(initial.shape)
        is_large = size * count_words(initial.dtype) > _MOST_WORDS_TO_SELECT * team.lanes
        # A team would store its registers in each step anyway.
        is_stored = team.has_while and not team.keeps_all and size > 1
        in_buffer = is_stored or (is_updated and is_large)
        self._all.append(
            _InBuffer(team, initial, is_owned) if in_buffer else _InRegisters(team, initial)
        )

    def initial(self) -> list[Scalar]:
        """Returns the registers' first values."""
        return [x for each in self._all if isinstance(each, _InRegisters) for x in each.initial()]

    def values(self, registers: Sequence[Scalar]) -> list[Value]:
        rest = iter(registers)
        return [each.value([*itertools.islice(rest, each.count)]) for each in self._all]

    def are_owned(self) -> list[bool]:
        return [isinstance(each, _InBuffer) for each in self._all]

    def advance(
        self, results: Sequence[Value], old: Sequence[Scalar], when: Scalar, masks_registers: bool
    ) -> list[Scalar]:
        """Makes a step's results the last of the values. Returns the registers' next values."""
        new, stores = list[Scalar](), list[list[list[Store]]]()
        for carry, result in zip(self._all[len(self._all) - len(results) :], results, strict=True):
            if isinstance(carry, _InRegisters):
                new += carry.read(result)
            elif isinstance(carry, _InBuffer):
                stores.append(carry.stores(result))
        # All is read before anything is overwritten, and one array's updates keep their order.
        for turn in itertools.zip_longest(*stores, fillvalue=()):
            self._team.barrier()
            for store in itertools.chain(*turn):
                self._team.overwrite(store, when)
        return [when.select(*x) for x in zip(new, old, strict=True)] if masks_registers else new


class _Constant:
    count = 0

    def __init__(self, team: Team, value: Value) -> None:
        self._value = value if value.is_cheap else team.evaluated(value)

    def value(self, _: Sequence[Scalar]) -> Value:
        return self._value


class _InRegisters:
    def __init__(self, team: Team, initial: Value) -> None:
        self._team, self._initial = team, initial
        self._shares = team.share_out(initial.type, is_product=True)
        self.count = len(self._shares)

    def initial(self) -> list[Scalar]:
        return self.read(self._initial)

    def read(self, value: Value) -> list[Scalar]:
        return [self._team.read(value, each.at) for each in self._shares]

    def value(self, registers: Sequence[Scalar]) -> Value:
        return self._team.gathered(self._initial.type, self._shares, registers)


class _InBuffer:
    count = 0

    def __init__(self, team: Team, initial: Value, is_owned: bool) -> None:
        self._team = team
        if is_owned and fills_buffer(initial) and initial.buffer.stride:
            self._value = initial
            team.forget(initial.buffer)
            return
        self._value = team.allocate(initial.type)
        (stores,) = self._copy(initial)
        team.barrier()
        for store in stores:
            team.overwrite(store, team.always)

    def value(self, _: Sequence[Scalar]) -> Value:
        return self._value

    def stores(self, new: Value) -> list[list[Store]]:
        """Reads a new value. Returns the stores that it takes, in turns."""
        updates, base = [], new
        while base.update:
            base, update = base.update
            updates.append(update)
        if base.source is not self._value.source or not fills_buffer(base):
            return self._copy(new)
        return [update(self._value) for update in reversed(updates)]

    def _copy(self, new: Value) -> list[list[Store]]:
        team, buffer = self._team, self._value.buffer
        return [
            [
                Store(buffer, buffer.address(at), team.read(new, at), team.per_lane(owned))
                for at, owned in team.shares_like(new)
            ]
        ]
