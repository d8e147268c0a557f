"""Sorts tilings by their rough estimates, and spares most of them the estimate."""

import heapq
from collections.abc import Iterable, Iterator

from jax_sbgemm._ir import Gpu
from jax_sbgemm._kernels.product.plan import AnyPlan


def fastest_first(tilings: Iterable[AnyPlan], gpu: Gpu) -> Iterator[AnyPlan]:
    """As a stable sort. A tiling queues by the time of its copies, until that puts it in front."""
    copying: dict[object, float] = {}
    queue = []
    for nth, tiling in enumerate(tilings):
        # Variants of one tile that agree in these copy alike.
        occupancy = tiling.blocks_per_sm, tiling.stages, tiling.splits
        kind = type(tiling), id(tiling.tile_facts), occupancy
        if kind not in copying:
            copying[kind] = tiling.least_seconds(gpu)
        queue.append((copying[kind], False, nth, tiling))
    heapq.heapify(queue)
    while queue:
        _, is_estimated, nth, tiling = heapq.heappop(queue)
        if is_estimated:
            yield tiling
        else:
            heapq.heappush(queue, (tiling.seconds(gpu, rough=True), True, nth, tiling))
