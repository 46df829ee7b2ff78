"""How much to do at once, from the container's limits and not the node's size."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from initializer.fs import limits, mapped

MIB = 2**20
# How much of a file is received, written and hashed at a time. libcurl may add one more burst.
LARGE_CHUNK = 960 * 2**10
SMALL_CHUNK = 170 * 2**10
_BURST = 176 * 2**10

# The process stays under this on up to two CPUs, however much it may have. Each further CPU adds a little.
_MEMORY_AIM = 100 * MIB
_MEMORY_PER_CPU = 24 * MIB
# For what is not counted below: threads, late imports and the records of files.
_SLACK = 8 * MIB
# Less than this would save no run, and slow every one.
_MIN_ROOM = 12 * MIB
_MEMORY_PER_CONNECTION = MIB // 5
_MIN_PART = 2 * MIB
_USUAL_PART = 8 * MIB
MAX_PART = 32 * MIB
# Longer parts save requests, but a model needs this many to keep every stream busy to its end.
_PARTS_PER_MODEL = 48
# A store gives one connection 50 to 100 MB/s, and one core handles about ten times that.
_STREAMS_PER_CPU = 16
_CONNECTIONS_PER_CPU = 64
_MAX_CONNECTIONS = 128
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
        spare = 2**40 if memory is None else max(_MIN_ROOM, memory - resident - _SLACK)
        aim = _MEMORY_AIM + _MEMORY_PER_CPU * max(0, cpus - 2)
        room = spare if connections else min(spare, max(_MIN_ROOM, aim - resident - _SLACK))
        streams = connections or min(_STREAMS_PER_CPU * cpus, _MAX_CONNECTIONS // 2)
        connections = min(
            connections or min(_CONNECTIONS_PER_CPU * cpus, _MAX_CONNECTIONS),
            room // _MEMORY_PER_CONNECTION,
            max(1, (descriptors - _OTHER_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION),
        )
        # A quarter of the room is left for the small files beside them.
        streams = min(streams, connections, room * 3 // 4 // _memory_for(LARGE_CHUNK))
        # Parts wait in the page cache or in our memory. Both count against the limit, beside the connections.
        overhead = min(streams * _memory_for(SMALL_CHUNK), room // 3)
        window = streams + max(2, streams // 2)
        part_size = max(_MIN_PART, min(_USUAL_PART, (spare - overhead) // window // MIB * MIB))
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
            limits.working_memory_limit(),
            connections,
            resident=limits.resident_memory(),
            descriptors=limits.descriptor_limit(),
        )

    @property
    def mappings(self) -> int:
        """How many files may be mapped at once, to hash them from the page cache."""
        return min(self.cpus, self.room // 5 // mapped.WINDOW)

    def workers_for(self, chunks: Iterable[int], *, beside_streams: bool) -> int:
        """How many whole files to read at once, so that even those with the largest chunks fit."""
        room, count = self.room // 4 if beside_streams else self.room, 0
        for chunk in heapq.nlargest(self.connections, chunks):
            room -= _memory_for(chunk)
            if count and room < 0:
                break
            count += 1
        return count


def roomy_part_size(total: int) -> int:
    """For large files of this size in all. Their pages fit in memory, so the window needs no bound."""
    return max(_USUAL_PART, min(MAX_PART, total // _PARTS_PER_MODEL // _USUAL_PART * _USUAL_PART))


def _memory_for(chunk: int) -> int:
    return _MEMORY_PER_CONNECTION + chunk + min(chunk, _BURST)
