"""Valid 802.11 OFDM frames at 6 to 54 Mb/s, and everyday traffic that is made of them."""

from dataclasses import replace

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.viterbi import encode_convolutional
from dronewatch.protocols.ieee80211 import CHANNEL_CENTERS_HZ, CHANNEL_WIDTH_HZ, FCS_SIZE, VENDOR_ELEMENT, compute_fcs
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.sim.interferers import WIFI_BEACON_INTERVAL_S, schedule_wifi_exchanges
from dronewatch.sim.ofdm import draw_qam_symbols, modulate_grid
from dronewatch.sim.remote_id_frames import create_beacon, create_element
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.waveform import Rng, Waveform, draw_log_uniform

_RATES = {rate.mbps: rate for rate in frame.RATES}
_MAX_FRAME_SIZE = (1 << frame.SIGNAL_SIZE_BITS) - 1
# Every fourth carrier, with the same total power as the 52 of any other symbol.
_SHORT_TRAINING = np.zeros(len(frame.CARRIERS), complex)
_SHORT_TRAINING[2::4] = np.sqrt(13 / 6) * (1 + 1j) * np.array([1, -1, 1, -1, -1, 1, 0, -1, -1, 1, 1, 1, 1])
# The last symbol continues cyclically for the length of the scene's ramp.
_SUFFIX_LENGTH = 10

_HT_CARRIER_COUNT = 57
_HT_SIGNAL_SYMBOLS = 2
_HT_HEADER_SYMBOLS = _HT_SIGNAL_SYMBOLS + 2  # with its short and its long training symbol
_HT_SYMBOL_COUNT_RANGE = (10, 500)
_QOS_DATA_FRAME_CONTROL = b"\x88\x41"
_DATA_SIZE_RANGE = (60, 1500)
_ACK_FRAME_CONTROL = b"\xd4\x00"
_ACK_BODY_SIZE = 8
_ACK_RATE_MBPS = 24
_WPS_ELEMENT_PREFIX = b"\x00\x50\xf2\x04"
_BEACON_FILLER_RANGE = (120, 250)  # gives beacons of about 190 to 320 bytes
_BEACON_SNR_SPREAD_DB = 5
_DIFS_S = 34e-6  # a station waits this long after the channel becomes idle


def create_ofdm_frame_waveform(payload: bytes, rate_mbps: int = 6) -> Waveform:
    """Return the MAC frame `payload`, to which the FCS is added. Its width, to which SNR refers, is 20 MHz."""
    if rate_mbps not in _RATES:
        raise ValueError(f"rate_mbps={rate_mbps} is not one of {list(_RATES)}")
    if len(payload) + FCS_SIZE > _MAX_FRAME_SIZE:
        raise ValueError(f"payload has {len(payload)} bytes, and the limit is {_MAX_FRAME_SIZE - FCS_SIZE}")
    rate = _RATES[rate_mbps]

    def generate_samples(rng: Rng) -> Array:
        samples = modulate_frame(payload + compute_fcs(payload), rate, int(rng.integers(frame.SCRAMBLER_PERIOD)))
        return np.concatenate([samples, samples[-frame.FFT_SIZE :][:_SUFFIX_LENGTH]])

    duration_s = rate.compute_duration_s(len(payload) + FCS_SIZE) + _SUFFIX_LENGTH / frame.SAMPLE_RATE
    return Waveform("wifi_ofdm", CHANNEL_WIDTH_HZ, duration_s, frame.SAMPLE_RATE, generate_samples)


def create_ht_frame_waveform(data_symbol_count: int) -> Waveform:
    """Return an 802.11n frame: a valid legacy header that signals 6 Mb/s and its duration, and then random symbols."""
    symbol_count = _HT_HEADER_SYMBOLS + data_symbol_count
    signalled_size = (frame.RATES[0].data_bits_per_symbol * symbol_count - frame.SERVICE_BITS - frame.TAIL_BITS) // 8

    def generate_samples(rng: Rng) -> Array:
        ht_signal = 1j * draw_qam_symbols(rng, (_HT_SIGNAL_SYMBOLS, len(frame.DATA_INDICES)), bits_per_symbol=1)
        data = draw_qam_symbols(rng, (data_symbol_count, _HT_CARRIER_COUNT), bits_per_symbol=int(rng.choice([2, 4, 6])))
        return np.concatenate(
            [
                _modulate_header(frame.RATES[0], signalled_size),
                _modulate_symbols(np.vstack([_add_pilots(ht_signal, 1), _SHORT_TRAINING, frame.LONG_TRAINING])),
                _modulate_symbols(data * np.sqrt(len(frame.CARRIERS) / _HT_CARRIER_COUNT)),
            ]
        )

    duration_s = frame.RATES[0].compute_duration_s(signalled_size)
    return Waveform("wifi_ofdm", CHANNEL_WIDTH_HZ, duration_s, frame.SAMPLE_RATE, generate_samples)


def draw_access_point_beacon(rng: Rng) -> bytes:
    """Draw the beacon, without its FCS, of an access point that is no drone. Its address is locally administered."""
    filler = create_element(VENDOR_ELEMENT, _WPS_ELEMENT_PREFIX + rng.bytes(int(rng.integers(*_BEACON_FILLER_RANGE))))
    return create_beacon(f"Home-{rng.bytes(2).hex()}", (b"\x02" + rng.bytes(5)).hex(":"), elements=filler)


