"""How much to download at once, from the container's limits and not the node's size."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from initializer.fs import limits
from initializer.http.tls import ca_memory_per_connection

MIB = 2**20
# How much of a file is received, written and hashed at a time. Larger chunks leave memory for fewer streams.
LARGE_CHUNK_BYTES = 960 * 2**10
SMALL_CHUNK_BYTES = 170 * 2**10
# libcurl may deliver this much more than a chunk.
_BURST_BYTES = 176 * 2**10

# The process stays under this on up to two CPUs, however much it may have. Each further CPU adds a little.
_MAX_MEMORY_BYTES = 100 * MIB
_BYTES_PER_EXTRA_CPU = 24 * MIB
# For what is not counted below: threads, late imports and the records of files.
_UNCOUNTED_BYTES = 8 * MIB
# A smaller budget would not save a run from the memory limit, and would slow every run.
_MIN_MEMORY_BYTES = 12 * MIB
_BYTES_PER_CONNECTION = MIB // 5
_MIN_PART_BYTES = 2 * MIB
_USUAL_PART_BYTES = 8 * MIB
_MAX_PART_BYTES = 32 * MIB
# Longer parts save requests, but a model needs this many to keep every stream busy to its end.
_PARTS_PER_MODEL = 48
# A store gives one connection 50 to 100 MB/s, and one core handles about ten times that.
_STREAMS_PER_CPU = 16
_CONNECTIONS_PER_CPU = 64
_MAX_CONNECTIONS = 128
# libcurl's three, the file's two and the cache's three, and a share of the idle connections.
_DESCRIPTORS_PER_CONNECTION = 10
_OTHER_DESCRIPTORS = 24
# A worker that waits for the last part of its file leaves its core to another.
_PROCESSES_PER_CPU = 2
_MAX_PROCESSES = 16
_MEMORY_PER_PROCESS = 96 * MIB
# Less than this is fetched before workers have made up for their start and their handshakes.
_MIN_BYTES_PER_PROCESS = 64 * MIB


@dataclass(frozen=True)
class TransferBudget:
    """How many connections and buffers fit in the limits on CPUs, memory and file descriptors."""

    cpus: int
    # Requests at once. Small files are bound by latency, and use them all.
    connections: int
    # How many of them may carry parts of large files.
    streams: int
    # The size of a part, where the model's pages cannot stay in memory.
    part_size: int
    # Parts that may be in flight, or written and not yet hashed.
    window: int
    # How many of those may be held in our own memory, when they are to bypass the page cache.
    buffered_parts: int
    # The bytes of our own memory that connections and buffers may take.
    memory: int
    # What one connection takes of that, besides its buffer.
    connection_memory: int

    @classmethod
    def within(
        cls,
        cpus: int,
        memory_limit: int | None,
        connections: int | None = None,
        *,
        resident: int = 48 * MIB,
        descriptors: int = 2**20,
    ) -> "TransferBudget":
        """The budget for these limits.

        `connections` is the user's choice, which only the limits lower. `resident` is the memory in use.
        """
        taken = resident + _UNCOUNTED_BYTES
        spare = 2**40 if memory_limit is None else max(_MIN_MEMORY_BYTES, memory_limit - taken)
        ceiling = _MAX_MEMORY_BYTES + _BYTES_PER_EXTRA_CPU * max(0, cpus - 2)
        memory = spare if connections else min(spare, max(_MIN_MEMORY_BYTES, ceiling - taken))
        per_connection = _BYTES_PER_CONNECTION + ca_memory_per_connection()
        per_stream = per_connection + _buffer_size(LARGE_CHUNK_BYTES)
        streams = connections or min(_STREAMS_PER_CPU * cpus, _MAX_CONNECTIONS // 2)
        connections = min(
            connections or min(_CONNECTIONS_PER_CPU * cpus, _MAX_CONNECTIONS),
            max(1, memory // per_connection),
            max(1, (descriptors - _OTHER_DESCRIPTORS) // _DESCRIPTORS_PER_CONNECTION),
        )
        # A quarter of the memory is left for the small files beside them.
        streams = min(streams, connections, max(1, memory * 3 // 4 // per_stream))
        # Parts wait in the page cache or in our memory. Both count against the limit, beside the connections.
        overhead = min(streams * (per_connection + _buffer_size(SMALL_CHUNK_BYTES)), memory // 3)
        overhead = min(max(overhead, streams * per_connection), spare - _MIN_PART_BYTES)
        window = _window_for(streams)
        part_size = max(_MIN_PART_BYTES, min(_USUAL_PART_BYTES, (spare - overhead) // window // MIB * MIB))
        window = min(window, (spare - overhead) // part_size)
        streams = min(streams, window)
        if window * part_size + overhead <= memory:
            buffered_parts = window
        else:
            buffered_parts = max(0, memory - streams * per_stream) // part_size
        return cls(cpus, connections, streams, part_size, window, buffered_parts, memory, per_connection)

    @classmethod
    def here(cls, connections: int | None = None) -> "TransferBudget":
        """The budget for this process, now."""
        return cls.within(
            limits.cpu_limit(),
            limits.working_memory_limit(),
            connections,
            resident=limits.resident_memory(),
            descriptors=limits.descriptor_limit(),
        )

    @classmethod
    def for_worker(cls, processes: int, connections: int | None) -> "TransferBudget":
        """The budget for one of this many worker processes. They share the CPUs, memory and streams."""
        cpus, spare, resident = limits.cpu_limit(), limits.spare_memory(), limits.resident_memory()
        budget = cls.within(
            max(1, cpus // processes),
            None if spare is None else resident + spare // processes,
            connections,
            resident=resident,
            descriptors=limits.descriptor_limit(),
        )
        streams = connections or max(1, min(_STREAMS_PER_CPU * cpus, _MAX_CONNECTIONS) // processes)
        window = min(budget.window, _window_for(streams))
        return replace(
            budget,
            streams=min(budget.streams, streams),
            window=window,
            buffered_parts=min(budget.buffered_parts, window),
        )

    def small_files_at_once(self, chunk_sizes: Iterable[int], *, beside_streams: bool) -> int:
        """How many whole files to read at once, so that even those with the largest chunks fit."""
        left, count = self.memory // 4 if beside_streams else self.memory, 0
        for size in heapq.nlargest(self.connections, chunk_sizes):
            left -= self.connection_memory + _buffer_size(size)
            if count and left < 0:
                break
            count += 1
        return count


def process_count(sizes: Sequence[int], cpus: int, spare_memory: int | None) -> int:
    """How many worker processes are worth starting for large files of these sizes. One means none."""
    count = min(len(sizes), cpus * _PROCESSES_PER_CPU, _MAX_PROCESSES, sum(sizes) // _MIN_BYTES_PER_PROCESS)
    if spare_memory is not None:
        count = min(count, spare_memory // _MEMORY_PER_PROCESS)
    return count if min(cpus, count) > 1 else 1


def part_size_for(total: int) -> int:
    """The size of a part for large files of `total` bytes, whose pages all fit in memory."""
    size = total // _PARTS_PER_MODEL // _USUAL_PART_BYTES * _USUAL_PART_BYTES
    return max(_USUAL_PART_BYTES, min(_MAX_PART_BYTES, size))


def _window_for(streams: int) -> int:
    return streams + max(2, streams // 2)


def _buffer_size(chunk_size: int) -> int:
    return chunk_size + min(chunk_size, _BURST_BYTES)
