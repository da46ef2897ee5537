"""The receiver of 802.11b frames at 1 and 2 Mb/s, with either preamble.

Timings: symbols of 1 us, each 11 chips of a Barker code. The preamble and header last 192 or 96 us, and a Remote ID
beacon 0.7 to 3 ms. Headers are read on the source's thread, because a frame's length says which peaks belong to it.

Checked by tests/rf/detectors/test_wifi_dsss.py and tools/evaluate_demodulators.py, on simulated frames, on the
recordings remote_id/iq/generated_rid_dsss_* and on the real beacon in links/ocusync/mini3_o2_10mhz.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.protocols.ieee80211 import FCS_SIZE
from dronewatch.protocols.ieee80211_dsss import SYMBOL_RATE
from dronewatch.rf.detectors.base import DetectorContext
from dronewatch.rf.detectors.wifi.beacon_cache import BeaconCache, OrdinaryFrames
from dronewatch.rf.detectors.wifi.dsss_demodulator import (
    HEADER_SPAN_SYMBOLS,
    MARGIN_SYMBOLS,
    AcquiredFrame,
    Rejection,
    acquire_frame,
    demodulate_frame,
    warm_up_demodulator,
)
from dronewatch.rf.detectors.wifi.dsss_filters import get_channel_filter
from dronewatch.rf.detectors.wifi.dsss_search import MAX_PROBE_INTERVAL_S, BarkerPeak, BarkerSearch
from dronewatch.rf.detectors.wifi.receiver import ReceivedFrame, Receiver, ReceiverSpec, Search, SearchResult
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.tiles import TILE_BINS
from dronewatch.rf.token_bucket import TokenBucket

_MIN_SAMPLE_RATE = 8e6
# A channel at the very edge of the passband has half of its spectrum inside, which is sufficient for a strong frame.
_MIN_EDGE_DISTANCE_HZ = 0.0
_MAX_CENTER_HZ = 3e9  # DSSS is used only at 2.4 GHz
# A peak belongs to the frame of the previous peak on its channel if its timing is within this fraction of a symbol,
# and its power is at most this many times higher.
_MAX_TIMING_CHANGE = 0.08
_MAX_POWER_CHANGE = 2.5
# A frame's start can be found from its first two peaks.
_MAX_ATTEMPT_COUNT = 2
# Frames of one size that start within this many symbols are one transmission, seen by two probes or as its own image.
# It is demodulated again only if its power is this many times higher, which means that the first channel was wrong.
_MAX_DUPLICATE_DISTANCE = 2
_MIN_DUPLICATE_POWER_RATIO = 1.5
_RECENT_FRAME_COUNT = 8
# Each channel has its own budget, which exceeds the airtime that frames can have without colliding. No other traffic
# can therefore displace a drone's frames. A token is one symbol.
_SYMBOLS_PER_S = 1.1 * SYMBOL_RATE
_SYMBOL_CAPACITY = 0.1 * SYMBOL_RATE
# The beacons of access points whose last one named no drone share a budget of about five a second.
_REPEAT_SYMBOLS_PER_S = 0.01 * SYMBOL_RATE
_REPEAT_SYMBOL_CAPACITY = 0.02 * SYMBOL_RATE
_REJECTION_COUNT_KEYS = {"no_header": "dsss_peaks_without_header", "irrelevant": "dsss_peaks_irrelevant"}


@dataclass
class _Transmission:
    """Successive peaks of one frame."""

    last_peak: BarkerPeak
    stop: float | None = None  # the sample at which the frame ends, if that is known
    attempt_count: int = 0


class _SegmentScanner:
    """Reads the headers at the first Barker peak of each frame in one capture segment."""

    def __init__(self, context: DetectorContext, history: SampleHistory, offsets_hz: Sequence[float]) -> None:
        self.history = history
        self._geometry = context.geometry
        self._counts = context.counts
        self._symbol_samples = context.geometry.sample_rate / SYMBOL_RATE
        self._search = BarkerSearch(context.geometry, offsets_hz)
        self._next_sample = 0
        self._pending_peaks: deque[BarkerPeak] = deque()
        self._transmissions: dict[float, _Transmission] = {}  # by the channel's offset
        self._recent_frames: deque[AcquiredFrame] = deque(maxlen=_RECENT_FRAME_COUNT)
        self._pending_frames: list[tuple[AcquiredFrame, float]] = []

    def collect_frames(self, epoch: IqEpoch) -> list[tuple[AcquiredFrame, float]]:
        """Return the relevant frames that end in `epoch`, or all if it is the last, with their channels' offsets."""
        self._pending_peaks += self._find_peaks(epoch)
        # A peak or a frame near the end of the epoch waits for the samples of the next.
        stop = math.inf if epoch.is_last else epoch.history.stop
        max_position = stop - HEADER_SPAN_SYMBOLS * self._symbol_samples
        while self._pending_peaks and self._pending_peaks[0].position <= max_position:
            self._process_peak(self._pending_peaks.popleft())
        max_frame_stop = stop - MARGIN_SYMBOLS * self._symbol_samples
        complete_frames = [item for item in self._pending_frames if item[0].stop <= max_frame_stop]
        self._pending_frames = [item for item in self._pending_frames if item[0].stop > max_frame_stop]
        return complete_frames

    def _find_peaks(self, epoch: IqEpoch) -> list[BarkerPeak]:
        first_sample = self._next_sample
        self._next_sample = epoch.history.stop
        row_count = (epoch.history.stop - first_sample) // self._geometry.row_samples
        if row_count == 0 or len(epoch.wideband_levels) == 0:
            return []
        levels = epoch.wideband_levels[-row_count:]
        return self._search.find_peaks(
            epoch.history.get_samples(first_sample, epoch.history.stop), first_sample, levels
        )

    def _process_peak(self, peak: BarkerPeak) -> None:
        """Read the headers of the frame that has `peak`, unless an earlier peak has done so."""
        transmission = self._transmissions.get(peak.offset_hz)
        if transmission is None or not self._is_continuation(transmission, peak):
            transmission = self._transmissions[peak.offset_hz] = _Transmission(peak)
        transmission.last_peak = peak
        if transmission.stop is not None or transmission.attempt_count == _MAX_ATTEMPT_COUNT:
            return
        transmission.attempt_count += 1
        channel = get_channel_filter(self._geometry.sample_rate, peak.offset_hz)
        result = acquire_frame(self.history, channel, peak.position, peak.power)
        transmission.stop = result.stop
        if isinstance(result, Rejection):
            self._counts[_REJECTION_COUNT_KEYS[result.reason]] += 1
        elif not any(self._is_duplicate(result, other) for other in self._recent_frames):
            self._recent_frames.append(result)
            self._pending_frames.append((result, peak.offset_hz))

    def _is_continuation(self, transmission: _Transmission, peak: BarkerPeak) -> bool:
        last_peak = transmission.last_peak
        distance = (peak.position - last_peak.position) / self._symbol_samples
        if abs(distance - round(distance)) > _MAX_TIMING_CHANGE or peak.power > _MAX_POWER_CHANGE * last_peak.power:
            return False
        if transmission.stop is None:
            return distance < 1.5 * MAX_PROBE_INTERVAL_S * SYMBOL_RATE
        return peak.position < transmission.stop

    def _is_duplicate(self, frame: AcquiredFrame, other: AcquiredFrame) -> bool:
        return (
            abs(frame.start - other.start) < _MAX_DUPLICATE_DISTANCE * self._symbol_samples
            and frame.size == other.size
            and frame.power < _MIN_DUPLICATE_POWER_RATIO * other.power
        )


