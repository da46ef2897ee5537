"""The OFDM receiver's state for one source: which samples are still to be searched, and the budgets.

Timings: 16 us of training, a 4 us SIGNAL symbol and 4 us data symbols, on 52 carriers that span 16.6 MHz. DJI's
Remote ID beacon is 151 bytes at 6 Mb/s, and lasts 228 us.

Checked by tests/rf/detectors/test_wifi_ofdm.py and tools/evaluate_demodulators.py, on simulated frames and on the real
frames of the recordings rf/wifi/dot11* and remote_id/iq/dot11*.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.rf.detectors.base import DetectorContext
from dronewatch.rf.detectors.wifi.beacon_cache import BeaconCache
from dronewatch.rf.detectors.wifi.mac_header import MAX_FRAME_SIZE
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.rf.detectors.wifi.ofdm.activity import LEAD_ROWS, find_activity, get_level_tiles, select_sample_ranges
from dronewatch.rf.detectors.wifi.ofdm.filter_bank import get_filter_bank
from dronewatch.rf.detectors.wifi.ofdm.search import Budget, MaskedRange, SearchWindow, WindowSearch, search_window
from dronewatch.rf.detectors.wifi.receiver import Receiver, ReceiverSpec, Search, SearchResult
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.token_bucket import TokenBucket

# Carriers outside the passband are erasures. At 6 Mb/s, this rate costs about 6 dB, and this distance about 3 dB.
_MIN_SAMPLE_RATE = 10e6
_MIN_EDGE_DISTANCE_HZ = 4e6
# A crowded channel has about 2000 preambles a second. The bytes are those of 600 Remote ID beacons, and of the
# repeated beacons of one access point.
_TOKENS_PER_S = Budget(preambles=4000, masked_ranges=300, priority_bytes=150e3, ordinary_bytes=5e3)
_CAPACITY_S = 0.5
# The search lags the samples by the longest frame, so that every frame is complete when its preamble is found. That is
# less than the rows that each epoch's spectrogram repeats.
_MAX_FRAME_DURATION_S = frame.RATES[0].compute_duration_s(MAX_FRAME_SIZE)
# Neighbouring windows both search this many rows past their boundary, and so agree on the preambles near it.
_CONTEXT_ROWS = 1
# A masked range covers the rows from before its onset's lead to after the onset.
_MASKED_ROWS = LEAD_ROWS + 2
# In a narrower passband there is hardly room for another signal beside the channel.
_MIN_MASKING_SAMPLE_RATE = 22e6


class OfdmReceiver(Receiver):
    def __init__(self, context: DetectorContext) -> None:
        self._geometry = context.geometry
        self._lag_rows = 1 + math.ceil(_MAX_FRAME_DURATION_S * self._geometry.sample_rate / self._geometry.row_samples)
        self._buckets = [TokenBucket(rate_per_s=rate, capacity=rate * _CAPACITY_S) for rate in _TOKENS_PER_S]
        self._cache = BeaconCache()
        self._end_s = 0.0
        # Rows of the segment: the first that has not been searched, and the first of the next epoch.
        self._next_row = self._epoch_row = 0

    def plan_searches(self, epoch: IqEpoch, offsets_hz: tuple[float, ...]) -> Sequence[Search]:
        self._end_s = epoch.end_s
        row_count = math.ceil(epoch.history.stop / self._geometry.row_samples)
        first_row = self._next_row
        stop_row = row_count if epoch.is_last else max(first_row, row_count - self._lag_rows)
        # Only the samples around the boundary between two epochs are copied.
        split_row = min(self._epoch_row + _CONTEXT_ROWS, stop_row) if self._epoch_row else first_row
        self._next_row, self._epoch_row = (0, 0) if epoch.is_last else (stop_row, row_count)

        ranges, onsets = _find_search_rows(epoch, offsets_hz, row_count)
        if not len(ranges):
            return ()
        for bucket in self._buckets:
            bucket.refill_tokens(epoch.end_s)
        budget = Budget(*(bucket.token_count for bucket in self._buckets))
        ordinary_frames = self._cache.get_ordinary_frames(epoch.end_s)
        windows = (
            self._create_window(epoch, offsets_hz, ranges, onsets, rows)
            for rows in ((first_row, split_row), (split_row, stop_row))
        )
        return [partial(search_window, window, budget, ordinary_frames) for window in windows if window]

    def apply_results(self, results: Sequence[SearchResult]) -> None:
        for result in results:
            self._cache.add_decoded_frames((received.payload for received in result.frames), self._end_s)
            for bucket, cost in zip(self._buckets, result.costs, strict=True):
                bucket.token_count -= cost

    def mark_drone_frames(self, payloads: Sequence[bytes]) -> None:
        self._cache.add_drone_frames(payloads, self._end_s)

    def _create_window(
        self, epoch: IqEpoch, offsets_hz: tuple[float, ...], ranges: Array, onsets: Array, rows: tuple[int, int]
    ) -> SearchWindow | None:
        """Return the window for the preambles that start in `rows`, or None if none of them is active."""
        first_row, stop_row = rows
        origin_row = max(first_row - _CONTEXT_ROWS, 0)
        row_samples = self._geometry.row_samples
        ranges = select_sample_ranges(ranges, origin_row, stop_row + _CONTEXT_ROWS, row_samples)
        if first_row == stop_row or not len(ranges):
            return None
        origin = origin_row * row_samples
        masked_starts = (
            ((row - _MASKED_ROWS + 1.5) * row_samples - origin, channel_index)
            for row, channel_index in onsets.tolist()
            if first_row <= row <= stop_row + LEAD_ROWS
        )
        return SearchWindow(
            samples=epoch.history.get_samples(origin, (stop_row + self._lag_rows) * row_samples),
            start_s=epoch.get_time_s(origin),
            bank=get_filter_bank(self._geometry.sample_rate, offsets_hz),
            ranges=ranges,
            masked_ranges=[
                MaskedRange(int(start), int(start) + _MASKED_ROWS * row_samples, channel_index)
                for start, channel_index in masked_starts
            ],
            start_limits=(
                float(first_row * row_samples - origin) if first_row else -math.inf,
                float(stop_row * row_samples - origin),
            ),
        )


def _find_search_rows(epoch: IqEpoch, offsets_hz: tuple[float, ...], row_count: int) -> tuple[Array, Array]:
    """Return `find_activity`'s ranges and onsets in rows of the segment, which so far has `row_count` rows."""
    geometry = epoch.geometry
    if epoch.noise_floor is None or not len(epoch.wideband_levels):
        return np.array([(0, row_count)]), np.zeros((0, 2), np.int64)
    origin_row = epoch.origin_sample // geometry.row_samples
    max_onset_count = len(epoch.power) if geometry.sample_rate >= _MIN_MASKING_SAMPLE_RATE else 0
    spectrogram = (epoch.wideband_levels, epoch.power, epoch.noise_floor.bin_powers)
    ranges, onsets = find_activity(*spectrogram, get_level_tiles(geometry, offsets_hz), origin_row, max_onset_count)
    # In a recording without gaps, the first estimate of the noise floor is the level of the frames themselves.
    return ranges if origin_row else np.array([(0, row_count)]), onsets


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    geometry = context.geometry
    bank = get_filter_bank(geometry.sample_rate, (0.0,))
    masked_range = MaskedRange(0, _MASKED_ROWS * geometry.row_samples, 0)
    masked_ranges = [masked_range] if geometry.sample_rate >= _MIN_MASKING_SAMPLE_RATE else []
    for dtype in dtypes:
        samples = np.zeros((masked_range.stop, 2), dtype)
        search = WindowSearch(SearchWindow(samples, 0.0, bank, np.array([(0, len(samples))])))
        search.read_headers(search.find_preambles(masked_ranges))
    power = np.zeros((1, geometry.bin_count), np.float32)
    ranges, _ = find_activity(power, power, power[0], get_level_tiles(geometry, (0.0,)), 0, 0)
    select_sample_ranges(ranges, 0, 0, geometry.row_samples)


SPEC = ReceiverSpec(
    create_receiver=OfdmReceiver,
    min_sample_rate=_MIN_SAMPLE_RATE,
    min_edge_distance_hz=_MIN_EDGE_DISTANCE_HZ,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "ofdm_frames": "Wi-Fi OFDM management frames with a good checksum",
        "ofdm_preambles_over_budget": "Candidate Wi-Fi OFDM preambles that the rate limit skipped",
        "ofdm_frames_over_budget": "Wi-Fi OFDM management frames, possibly a drone's, that the rate limit skipped",
        "ofdm_repeats_skipped": "Wi-Fi OFDM beacons that were skipped because their last one named no drone",
        "ofdm_bad_checksums": "Wi-Fi OFDM management frames with a good header and a wrong checksum",
    },
)
