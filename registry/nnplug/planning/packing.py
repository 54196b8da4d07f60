"""Packing blocks into one arena, from their lifetimes and sizes alone."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

from nnplug_spec import Error, IMemoryOptimizerStrategy, MemBlock


def lower_bound(blocks: Sequence[MemBlock]) -> int:
    """The most bytes that are live at once. No packing is smaller."""
    changes = sorted([(b.start, b.size) for b in blocks] + [(b.end + 1, -b.size) for b in blocks])
    return max(itertools.accumulate(change for _, change in changes), default=0)


def extent(blocks: Sequence[MemBlock], offsets: Sequence[int]) -> int:
    """The size of the arena that these offsets need."""
    return max((at + block.size for block, at in zip(blocks, offsets, strict=True)), default=0)


def validate(blocks: Sequence[MemBlock], offsets: Sequence[int], alignment: int) -> None:
    """Raise unless each block has an aligned place of its own for as long as it lives."""
    if len(offsets) != len(blocks):
        raise Error(f"it gave {len(offsets)} offsets for {len(blocks)} blocks")
    for offset in offsets:
        if offset < 0 or offset % alignment:
            raise Error(f"it gave the offset {offset}, which is not a multiple of {alignment}")
    # Offsets and blocks, sorted. They never overlap, so a new block is checked against two.
    live: list[tuple[int, int]] = []
    for index, starts in _events(blocks):
        at = bisect.bisect_left(live, (offsets[index], index))
        if not starts:
            del live[at]
            continue
        live.insert(at, (offsets[index], index))
        for (low, a), (high, b) in itertools.pairwise(live[max(at - 1, 0) : at + 2]):
            if low + blocks[a].size > high:
                raise Error(f"it lets {blocks[a]} at {low} overlap {blocks[b]} at {high}")


class NoReuse(IMemoryOptimizerStrategy):
    """Gives each block bytes of its own."""

    def optimize(self, blocks: Sequence[MemBlock], alignment: int) -> Sequence[int]:
        sizes = (round_up(block.size, alignment) for block in blocks)
        return list(itertools.accumulate(sizes, initial=0))[:-1]


class LowestFit(IMemoryOptimizerStrategy):
    """Puts each block at the lowest free offset, trying orders until one is near the lower bound.

    The problem is NP-hard, and no one order suits every network. Each fixed order is therefore
    mended a few times, by moving the block that sticks out furthest to the front.

    That work grows with the pairs of blocks that are live together. Where those are very many, as
    with a thousand inputs, one sweep through the steps places them instead.
    """

    _ORDERS: tuple[Callable[[MemBlock], tuple[int, int]], ...] = (
        lambda block: (-block.size, block.start),
        lambda block: (block.start, -block.size),
        lambda block: (-block.end, -block.size),
        lambda block: (-block.size * (block.end - block.start + 1), block.start),
    )
    _REPAIRS = 24
    _PLACEMENTS = 40_000  # Fewer repairs on larger graphs keep planning linear in time.
    _PAIRS_PER_BLOCK = 100

    def optimize(self, blocks: Sequence[MemBlock], alignment: int) -> Sequence[int]:
        padded = [MemBlock(round_up(b.size, alignment), b.start, b.end) for b in blocks]
        most = self._PAIRS_PER_BLOCK * len(blocks)
        pairs = list(itertools.islice(_live_together(blocks), most + 1))
        if len(pairs) > most:
            return _best_fit(padded)
        rivals: list[list[int]] = [[] for _ in blocks]
        for a, b in pairs:
            rivals[a].append(b)
            rivals[b].append(a)
        sizes = [block.size for block in padded]
        good_enough = lower_bound(padded) * 1.01
        orders = [sorted(range(len(blocks)), key=lambda i: key(blocks[i])) for key in self._ORDERS]
        rounds = min(self._REPAIRS, self._PLACEMENTS // (len(orders) * len(blocks) + 1)) + 1
        best: list[int] | None = None
        for order in orders * rounds:
            offsets = _place(order, sizes, rivals)
            if best is None or extent(blocks, offsets) < extent(blocks, best):
                best = offsets
            if extent(blocks, best) <= good_enough:
                break
            highest = max(order, key=lambda i: offsets[i] + sizes[i])
            order.remove(highest)
            order.insert(0, highest)
        return best or []


def _place(order: list[int], sizes: list[int], rivals: list[list[int]]) -> list[int]:
    offsets = [-1] * len(order)
    for block in order:
        offset = 0
        for start, size in sorted((offsets[r], sizes[r]) for r in rivals[block] if offsets[r] >= 0):
            if start - offset >= sizes[block]:
                break
            offset = max(offset, start + size)
        offsets[block] = offset
    return offsets


def _best_fit(blocks: Sequence[MemBlock]) -> list[int]:
    """Allocate and free in the order of the steps, as `malloc` would, into the tightest gap."""
    offsets = [0] * len(blocks)
    gaps = _Gaps(sum(block.size for block in blocks))
    for index, starts in _events(blocks):
        if starts:
            offsets[index] = gaps.take(blocks[index].size)
        else:
            gaps.give_back(offsets[index], offsets[index] + blocks[index].size)
    return offsets


class _Gaps:
    """The free stretches of an arena. Neighbours merge."""

    def __init__(self, size: int) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self.give_back(0, size)

    def take(self, size: int) -> int:
        room, start = self._by_size[bisect.bisect_left(self._by_size, (size, 0))]
        self._remove(start)
        if room > size:
            self.give_back(start + size, start + room)
        return start

    def give_back(self, start: int, end: int) -> None:
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


def _events(blocks: Sequence[MemBlock]) -> list[tuple[int, bool]]:
    """Each start and end of a block that has bytes, in order. In one step the largest go first."""
    events = [(b.start, True, -b.size, i) for i, b in enumerate(blocks) if b.size]
    events += [(b.end + 1, False, 0, i) for i, b in enumerate(blocks) if b.size]
    return [(index, starts) for _, starts, _, index in sorted(events)]


def _live_together(blocks: Sequence[MemBlock]) -> Iterator[tuple[int, int]]:
    live: list[tuple[int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda i: blocks[i].start):
        while live and live[0][0] < blocks[index].start:
            heapq.heappop(live)
        yield from ((other, index) for _, other in live)
        heapq.heappush(live, (blocks[index].end, index))


def round_up(size: int, alignment: int) -> int:
    """The least multiple of the alignment that holds this size."""
    return -(-size // alignment) * alignment
