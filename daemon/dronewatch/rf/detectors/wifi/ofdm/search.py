"""The search of a window of samples for OFDM frames: preambles, then headers, then the bodies that matter."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Records
from dronewatch.dsp.baseband import extract_channel
from dronewatch.dsp.fft import get_fast_fft_size
from dronewatch.protocols.ieee80211 import FCS_SIZE
from dronewatch.rf.detectors.wifi.beacon_cache import OrdinaryFrames
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.rf.detectors.wifi.ofdm.demodulator import PREFIX_SYMBOL_COUNT, get_snippet_length, read_frames
from dronewatch.rf.detectors.wifi.ofdm.filter_bank import FilterBank, get_filter_bank
from dronewatch.rf.detectors.wifi.ofdm.preambles import copy_snippets, estimate_dc_offset, find_preambles
from dronewatch.rf.detectors.wifi.ofdm.synchronisation import LEAD_LENGTH
from dronewatch.rf.detectors.wifi.receiver import ReceivedFrame, SearchResult, remove_fcs
from dronewatch.rf.snippet import IqSnippet

_OCCUPIED_WIDTH_HZ = len(frame.CARRIERS) * frame.CARRIER_SPACING_HZ
# A body costs as much as this many more bytes, for its synchronisation and for the decoders.
_FRAME_OVERHEAD_BYTES = 100


class MaskedRange(NamedTuple):
    """Samples in which one channel is to be filtered out and searched alone."""

    start: int
    stop: int
    channel_index: int


class SearchWindow(NamedTuple):
    """Samples, shape (n, 2), in the receiver's format, and where to search them. Indices are into `samples`."""

    samples: Array
    start_s: float  # source time of the first sample
    bank: FilterBank
    ranges: Array  # shape (n, 2)
    masked_ranges: Sequence[MaskedRange] = ()
    # A preamble that starts outside these limits belongs to a neighbouring window.
    start_limits: tuple[float, float] = (-math.inf, math.inf)


class Budget(NamedTuple):
    """The tokens that a search may use, or that it has used."""

    preambles: float = math.inf
    masked_ranges: float = math.inf
    priority_bytes: float = math.inf  # for the frames of drones and of new transmitters
    ordinary_bytes: float = math.inf


def receive_all_frames(
    samples: Array, sample_rate: float, offsets_hz: tuple[float, ...] = (0.0,)
) -> Sequence[ReceivedFrame]:
    """Return the frames of every type in `samples`, shape (n, 2), on the channels at `offsets_hz` from the tuning."""
    window = SearchWindow(samples, 0.0, get_filter_bank(sample_rate, offsets_hz), np.array([(0, len(samples))]))
    search = WindowSearch(window)
    preambles = search.find_preambles(())
    headers = search.read_headers(preambles)
    frames = (search.decode_frame(preambles, headers, index) for index in np.flatnonzero(headers["size"]).tolist())
    return [received for received in frames if received]


def search_window(window: SearchWindow, budget: Budget, ordinary_frames: OrdinaryFrames) -> SearchResult:
    """Return the frames in `window` that may be a drone's, as far as `budget` allows."""
    counts: Counter[str] = Counter()
    search = WindowSearch(window)
    masked_ranges = window.masked_ranges[: _limit_count(len(window.masked_ranges), budget.masked_ranges)]
    found = search.find_preambles(masked_ranges)
    found = found.compress(~found["is_short"])
    preambles = found[: _limit_count(len(found), budget.preambles)]
    counts["ofdm_preambles_over_budget"] = len(found) - len(preambles) + len(window.masked_ranges) - len(masked_ranges)
    frames = []
    priority_bytes = ordinary_bytes = 0
    if len(preambles):
        headers = search.read_headers(preambles)
        sizes = headers["size"].tolist()
        # The order favours short frames, such as Remote ID beacons, and is random enough to exclude no transmitter.
        indices = headers["is_relevant"].nonzero()[0].tolist()
        for index in sorted(indices, key=lambda index: sizes[index] * zlib.crc32(preambles["phase"][index].tobytes())):
            cost = sizes[index] + _FRAME_OVERHEAD_BYTES
            if ordinary_frames.has_frame(headers["prefix"][index].tobytes(), sizes[index] - FCS_SIZE):
                if ordinary_bytes >= budget.ordinary_bytes:
                    counts["ofdm_repeats_skipped"] += 1
                    continue
                ordinary_bytes += cost
            else:
                if priority_bytes >= budget.priority_bytes:
                    counts["ofdm_frames_over_budget"] += 1
                    continue
                priority_bytes += cost
            if received := search.decode_frame(preambles, headers, index):
                frames.append(received)
                counts["ofdm_frames"] += 1
            else:
                counts["ofdm_bad_checksums"] += 1
    return SearchResult(frames, +counts, Budget(len(preambles), len(masked_ranges), priority_bytes, ordinary_bytes))