def create_wifi_traffic(
    context: SceneContext,
    snr_db: float,
    *,
    airtime: float = 0.3,
    center_hz: float | None = None,
    access_point_count: int = 5,
) -> list[Transmitter]:
    """Acknowledged data frames, half of them 802.11n and half legacy at any rate, and beacons at 6 Mb/s.

    They occupy about `airtime` of the channel at `center_hz`, by default one in the passband. Data frames defer to the
    beacons.
    """
    rng = context.rng
    if center_hz is None:
        center_hz = context.choose_channel(list(CHANNEL_CENTERS_HZ.values()), width_hz=CHANNEL_WIDTH_HZ)
    packets = []
    for rate_mbps in _RATES:
        body = rng.bytes(round(draw_log_uniform(rng, *_DATA_SIZE_RANGE)))
        packets.append(create_ofdm_frame_waveform(_QOS_DATA_FRAME_CONTROL + body, rate_mbps))
        packets.append(create_ht_frame_waveform(round(draw_log_uniform(rng, *_HT_SYMBOL_COUNT_RANGE))))
    ack = create_ofdm_frame_waveform(_ACK_FRAME_CONTROL + rng.bytes(_ACK_BODY_SIZE), _ACK_RATE_MBPS)
    stations = schedule_wifi_exchanges(context, packets, ack, center_hz, snr_db=snr_db, airtime=airtime)

    access_points = []
    for _ in range(access_point_count):
        access_point = context.create_transmitter(
            "wifi",
            create_ofdm_frame_waveform(draw_access_point_beacon(rng)),
            context.draw_periodic_times(WIFI_BEACON_INTERVAL_S),
            center_hz,
            snr_db=snr_db + _BEACON_SNR_SPREAD_DB * rng.uniform(-1, 1),
        )
        access_points.append(access_point)
        stations = [_remove_collisions(station, access_point) for station in stations]
    return stations + access_points


def modulate_frame(mac_frame: bytes, rate: frame.Rate, scrambler_position: int) -> Array:
    """Return the samples at 20 MS/s of `mac_frame`, which includes its FCS."""
    bits = np.zeros(rate.count_data_symbols(len(mac_frame)) * rate.data_bits_per_symbol, np.uint8)
    tail_start = frame.SERVICE_BITS + 8 * len(mac_frame)
    bits[frame.SERVICE_BITS : tail_start] = np.unpackbits(np.frombuffer(mac_frame, np.uint8), bitorder="little")
    bits ^= np.resize(np.roll(frame.SCRAMBLING_SEQUENCE, -scrambler_position), len(bits))
    bits[tail_start : tail_start + frame.TAIL_BITS] = 0
    data = _modulate_symbols(_add_pilots(_map_bits(bits, rate), 1))
    return np.concatenate([_modulate_header(rate, len(mac_frame)), data])


def _modulate_header(rate: frame.Rate, frame_size: int) -> Array:
    """Return both training fields and SIGNAL."""
    word = rate.signal_code | frame_size << frame.SIGNAL_SIZE_START
    word |= word.bit_count() % 2 << frame.SIGNAL_SIZE_START + frame.SIGNAL_SIZE_BITS
    signal_bits = word >> np.arange(frame.RATES[0].data_bits_per_symbol) & 1
    field_indices = np.arange(-frame.TRAINING_FIELD_LENGTH, 0) % frame.FFT_SIZE
    training_fields = [
        modulate_grid(carriers[None], frame.FFT_SIZE, [0])[field_indices]
        for carriers in (_SHORT_TRAINING, frame.LONG_TRAINING)
    ]
    return np.concatenate([*training_fields, _modulate_symbols(_add_pilots(_map_bits(signal_bits, frame.RATES[0]), 0))])


def _map_bits(bits: Array, rate: frame.Rate) -> Array:
    """Encode, puncture, interleave and map `bits` to data carriers, shape (symbols, 48), of unit mean power."""
    coded_bits = encode_convolutional(bits, frame.CODE_TAPS).reshape(-1, 2 * rate.data_bits_per_symbol)
    axis_count = min(rate.bits_per_carrier, 2)
    bits_per_axis = rate.bits_per_carrier // axis_count
    gray_bits = coded_bits[:, rate.compute_bit_order()].reshape(len(coded_bits), -1, axis_count, bits_per_axis)
    level_indices = np.bitwise_xor.accumulate(gray_bits, axis=-1) @ (1 << np.arange(bits_per_axis)[::-1])
    level_count = 1 << bits_per_axis
    levels = (2 * level_indices - level_count + 1) / np.sqrt(axis_count * (level_count**2 - 1) / 3)
    carriers: Array = levels @ np.array([1, 1j])[:axis_count]
    return carriers


def _add_pilots(data_carriers: Array, first_symbol: int) -> Array:
    grid = np.zeros((len(data_carriers), len(frame.CARRIERS)), complex)
    grid[:, frame.DATA_INDICES] = data_carriers
    polarities = frame.PILOT_POLARITIES.take(first_symbol + np.arange(len(grid)), mode="wrap")
    grid[:, frame.PILOT_INDICES] = np.outer(polarities, frame.PILOT_VALUES)
    return grid


def _modulate_symbols(grid: Array) -> Array:
    return modulate_grid(grid, frame.FFT_SIZE, [frame.PREFIX_LENGTH] * len(grid))


def _remove_collisions(station: Transmitter, access_point: Transmitter) -> Transmitter:
    """Return `station` without the bursts that come within a DIFS of one of `access_point`'s."""
    started_counts = np.searchsorted(access_point.starts_s, station.starts_s + station.durations_s + _DIFS_S)
    ended_counts = np.searchsorted(access_point.starts_s + access_point.durations_s, station.starts_s - _DIFS_S)
    is_clear = started_counts == ended_counts
    return replace(
        station,
        starts_s=station.starts_s[is_clear],
        centers_hz=station.centers_hz[is_clear],
        waveform_indices=station.waveform_indices[is_clear],
    )