class DsssReceiver(Receiver):
    """Finds the relevant frames on the source's thread, and demodulates them on workers."""

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._counts = context.counts
        self._symbol_samples = context.geometry.sample_rate / SYMBOL_RATE
        self._limits: defaultdict[float, TokenBucket] = defaultdict(
            partial(TokenBucket, rate_per_s=_SYMBOLS_PER_S, capacity=_SYMBOL_CAPACITY)
        )
        self._repeat_limit = TokenBucket(rate_per_s=_REPEAT_SYMBOLS_PER_S, capacity=_REPEAT_SYMBOL_CAPACITY)
        self._beacon_cache = BeaconCache()
        self._scanner: _SegmentScanner | None = None
        self._now_s = 0.0  # the end of the last planned epoch

    def plan_searches(self, epoch: IqEpoch, offsets_hz: tuple[float, ...]) -> Sequence[Search]:
        if epoch.center_hz > _MAX_CENTER_HZ:
            return ()
        if self._scanner is None or self._scanner.history is not epoch.history:
            self._scanner = _SegmentScanner(self._context, epoch.history, offsets_hz)
        frames = self._scanner.collect_frames(epoch)
        if epoch.is_last:
            self._scanner = None  # releases the segment's samples
        self._now_s = epoch.end_s
        if not frames:
            return ()
        ordinary_frames = self._beacon_cache.get_ordinary_frames(self._now_s)
        searches = (self._create_search(frame, offset_hz, epoch, ordinary_frames) for frame, offset_hz in frames)
        return [search for search in searches if search]

    def apply_results(self, results: Sequence[SearchResult]) -> None:
        payloads = [frame.payload for result in results for frame in result.frames]
        self._beacon_cache.add_decoded_frames(payloads, self._now_s)

    def mark_drone_frames(self, payloads: Sequence[bytes]) -> None:
        self._beacon_cache.add_drone_frames(payloads, self._now_s)

    def _create_search(
        self, frame: AcquiredFrame, offset_hz: float, epoch: IqEpoch, ordinary_frames: OrdinaryFrames
    ) -> Search | None:
        """Return the demodulation of `frame`, or None if it is truncated or its budget is spent."""
        if frame.stop > epoch.history.stop + self._symbol_samples:
            self._counts["dsss_frames_truncated"] += 1
            return None
        symbol_count = round((frame.stop - frame.start) / self._symbol_samples)
        is_repeat = ordinary_frames.has_frame(frame.mac_header, frame.size - FCS_SIZE)
        limit = self._repeat_limit if is_repeat else self._limits[epoch.center_hz + offset_hz]
        limit.refill_tokens(epoch.end_s)
        if limit.token_count < symbol_count:
            self._counts["dsss_repeats_skipped" if is_repeat else "dsss_frames_over_budget"] += 1
            return None
        limit.acquire_tokens(symbol_count)
        stop = math.floor(frame.stop + MARGIN_SYMBOLS * self._symbol_samples)
        samples = epoch.history.get_samples(frame.first_sample, stop)
        start_s = epoch.get_time_s(round(frame.start))
        return partial(_receive_frame, frame, samples, offset_hz, start_s, symbol_count / SYMBOL_RATE)


