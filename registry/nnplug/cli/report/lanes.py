"""Drawing a graph as a list: a row for each node, with its edges in lanes beside it.

Unlike boxes on a plane, this reads the same at ten layers and at ten thousand.
"""

import heapq
from collections.abc import Sequence


def assign_lanes(sources: Sequence[Sequence[int]]) -> list[int]:
    """Return a lane for each row, given the earlier rows that each one reads.

    A row holds its lane until its last reader, so no edge runs through another row's node. A row
    takes the leftmost lane that ends at it, which keeps a chain straight.
    """
    last_reader = {source: row for row, read in enumerate(sources) for source in read}
    lanes: list[int] = []
    free: list[int] = []
    width = 0
    for row, read in enumerate(sources):
        ending = sorted({lanes[source] for source in read if last_reader[source] == row})
        if ending:
            lane = ending.pop(0)
        elif free:
            lane = heapq.heappop(free)
        else:
            lane, width = width, width + 1
        lanes.append(lane)
        for released in ending if row in last_reader else [*ending, lane]:
            heapq.heappush(free, released)
    return lanes
