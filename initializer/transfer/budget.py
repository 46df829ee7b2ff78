"""How much to do at once, from the container's limits and not the node's size."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from initializer.volume import limits

MIB = 2**20
# How much of a large file is received, written and hashed at a time.
LARGE_CHUNK = MIB // 2

# The process stays under this on up to two CPUs, however much it may have. Each further CPU adds a little.
_MEMORY_AIM = 100 * MIB
_MEMORY_PER_CPU = 24 * MIB
# For what is not counted below: threads, late imports and the records of files.
_SLACK = 4 * MIB
# Less than this would save no run, and slow every one.
_LEAST_ROOM = 12 * MIB
_MEMORY_PER_CONNECTION = MIB // 5
# libcurl's buffer, at its largest.
_SPOOL = MIB // 4
_LARGEST_PART = 8 * MIB
# A store gives one connection 50 to 100 MB/s, and one core handles about ten times that.
_STREAMS_PER_CPU = 16
_CONNECTIONS_PER_CPU = 64
_MOST_CONNECTIONS = 128
# libcurl's three, the file's two and the cache's three, and a share of the idle connections.
_DESCRIPTORS_PER_CONNECTION = 10
_OTHER_DESCRIPTORS = 24


@dataclass(frozen=True)
class Budget:
    cpus: int
    # Requests at once. Small files are bound by latency, and use them all.
    connections: int
    # How many of them may carry parts of large files.
    streams: int
    part_size: int
    # Parts that may be on their way, or written and not yet hashed.
    window: int
    # How many of those may be held in our own memory, when they are to bypass the page cache.
    held_parts: int
    # Our own memory, for connections and buffers.
    room: int

    @classmethod
    def within(
        cls,
        cpus: int,
        memory: int | None,
        connections: int | None = None,
        *,
        resident: int = 48 * MIB,
        descriptors: int = 2**20,
    ) -> "Budget":
        """`connections` is the user's choice, which only the limits lower. `resident` is memory in use."""
        spare = 2**40 if memory is None else max(_LEAST_ROOM, memory - resident - _SLACK)
        aim = _MEMORY_AIM + _MEMORY_PER_CPU * max(0, cpus - 2)
        room = spare if connections else min(spare, max(_LEAST_ROOM, aim - resident - _SLACK))
        streams = connections or min(_STREAMS_PER_CPU * cpus, _MOST_CONNECTIONS // 2)
        connections = min(
            connections or min(_CONNECTIONS_PER_CPU * cpus, _MOST_CONNECTIONS),
            room // _MEMORY_PER_CONNECTION,
            max(1, (descriptors - _OTHER_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION),
        )
        streams = min(streams, connections, room // _memory_for(LARGE_CHUNK))
        # Parts wait in the page cache or in our memory. Both count against the limit, beside the connections.
        overhead = min(streams * _memory_for(0, _SPOOL), room // 4)
        window = streams + max(2, streams // 2)
        part_size = max(MIB, min(_LARGEST_PART, (spare - overhead) // window // MIB * MIB))
        window = min(window, (spare - overhead) // part_size)
        streams = min(streams, window)
        if window * part_size + overhead <= room:
            held_parts = window
        else:
            held_parts = max(0, room - streams * _memory_for(LARGE_CHUNK)) // part_size
        return cls(cpus, connections, streams, part_size, window, held_parts, room)

    @classmethod
    def here(cls, connections: int | None = None) -> "Budget":
        return cls.within(
            limits.cpu_limit(),
            limits.memory_limit(),
            connections,
            resident=limits.resident_memory(),
            descriptors=limits.descriptor_limit(),
        )

    def workers_for(self, buffers: Iterable[int], *, beside_streams: bool) -> int:
        """How many whole files to read at once, so that even those with the largest buffers fit."""
        room, count = self.room // 4 if beside_streams else self.room, 0
        for buffer in heapq.nlargest(self.connections, buffers):
            if count and (room := room - _memory_for(buffer)) < 0:
                break
            count += 1
        return count


def _memory_for(buffer: int, spool: int | None = None) -> int:
    return _MEMORY_PER_CONNECTION + buffer + (min(buffer, _SPOOL) if spool is None else spool)