def _receive_frame(
    frame: AcquiredFrame, samples: Array, offset_hz: float, start_s: float, duration_s: float
) -> SearchResult:
    payload, snr = demodulate_frame(frame, samples)
    if payload is None:
        return SearchResult((), {"dsss_bad_checksums": 1})
    received = ReceivedFrame(payload, f"DSSS {frame.rate_mbps} Mb/s", offset_hz, start_s, duration_s, snr)
    return SearchResult((received,), {"dsss_frames": 1})


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    geometry = context.geometry
    levels = np.ones((1, geometry.bin_count // TILE_BINS), np.float32)
    for dtype in dtypes:
        BarkerSearch(geometry, (0.0,)).find_peaks(np.zeros((geometry.row_samples, 2), dtype), 0, levels)
    warm_up_demodulator(get_channel_filter(geometry.sample_rate, 0.0))


SPEC = ReceiverSpec(
    create_receiver=DsssReceiver,
    min_sample_rate=_MIN_SAMPLE_RATE,
    min_edge_distance_hz=_MIN_EDGE_DISTANCE_HZ,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "dsss_frames": "802.11b management frames with a good checksum",
        "dsss_bad_checksums": "802.11b management frames with a good header and a wrong checksum",
        "dsss_frames_truncated": "802.11b management frames that a retune or the end of the samples cut short",
        "dsss_frames_over_budget": "802.11b management frames that the rate limit skipped",
        "dsss_repeats_skipped": "802.11b beacons that were skipped because their last one named no drone",
        "dsss_peaks_irrelevant": "Candidate 802.11b frames that were skipped for their length, rate or type",
        "dsss_peaks_without_header": "Candidate 802.11b frames in which no valid header was found",
    },
)
