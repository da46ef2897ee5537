"""Remote ID over Bluetooth LE: selection of the onsets to demodulate, on every channel in the window.

Timings: a legacy advertisement lasts 376 us on channel 37, 38 or 39. An extended one is on any of the 37 data channels,
and lasts up to 17 ms on the Coded PHY. It carries its own address, so the pointer that announces it is not needed.

Checked by tests/rf/detectors/test_ble.py and tools/evaluate_demodulators.py, on simulated packets and on the
recordings in remote_id/iq.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from dronewatch.decoders.remote_id.decoder import LABEL
from dronewatch.dsp.arrays import Array
from dronewatch.dsp.stft import StftGeometry
from dronewatch.protocols import ble
from dronewatch.results import BurstSpan, Packet
from dronewatch.rf.detectors.base import Coverage, Detector, DetectorContext, DetectorSpec, EpochPlan, RfModels
from dronewatch.rf.detectors.ble import onsets
from dronewatch.rf.detectors.ble.demodulator import (
    MAX_PACKET_DURATION_S,
    SYNC_DURATION_S,
    Demodulation,
    demodulate_packet,
    warm_up_demodulator,
)
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket

MIN_SAMPLE_RATE = 2e6
_CHANNEL_SPACING_HZ = 2e6
_MIN_EDGE_DISTANCE_HZ = 0.4e6  # nearer to the edge of the window, a channel loses part of its main lobe
_DC_BIN_RADIUS = 1  # a DC offset covers these bins on either side
# A packet is searched for from one row before its onset to one row after it, and further by the margin of the onset's
# kind. The search then goes on for the time that a transmitter may send an unmodulated carrier before the preamble.
_ONSET_MARGINS_S = {onsets.SHARP: 5e-6, onsets.WEAK: 55e-6, onsets.BESIDE: 55e-6}
_MAX_CARRIER_LEAD_S = 50e-6
# A token pays for one search, or for this much demodulation, which costs about the same.
_DEMODULATION_S_PER_TOKEN = 0.5e-3
# More than the onsets that fit on one channel, so that no flood on one channel can use up the budget.
_MIN_TOKENS_PER_S = 4000
_TOKENS_PER_CHANNEL_S = 500  # a Bluetooth Classic link at full load uses 10 to 40
_BUDGET_CAPACITY_S = 0.2
_RECENT_PACKET_COUNT = 64
_STATUS_COUNT_KEYS = {
    "no_sync": "ble_bursts_without_address",
    "not_remote_id": "ble_other_advertisements",
    "bad_crc": "ble_crc_errors",
    "truncated": "ble_truncated_packets",
}


class _Channel(NamedTuple):
    offset_hz: float
    indices: Sequence[int]  # whose whitening it may have


class _Window(NamedTuple):
    """The channels of one tuning, in order of frequency."""

    channels: Sequence[_Channel]
    band_bins: Array  # see `find_onsets`


class _Candidate(NamedTuple):
    start: int  # the first sample of the search, in the segment
    start_s: float
    search_duration_s: float
    is_beside: bool  # another signal, in which case it is probably only that signal's leakage
    channel: _Channel
    noise_power: float  # in the channel's width


class BleDetector(Detector):
    """Searches each onset for the advertising access address. A packet that has not ended waits for the next epoch.

    If the budget is short, the channels take turns, so that traffic on some cannot displace the packets on others.
    """

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._geometry = geometry = context.geometry
        self._row_s = row_s = geometry.row_samples / geometry.sample_rate
        self._before_rows = max(1, round(onsets.BEFORE_WINDOW_S / row_s))
        self._after_rows = max(1, int(onsets.AFTER_WINDOW_S / row_s))
        channel_count = min(geometry.sample_rate / _CHANNEL_SPACING_HZ, len(ble.CHANNEL_CENTERS_HZ))
        rate_per_s = max(_MIN_TOKENS_PER_S, _TOKENS_PER_CHANNEL_S * channel_count)
        self._budget = TokenBucket(rate_per_s=rate_per_s, capacity=rate_per_s * _BUDGET_CAPACITY_S)
        self._next_row = 0  # the first row of the segment that has not been searched for onsets
        self._waiting: list[_Candidate] = []
        self._submitted: list[tuple[_Candidate, bool]] = []  # with whether the next epoch adds to its samples
        self._tuning_hz = 0.0
        self._recent_spans: deque[BurstSpan] = deque(maxlen=_RECENT_PACKET_COUNT)

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        window = _get_window(self._geometry, epoch.segment.center_hz)
        if not window.channels:
            return EpochPlan()
        candidates = self._waiting + self._apply_budget(self._find_candidates(window, epoch), epoch.end_s)
        self._tuning_hz = epoch.center_hz
        if epoch.is_last:
            self._next_row = 0
        sample_rate = self._geometry.sample_rate
        self._waiting = []
        self._submitted = []
        analyses = []
        for candidate in candidates:
            start, _, search_duration_s, _, channel, _ = candidate
            if start + (search_duration_s + SYNC_DURATION_S) * sample_rate > epoch.history.stop and not epoch.is_last:
                self._waiting.append(candidate)
                continue
            stop = start + round((search_duration_s + MAX_PACKET_DURATION_S) * sample_rate)
            samples = epoch.history.get_samples(start, stop)
            snippet = IqSnippet(samples, sample_rate, channel.offset_hz, ble.CHANNEL_WIDTH_HZ)
            analyses.append(partial(demodulate_packet, snippet, search_duration_s, channel.indices))
            self._submitted.append((candidate, stop > epoch.history.stop and not epoch.is_last))
        return EpochPlan(analyses=analyses)

    def apply_analyses(self, results: Sequence[Demodulation], end_s: float) -> list[Packet]:
        packets = []
        for (candidate, has_more_samples), result in zip(self._submitted, results, strict=True):
            self._budget.token_count -= result.duration_s // _DEMODULATION_S_PER_TOKEN
            if result.status == "truncated" and has_more_samples:
                self._waiting.append(candidate)
            elif result.status != "decoded":
                self._counts[_STATUS_COUNT_KEYS[result.status]] += 1
            elif packet := self._create_new_packet(candidate, result):
                packets.append(packet)
        return sorted(packets, key=lambda packet: packet.offset_s)

    def _find_candidates(self, window: _Window, epoch: IqEpoch) -> list[_Candidate]:
        geometry = self._geometry
        origin_row = epoch.origin_sample // geometry.row_samples
        first_row = max(0, self._next_row - origin_row)
        # A rise is compared with those after it, so the last rows are searched with the next epoch if there is one.
        stop_row = len(epoch.power) - self._after_rows + 1 - (0 if epoch.is_last else self._before_rows)
        if epoch.noise_floor is None or stop_row <= first_row:
            return []
        self._next_row = origin_row + stop_row
        rows = (first_row, stop_row, self._before_rows, self._after_rows)
        found = onsets.find_onsets(epoch.power, window.band_bins, epoch.noise_floor.bin_powers, *rows)
        candidates = []
        for row, channel_index, kind, cell_noise_power in found.tolist():
            lead_s = self._row_s + _ONSET_MARGINS_S[int(kind)]
            start = (origin_row + int(row)) * geometry.row_samples - round(lead_s * geometry.sample_rate)
            start = max(start, epoch.history.start)
            candidate = _Candidate(
                start=start,
                start_s=epoch.get_time_s(start),
                search_duration_s=2 * lead_s + _MAX_CARRIER_LEAD_S,
                is_beside=kind == onsets.BESIDE,
                channel=window.channels[int(channel_index)],
                noise_power=cell_noise_power * ble.CHANNEL_WIDTH_HZ / geometry.sample_rate,
            )
            candidates.append(candidate)
        return candidates

    def _apply_budget(self, candidates: list[_Candidate], now_s: float) -> list[_Candidate]:
        """Return the candidates for which there are tokens: narrow ones first, and one from each channel in turn."""
        self._budget.refill_tokens(now_s)
        granted_count = self._budget.acquire_tokens(len(candidates)) if self._budget.token_count > 0 else 0
        if granted_count == len(candidates):
            return candidates
        self._counts["ble_checks_over_budget"] += len(candidates) - granted_count
        turn_counts: Counter[tuple[bool, float]] = Counter()
        ranks = {}
        for candidate in candidates:
            key = (candidate.is_beside, candidate.channel.offset_hz)
            turn_counts[key] += 1
            ranks[candidate] = (candidate.is_beside, turn_counts[key], candidate.start)
        return sorted(candidates, key=ranks.__getitem__)[:granted_count]

    def _create_new_packet(self, candidate: _Candidate, result: Demodulation) -> Packet | None:
        """Return the packet, unless a neighbouring onset has already led to it."""
        start_s = candidate.start_s + result.start_s
        span = BurstSpan(start_s, result.duration_s, self._tuning_hz + result.offset_hz, ble.CHANNEL_WIDTH_HZ)
        if any(span.overlaps_span(other) for other in self._recent_spans):
            return None
        self._recent_spans.append(span)
        snr_db = round(10 * math.log10(result.power / candidate.noise_power), 1)
        signal = ble.create_signal(result.channel_index, snr_db=snr_db)
        return Packet(ble.LINK_TYPE, result.pdu, start_s + result.duration_s, signal, span, result.phy)


@lru_cache(maxsize=256)
def _get_window(geometry: StftGeometry, tuning_hz: float | None) -> _Window:
    """Return the channels in the window. An unknown tuning is taken to be on a channel, which may be any of them."""
    if tuning_hz is None:
        channels = [_Channel(0.0, range(len(ble.CHANNEL_CENTERS_HZ)))]
    else:
        max_offset_hz = geometry.sample_rate / 2 - _MIN_EDGE_DISTANCE_HZ
        offsets_hz = [center_hz - tuning_hz for center_hz in ble.CHANNEL_CENTERS_HZ]
        channels = sorted(_Channel(hz, (index,)) for index, hz in enumerate(offsets_hz) if abs(hz) <= max_offset_hz)
    if not channels or geometry.sample_rate < MIN_SAMPLE_RATE:
        return _Window((), np.empty((0, 0), np.uint32))
    band_centers_hz = channels[0].offset_hz + _CHANNEL_SPACING_HZ / 2 * np.arange(-1, 2 * len(channels))
    bins = np.arange(geometry.bin_count)
    bins = bins[np.abs(bins - geometry.bin_count // 2) > _DC_BIN_RADIUS]
    # Distances wrap around the edges of the window, as aliased frequencies do.
    cycles = (geometry.get_offset_hz(bins) - band_centers_hz[:, None]) / geometry.sample_rate
    nearest = np.argsort(np.abs(cycles - np.round(cycles)), kind="stable")
    band_bins = bins[nearest[:, : max(1, round(onsets.BAND_WIDTH_HZ / geometry.bin_hz))]]
    return _Window(channels, np.ascontiguousarray(band_bins, np.uint32))


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    return (
        Coverage(LABEL, (hz, hz), MIN_SAMPLE_RATE, link_type=ble.LINK_TYPE, min_edge_distance_hz=_MIN_EDGE_DISTANCE_HZ)
        for hz in ble.CHANNEL_CENTERS_HZ
    )


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    geometry = context.geometry
    window = _get_window(geometry, None)
    if window.channels:
        power = np.ones((2, geometry.bin_count), np.float32)
        onsets.find_onsets(power, window.band_bins, power[0], 0, 1, 1, 1)
        warm_up_demodulator(geometry.sample_rate, dtypes[0])


SPEC = DetectorSpec(
    create_detector=BleDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "ble_bursts_without_address": "Narrow bursts on a Bluetooth LE channel without the advertising access address",
        "ble_other_advertisements": "Bluetooth LE advertisements that were abandoned because they have no Remote ID",
        "ble_crc_errors": "Bluetooth LE packets with a Remote ID header and a wrong CRC",
        "ble_truncated_packets": "Bluetooth LE packets that a retune, a gap or the end of the samples cut short",
        "ble_checks_over_budget": "Candidate Bluetooth LE packets that the rate limit skipped",
    },
)
