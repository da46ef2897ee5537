"""The thread that copies a source's samples or packets into a buffer."""

import math
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from operator import attrgetter

from dronewatch.sources.base import BATCH_INTERVAL_S, CaptureSegment, PacketBatch, PacketSource, SampleBlock, Source
from dronewatch.sources.packets.packet_queue import PacketQueue
from dronewatch.sources.ring_buffer import RingBuffer

# The minimum capacity for live capture. Audio is processed in longer epochs, and needs little memory.
_BUFFER_DURATIONS_S = {"rf": 0.5, "acoustic": 4.0}
_PACKET_QUEUE_CAPACITY = 5000  # over a second of the shortest beacons that one channel can carry
_FIRST_BLOCK_GRACE_S = 1.0  # the part of the wait for the first block that does not count as idle time
# The slowest sample clock that `time_origin_s` follows: 1,000 ppm, the largest error that `ppm` accepts.
_MAX_CLOCK_DRIFT = 1e-3
# In real time, the rest of a longer gap between a file's packets is skipped. It exceeds the default hold time.
_MAX_PACED_GAP_S = 15.0


class CaptureThread(ABC):
    """Reads a source as fast as the buffer accepts its data or, if `is_paced`, in real time.

    Unless `is_lossless`, it never waits for space: the buffer counts what does not fit.
    """

    buffer: RingBuffer | PacketQueue

    def __init__(self, *, is_paced: bool, is_lossless: bool) -> None:
        self.error: Exception | None = None
        self._is_paced = is_paced
        self._is_lossless = is_lossless
        self._stop_event = threading.Event()
        self._last_block_s = time.monotonic() + _FIRST_BLOCK_GRACE_S
        # A daemon thread, because nothing can interrupt a read from an idle pipe or a blocked driver.
        self.thread = threading.Thread(target=self._run, name="capture", daemon=True)

    @property
    @abstractmethod
    def counts(self) -> Counter[str]:
        """The health counts of the source and the buffer. It is thread-safe."""

    @property
    def idle_s(self) -> float:
        """The time since the source last delivered a block or a batch."""
        return time.monotonic() - self._last_block_s

    def start(self) -> None:
        self.thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self.buffer.close()

    def _run(self) -> None:
        try:
            self._copy_blocks()
        except Exception as error:  # the reader raises it after the data that precedes it
            self.error = error
        finally:
            self.buffer.close()

    @abstractmethod
    def _copy_blocks(self) -> None:
        """Return when the source has ended or the buffer is closed."""


class SampleCapture(CaptureThread):
    buffer: RingBuffer

    def __init__(
        self, source: Source, *, block_size: int, epoch_samples: int, is_paced: bool, is_lossless: bool
    ) -> None:
        super().__init__(is_paced=is_paced, is_lossless=is_lossless)
        min_capacity = 0 if is_lossless else int(_BUFFER_DURATIONS_S[source.sensor] * source.sample_rate)
        capacity = max(min_capacity, 2 * (block_size + epoch_samples))
        self.buffer = RingBuffer(
            capacity, source.dtype, sample_rate=source.sample_rate, channel_count=source.channel_count
        )
        # The monotonic time of source time 0, from the least delayed block. It applies to a live source only.
        self.time_origin_s = math.inf
        self._source = source
        self._block_size = block_size

    @property
    def counts(self) -> Counter[str]:
        return Counter(samples_lost=self.buffer.lost_count) + Counter(dict(self._source.counts))

    def _copy_blocks(self) -> None:
        start_time_s = time.monotonic()
        sample_rate = self._source.sample_rate
        segment: CaptureSegment | None = None
        segment_samples = 0
        for block in self._source.read_blocks(self._block_size):
            self._last_block_s = time.monotonic()
            if block.segment is not segment:
                segment = block.segment
                segment_samples = 0
            segment_samples += len(block.samples)
            end_s = segment.start_s + segment_samples / sample_rate
            max_drift_s = _MAX_CLOCK_DRIFT * len(block.samples) / sample_rate
            self.time_origin_s = min(self.time_origin_s + max_drift_s, self._last_block_s - end_s)
            if self._is_paced:
                self._stop_event.wait(start_time_s + end_s - time.monotonic())
            for start in range(0, len(block.samples), self._block_size):
                part = SampleBlock(block.samples[start : start + self._block_size], segment)
                if not self.buffer.write(part, wait=self._is_lossless):
                    return


class PacketCapture(CaptureThread):
    buffer: PacketQueue

    def __init__(self, source: PacketSource, *, is_paced: bool, is_lossless: bool) -> None:
        super().__init__(is_paced=is_paced, is_lossless=is_lossless)
        self.buffer = PacketQueue(_PACKET_QUEUE_CAPACITY)
        self._source = source

    @property
    def counts(self) -> Counter[str]:
        return Counter(packets_lost=self.buffer.lost_count) + Counter(dict(self._source.counts))

    def _copy_blocks(self) -> None:
        with closing(self._source):
            batches = self._source.read_batches()
            for batch in self._pace_batches(batches) if self._is_paced else batches:
                self._last_block_s = time.monotonic()
                if not self.buffer.write(batch, wait=self._is_lossless):
                    return

    def _pace_batches(self, batches: Iterator[PacketBatch]) -> Iterator[PacketBatch]:
        """Yield the same packets in real time, in batches of at most `BATCH_INTERVAL_S`."""
        time_origin_s = time.monotonic()
        end_s = 0.0
        for packets, batch_end_s, is_silent in batches:
            gap_start_s = end_s
            while packets or end_s < batch_end_s:
                if end_s - gap_start_s > _MAX_PACED_GAP_S:
                    gap_start_s = packets[0].offset_s if packets else batch_end_s
                    time_origin_s -= gap_start_s - end_s
                    end_s = gap_start_s
                else:
                    end_s = min(end_s + BATCH_INTERVAL_S, batch_end_s)
                due_count = bisect_right(packets, end_s, key=attrgetter("offset_s"))
                self._stop_event.wait(time_origin_s + end_s - time.monotonic())
                yield PacketBatch(packets[:due_count], end_s, is_silent)
                if due_count:
                    packets = packets[due_count:]
                    gap_start_s = end_s
