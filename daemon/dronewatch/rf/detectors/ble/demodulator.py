"""Demodulation of one advertising packet whose start is known to within a few hundred microseconds."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64
from dronewatch.dsp.sample_formats import to_complex
from dronewatch.protocols import ble, ble_phy
from dronewatch.protocols.ble_phy import PDU_HEADER_SIZE, SYMBOL_RATE, Phy
from dronewatch.rf.detectors.ble.channel_filter import SAMPLES_PER_SYMBOL, extract_baseband, get_filter_taps
from dronewatch.rf.detectors.ble.header import has_remote_id
from dronewatch.rf.detectors.ble.synchronisation import SyncFit, correlate_differentially, fit_sequence
from dronewatch.rf.detectors.ble.trellis import detect_bits
from dronewatch.rf.detectors.ble.waveforms import get_phy_model, get_search_weights
from dronewatch.rf.snippet import IqSnippet

Status = Literal["decoded", "no_sync", "not_remote_id", "bad_crc", "truncated"]

_1M_SYNC_SYMBOLS = 40
_CODED_ADDRESS_END_SYMBOLS = 336  # the two codings differ from here
_CODED_SYNC_SYMBOLS = 376
_CODED_PHYS: tuple[Phy, ...] = ("Coded S=8", "Coded S=2")
_MAX_BIT_COUNT = 8 * (ble_phy.MAX_PDU_SIZE + ble.CRC_SIZE) + ble_phy.CODED_TAIL_BITS
_MARGIN_SYMBOLS = 8  # for the channel filter and the clock error
SYNC_DURATION_S = (_CODED_SYNC_SYMBOLS + _MARGIN_SYMBOLS) / SYMBOL_RATE
MAX_PACKET_DURATION_S = SYNC_DURATION_S + _MAX_BIT_COUNT * ble_phy.SYMBOLS_PER_BIT["Coded S=8"] / SYMBOL_RATE

# Differential correlations. The best position in random GFSK gives about 0.11, 0.05 and 0.02. At the lowest SNR
# that decodes, a packet gives 0.33, 0.15 and 0.14.
_MIN_1M_CORRELATION = 0.18
_MIN_PREAMBLE_CORRELATION = 0.08
_MIN_CODED_CORRELATION = 0.05
# A sync word's coherence is SNR / (1 + SNR). These are 3 dB and -5 dB, about 4 dB below where packets decode.
_MIN_1M_COHERENCE = 0.66
_MIN_CODED_COHERENCE = 0.24
# The carrier loop's gain per step is this, times the cube root of the SNR and of the squared symbols per step: narrow
# against noise for a weak packet, and wide against the transmitter's drift for a strong one.
_LOOP_GAIN = 0.07
_MAX_LOOP_GAIN = 0.6
_MAX_COHERENCE = 0.999
_INTERFERENCE_POWER_RATIO = 2.0  # relative to the sync word's power; noise alone seldom reaches it
_CHUNK_SYMBOLS = 1024  # converted at a time, so that the samples stay in the processor's cache
# Nearer to the tuning than this, the channel filter passes the receiver's DC offset, which is then subtracted.
_MIN_DC_DISTANCE_HZ = 0.95e6
_DC_ESTIMATE_SYMBOLS = 512
_DECISION_DELAY_BITS = 16  # four constraint lengths


class Demodulation(NamedTuple):
    """What a search found. Only a decoded packet has a `pdu`, and the fields after `duration_s`."""

    status: Status
    duration_s: float = 0.0  # of the packet, or of the part that was demodulated
    pdu: bytes = b""
    phy: Phy = "1M"
    channel_index: int = 0
    start_s: float = 0.0  # from the start of the snippet
    offset_hz: float = 0.0  # of the carrier, from the tuning
    power: float = 0.0  # relative to full scale


class _TruncatedError(Exception):
    """The samples end before the bits that were requested."""


class _Channel:
    """The channel of a snippet, whose samples are converted in short pieces, as they are needed."""

    def __init__(self, snippet: IqSnippet) -> None:
        self.taps = get_filter_taps(snippet.sample_rate)
        self.symbol_samples = snippet.sample_rate / SYMBOL_RATE
        self.stride = self.symbol_samples / SAMPLES_PER_SYMBOL
        self.frequency = 2 * math.pi * snippet.offset_hz / snippet.sample_rate
        self.samples = snippet.samples
        self._dc_offset = np.complex64(0)
        if abs(snippet.offset_hz) < _MIN_DC_DISTANCE_HZ:
            self._dc_offset = to_complex(self.samples[: round(_DC_ESTIMATE_SYMBOLS * self.symbol_samples)]).mean()

    def convert_samples(self, position: float, symbol_count: float) -> tuple[Complex64, int]:
        """Return the input of the filter for `symbol_count` symbols from `position`, and its first index."""
        start = max(0, int(position - _MARGIN_SYMBOLS * self.symbol_samples))
        iq = to_complex(self.samples[start : int(position + (symbol_count + _MARGIN_SYMBOLS) * self.symbol_samples)])
        if self._dc_offset:
            iq -= self._dc_offset
        return iq, start

    def extract_start(self, count: int) -> Complex64:
        """Return the first `count` baseband samples."""
        iq, _ = self.convert_samples(0, count / SAMPLES_PER_SYMBOL)
        return extract_baseband(iq, self.taps, self.stride, 0.0, self.frequency, 0.0, count)

    def fit_sync_word(self, phy: Phy, index: int, radians_per_symbol: float) -> SyncFit:
        """Return the parameters of a sync word that the search found at the baseband sample `index`."""
        model = get_phy_model(phy)
        position = index * self.stride
        iq, start = self.convert_samples(position, len(model.sync_phases) / SAMPLES_PER_SYMBOL)
        frequency = self.frequency + radians_per_symbol / self.symbol_samples
        coherence, position, *other_fields = fit_sequence(
            iq, self.taps, self.stride, position - start, frequency, model.sync_phases, model.sync_solver
        )
        return SyncFit(coherence, start + position, *other_fields)


class _PduReader:
    """Demodulates the bits after a sync word on demand, so that a packet can be abandoned at any byte."""

    def __init__(self, channel: _Channel, phy: Phy, sync: SyncFit) -> None:
        self._channel = channel
        self._model = model = get_phy_model(phy)
        self._symbols_per_bit = ble_phy.SYMBOLS_PER_BIT[phy]
        self._tail_bit_count = 0 if phy == "1M" else ble_phy.CODED_TAIL_BITS
        snr = sync.coherence / (1 - min(sync.coherence, _MAX_COHERENCE))
        loop_gain = min(_LOOP_GAIN * (snr * self._symbols_per_bit**2) ** (1 / 3), _MAX_LOOP_GAIN)
        max_power = _INTERFERENCE_POWER_RATIO * sync.amplitude**2 / sync.coherence
        self._parameters = (sync.modulation_index, sync.amplitude, max_power, loop_gain)
        sync_samples = len(model.sync_phases) * channel.stride
        phase = sync.phase + sync.frequency * sync_samples + sync.modulation_index * model.sync_final_phase
        self._carrier = np.array([sync.position + sync_samples, sync.frequency, phase])
        self._survivors = model.initial_survivors.copy()
        self._decisions = np.empty(_MAX_BIT_COUNT + _DECISION_DELAY_BITS, np.int64)
        self._bits: Array = np.empty(0, np.uint8)

    def get_duration_s(self, pdu_size: int | None = None) -> float:
        """Return the duration of a packet with a PDU of `pdu_size`, or else of the part that has been demodulated."""
        bit_count = len(self._bits) if pdu_size is None else self._count_bits(pdu_size)
        return (len(self._model.sync_phases) / SAMPLES_PER_SYMBOL + bit_count * self._symbols_per_bit) / SYMBOL_RATE

    def read_prefix(self, channel_index: int, size: int) -> bytes:
        """Return the first `size` bytes of the PDU, which are not verified."""
        self._detect_bits(8 * size + _DECISION_DELAY_BITS)
        return self._dewhiten_bytes(channel_index, size)

    def read_pdu(self, channel_index: int) -> bytes | None:
        """Return the whole PDU, or None if its CRC is wrong."""
        pdu_size = PDU_HEADER_SIZE + self.read_prefix(channel_index, PDU_HEADER_SIZE)[1]
        self._detect_bits(self._count_bits(pdu_size))
        data = self._dewhiten_bytes(channel_index, pdu_size + ble.CRC_SIZE)
        pdu, crc = data[:pdu_size], data[pdu_size:]
        # No symbol follows the last bit of a 1M packet, which makes it 6 dB weaker than the others. It is not compared.
        compared_bit_count = 8 * ble.CRC_SIZE - (0 if self._tail_bit_count else 1)
        difference = int.from_bytes(crc, "little") ^ int.from_bytes(ble.compute_crc(pdu), "little")
        return None if difference % (1 << compared_bit_count) else pdu

    def _count_bits(self, pdu_size: int) -> int:
        return 8 * (pdu_size + ble.CRC_SIZE) + self._tail_bit_count

    def _dewhiten_bytes(self, channel_index: int, size: int) -> bytes:
        bits = self._bits[: 8 * size] ^ ble_phy.get_whitening_bits(channel_index)[: 8 * size]
        return np.packbits(bits, bitorder="little").tobytes()

    def _detect_bits(self, bit_count: int) -> None:
        channel = self._channel
        while (first_step := len(self._bits)) < bit_count:
            position = float(self._carrier[0])
            symbol_count = (bit_count - first_step) * self._symbols_per_bit
            if position + (symbol_count - 1) * channel.symbol_samples > len(channel.samples):
                raise _TruncatedError
            symbol_count = min(symbol_count, _CHUNK_SYMBOLS)
            iq, start = channel.convert_samples(position, symbol_count)
            decisions = self._decisions[: first_step + symbol_count // self._symbols_per_bit]
            state = (self._carrier, self._survivors, decisions, first_step)
            self._carrier[0] -= start
            self._bits = detect_bits(iq, channel.taps, channel.stride, *self._model.branches, *self._parameters, *state)
            self._carrier[0] += start


def demodulate_packet(
    snippet: IqSnippet, search_duration_s: float, channel_indices: Sequence[int], *, is_remote_id_only: bool = True
) -> Demodulation:
    """Demodulate the advertising packet that starts in the first `search_duration_s` of `snippet`.

    The whitening of each of `channel_indices` is tried. If `is_remote_id_only`, any other packet is abandoned at the
    first byte that shows it to have no Remote ID.
    """
    channel = _Channel(snippet)
    found = _find_sync_word(channel, round(search_duration_s * SYMBOL_RATE * SAMPLES_PER_SYMBOL))
    if found is None:
        return Demodulation("no_sync")
    phy, sync = found
    reader = _PduReader(channel, phy, sync)
    status: Status = "not_remote_id"
    for channel_index in channel_indices:
        try:
            if is_remote_id_only and not has_remote_id(partial(reader.read_prefix, channel_index)):
                continue
            pdu = reader.read_pdu(channel_index)
        except _TruncatedError:
            status = "truncated"
            continue
        if pdu:
            start_s = sync.position / snippet.sample_rate
            offset_hz = sync.frequency * snippet.sample_rate / (2 * math.pi)
            duration_s = reader.get_duration_s(len(pdu))
            return Demodulation("decoded", duration_s, pdu, phy, channel_index, start_s, offset_hz, sync.amplitude**2)
        if status != "truncated":
            status = "bad_crc"
    return Demodulation(status, reader.get_duration_s())


def _find_sync_word(channel: _Channel, position_count: int) -> tuple[Phy, SyncFit] | None:
    """Search for the advertising access address of either physical layer."""
    preamble_weights = get_search_weights("Coded S=8", ble_phy.CODED_PREAMBLE_SYMBOLS)
    baseband = channel.extract_start(position_count + len(preamble_weights) + SAMPLES_PER_SYMBOL)
    weights = get_search_weights("1M", _1M_SYNC_SYMBOLS)
    correlation, index, carrier_error = correlate_differentially(baseband, weights, position_count)
    if correlation > _MIN_1M_CORRELATION:
        sync = channel.fit_sync_word("1M", index, carrier_error)
        if sync.coherence > _MIN_1M_COHERENCE:
            return "1M", sync
    if correlate_differentially(baseband, preamble_weights, position_count)[0] > _MIN_PREAMBLE_CORRELATION:
        weights = get_search_weights("Coded S=8", _CODED_ADDRESS_END_SYMBOLS)
        baseband = channel.extract_start(position_count + len(weights) + SAMPLES_PER_SYMBOL)
        correlation, index, carrier_error = correlate_differentially(baseband, weights, position_count)
        if correlation > _MIN_CODED_CORRELATION:
            sync, phy = max((channel.fit_sync_word(phy, index, carrier_error), phy) for phy in _CODED_PHYS)
            if sync.coherence > _MIN_CODED_COHERENCE:
                return phy, sync
    return None


def warm_up_demodulator(sample_rate: float, dtype: np.dtype) -> None:
    """Compile the kernels and compute the tables of every physical layer."""
    samples = np.zeros((round(2 * SYNC_DURATION_S * sample_rate), 2), dtype)
    channel = _Channel(IqSnippet(samples, sample_rate, 0.0, ble.CHANNEL_WIDTH_HZ))
    _find_sync_word(channel, 1)
    sync = SyncFit(coherence=0.5, position=0.0, frequency=0.0, phase=0.0, modulation_index=0.5, amplitude=1.0)
    for phy in ble_phy.SYMBOLS_PER_BIT:
        channel.fit_sync_word(phy, 0, 0.0)
        _PduReader(channel, phy, sync).read_prefix(0, PDU_HEADER_SIZE)
