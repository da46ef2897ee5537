"""Decoding of a packet source's batches to results."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from dronewatch.decoders.base import PacketDecoder
from dronewatch.decoders.registry import decode_packet
from dronewatch.results import Detection, EpochResult
from dronewatch.sources.base import PacketBatch

_TICKS_PER_S = 10
# A result costs as much as several frames, so a replay groups the detections of up to one second.
_EPOCH_TICK_COUNT = 10
_MAX_EPOCH_DETECTION_COUNT = 500  # bounds the memory if time does not advance
# Longer than any hold time. This long after a detection, no alert is left whose messages depend on a tick.
_ALERT_TICK_COUNT = 60 * _TICKS_PER_S


class PacketProcessor:
    """Converts one source's packets to results, on one thread.

    If `is_live`, each batch gives one result at once. Otherwise an epoch starts at the tick before a detection, and
    every other tick gives an empty result, so that the messages do not depend on how the packets were batched.
    """

    def __init__(self, decoders: Sequence[PacketDecoder], *, is_live: bool) -> None:
        self.decoders = decoders  # they have no state, so they may be replaced between two batches
        self.counts: Counter[str] = Counter()
        self._is_live = is_live
        self._detections: list[Detection] = []  # of the open epoch
        self._tick = 0  # the end of the open epoch, or else of the latest result
        self._is_epoch_open = False
        self._last_alert_tick = 0
        self._end_s = 0.0  # of the latest batch

    def process_batch(self, batch: PacketBatch) -> Iterator[EpochResult]:
        decoders = self.decoders
        counts = self.counts
        detections = [detection for packet in batch.packets if (detection := decode_packet(packet, decoders, counts))]
        counts["epochs"] += 1
        counts["silent_epochs"] += batch.is_silent
        counts["drone_frames"] += len(detections)
        self._end_s = batch.end_s
        if self._is_live:
            yield EpochResult(batch.end_s, detections)
            return
        for detection in detections:
            if not self._is_epoch_open or detection.offset_s * _TICKS_PER_S >= self._tick:
                yield from self._advance_time(detection.offset_s)
                self._is_epoch_open = True
                self._tick += _EPOCH_TICK_COUNT
                self._last_alert_tick = self._tick + _ALERT_TICK_COUNT
            self._detections.append(detection)
            if len(self._detections) == _MAX_EPOCH_DETECTION_COUNT:
                yield self._take_result(detection.offset_s)
        yield from self._advance_time(batch.end_s)

    def flush_results(self) -> Iterator[EpochResult]:
        """Yield the last result, which ends with the last batch."""
        if not self._is_live:
            yield self._take_result(self._end_s)

    def _advance_time(self, time_s: float) -> Iterator[EpochResult]:
        """Yield the results that end at or before `time_s`."""
        last_tick = math.floor(time_s * _TICKS_PER_S)
        if self._is_epoch_open and last_tick >= self._tick:
            self._is_epoch_open = False
            yield self._take_result(self._tick / _TICKS_PER_S)
        while self._tick < last_tick:
            self._tick = self._tick + 1 if self._tick < self._last_alert_tick else last_tick
            yield EpochResult(self._tick / _TICKS_PER_S)

    def _take_result(self, end_s: float) -> EpochResult:
        detections = self._detections
        self._detections = []
        return EpochResult(end_s, detections)