def _limit_count(count: int, token_count: float) -> int:
    return int(max(0, min(count, token_count)))


class WindowSearch:
    """The steps of the search of one window."""

    def __init__(self, window: SearchWindow) -> None:
        self._window = window
        self._sample_rate = window.bank.sample_rate
        self._values = window.samples.reshape(-1)
        self._dc_offset = estimate_dc_offset(self._values)
        self._lead_samples = round(LEAD_LENGTH * self._sample_rate / frame.SAMPLE_RATE)

    def find_preambles(self, masked_ranges: Sequence[MaskedRange]) -> Records:
        """Return the preambles, PREAMBLE_DTYPE, in the window's ranges and in `masked_ranges`."""
        window = self._window
        preambles = find_preambles(self._values, window.ranges, window.start_limits, self._dc_offset, self._sample_rate)
        if masked_ranges:
            preambles = np.concatenate([preambles, *map(self._search_masked_range, masked_ranges)])
        return preambles

    def read_headers(self, preambles: Records) -> Records:
        """Return a record of HEADER_DTYPE for each of `preambles`."""
        return self._read_frames(preambles, PREFIX_SYMBOL_COUNT, max_size=0)[0]

    def decode_frame(self, preambles: Records, headers: Records, index: int) -> ReceivedFrame | None:
        """Return the frame at `index`, whose header has a size, or None if its FCS is wrong."""
        size, rate_index, channel_index, start, snr, *_ = headers.item(index)
        rate = frame.RATES[rate_index]
        preamble = preambles[index : index + 1].copy()
        preamble["channel_index"] = channel_index
        _, frames = self._read_frames(preamble, rate.count_data_symbols(size), max_size=size)
        payload = remove_fcs(frames.tobytes())
        if payload is None:
            return None
        return ReceivedFrame(
            payload=payload,
            phy=f"OFDM {rate.mbps} Mb/s",
            offset_hz=self._window.bank.offsets_hz.item(channel_index),
            start_s=self._window.start_s + (preambles.item(index)[0] - self._lead_samples + start) / self._sample_rate,
            duration_s=rate.compute_duration_s(size),
            snr=snr,
        )

    def _read_frames(self, preambles: Records, symbol_count: int, *, max_size: int) -> tuple[Records, Array]:
        sample_count = get_snippet_length(symbol_count, self._sample_rate)
        snippets = copy_snippets(self._values, preambles["start"] - self._lead_samples, sample_count, self._dc_offset)
        return read_frames(snippets, preambles, self._window.bank, max_size)

    def _search_masked_range(self, masked_range: MaskedRange) -> Records:
        start = max(masked_range.start, 0)
        size = get_fast_fft_size(masked_range.stop - masked_range.start)
        offset_hz = self._window.bank.offsets_hz.item(masked_range.channel_index)
        snippet = IqSnippet(self._window.samples, self._sample_rate, offset_hz, _OCCUPIED_WIDTH_HZ)
        center_bin = snippet.to_bins(offset_hz, size)
        baseband = extract_channel(
            snippet.compute_spectrum(size, start=start),
            center_bin=center_bin,
            bin_count=snippet.to_bins(snippet.width_hz, size),
            sample_count=size,
        )
        ranges = np.array([(0, size)])
        min_start, max_start = self._window.start_limits
        start_limits = (min_start - start, max_start - start)
        preambles = find_preambles(baseband.view(np.float32), ranges, start_limits, 0j, self._sample_rate)
        preambles["start"] += start
        preambles["phase"] += 2 * np.pi * center_bin / size * preambles["lag"]
        preambles["channel_index"] = masked_range.channel_index
        return preambles
