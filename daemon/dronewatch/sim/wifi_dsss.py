"""Valid 802.11b frames, and the everyday traffic that consists of them."""

import math

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.protocols.ieee80211 import CHANNEL_CENTERS_HZ, CHANNEL_WIDTH_HZ, VENDOR_ELEMENT, compute_fcs
from dronewatch.protocols.ieee80211_dsss import (
    DELIMITER_BIT_COUNT,
    DQPSK_STEPS,
    LONG_PREAMBLE,
    PLCP_HEADER_SIZE,
    SCRAMBLER_DELAYS,
    SHORT_PREAMBLE,
    SYMBOL_RATE,
    PlcpHeader,
    Preamble,
    encode_plcp_header,
)
from dronewatch.sim.remote_id_frames import create_beacon, create_element
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.single_carrier import DSSS_SAMPLE_RATE, shape_pulses, spread_dsss_symbols
from dronewatch.sim.waveform import Rng, Waveform

_BARKER_RATES_MBPS = (1, 2)
_CCK_RATES_MBPS = (5.5, 11)
# The scrambler's initial state, most recent bit first. The standard has one for each preamble.
_SCRAMBLER_SEEDS = {LONG_PREAMBLE: (1, 1, 0, 1, 1, 0, 0), SHORT_PREAMBLE: (0, 0, 1, 1, 0, 1, 1)}
# In the service field at 11 Mb/s: the duration, which is rounded up, has room for one more byte than the frame has.
_LENGTH_EXTENSION = 0x80

_BEACON_INTERVAL_S = 102.4e-3
_SIFS_S = 10e-6  # between a frame and its acknowledgement
_DIFS_S = 50e-6  # the least idle time before any other frame
_SNR_SPREAD_DB = 4.5  # each access point is up to this far from the given SNR
_VENDOR_PREFIX = bytes.fromhex("0050f204")  # Wi-Fi Protected Setup
_DATA_FRAME_CONTROL = bytes.fromhex("0842")  # encrypted, from an access point
_ACK_FRAME_CONTROL = bytes.fromhex("d400")
_ACK_BODY_SIZE = 8


def create_dsss_frame_waveform(
    frame: bytes,
    *,
    rate_mbps: float = 1,
    is_short_preamble: bool = False,
    roll_off: float = 0.5,
    clock_ppm: float = 0.0,
) -> Waveform:
    """Return the MAC `frame`, to which the FCS is added. Its SNR refers to 20 MHz.

    At 5.5 and 11 Mb/s the preamble and the PLCP header are valid, and random chips replace the frame. `roll_off` is
    that of the chips' root-raised-cosine spectrum, and `clock_ppm` is the error of the chip clock alone.
    """
    if rate_mbps not in _BARKER_RATES_MBPS + _CCK_RATES_MBPS:
        raise ValueError(f"rate_mbps must be 1, 2, 5.5 or 11, not {rate_mbps}")
    preamble = SHORT_PREAMBLE if is_short_preamble else LONG_PREAMBLE
    symbols = _modulate_symbols(frame + compute_fcs(frame), rate_mbps, preamble)
    first_cck_symbol = preamble.symbol_count if rate_mbps in _CCK_RATES_MBPS else None
    clock_ratio = 1 + 1e-6 * clock_ppm

    def generate_samples(rng: Rng) -> Array:
        return shape_pulses(spread_dsss_symbols(symbols, rng, first_cck_symbol=first_cck_symbol), roll_off=roll_off)

    duration_s = len(symbols) / SYMBOL_RATE / clock_ratio
    return Waveform("wifi_dsss", CHANNEL_WIDTH_HZ, duration_s, DSSS_SAMPLE_RATE * clock_ratio, generate_samples)


def create_dsss_beacon_waveform(rng: Rng) -> Waveform:
    """Return the beacon of an everyday access point: 1 Mb/s, and 1.1 to 2.8 ms."""
    address = bytes((0x02, *rng.bytes(5))).hex(":")
    element = create_element(VENDOR_ELEMENT, _VENDOR_PREFIX + rng.bytes(int(rng.integers(40, 250))))
    beacon = create_beacon(f"Home-{rng.integers(10000):04}", address, elements=element)
    return create_dsss_frame_waveform(beacon, roll_off=rng.uniform(0.5, 1))


def create_dsss_traffic(
    context: SceneContext,
    snr_db: float,
    *,
    center_hz: float = CHANNEL_CENTERS_HZ[6],
    access_point_count: int = 5,
    airtime: float = 0.15,
) -> list[Transmitter]:
    """Access points that share a channel without collisions: beacons, and acknowledged data frames at every rate.

    Each access point's beacons occupy about 2% of the time. Data frames fill the remainder of `airtime`, if any.
    """
    rng = context.rng
    beacons = [create_dsss_beacon_waveform(rng) for _ in range(access_point_count)]
    data_frames = [_create_data_waveform(rng, rate_mbps) for rate_mbps in _BARKER_RATES_MBPS + 2 * _CCK_RATES_MBPS]
    ack = create_dsss_frame_waveform(_ACK_FRAME_CONTROL + rng.bytes(_ACK_BODY_SIZE))
    waveforms = [*beacons, *data_frames, ack]

    # Each request has the time at which a frame is ready, its access point and its index in `waveforms`.
    requests = [
        (ready_s, index, index)
        for index in range(access_point_count)
        for ready_s in context.draw_periodic_times(_BEACON_INTERVAL_S).tolist()
    ]
    data_airtime = max(0, airtime - sum(beacon.duration_s for beacon in beacons) / _BEACON_INTERVAL_S)
    exchange_s = sum(frame.duration_s for frame in data_frames) / len(data_frames) + ack.duration_s
    requests += [
        (ready_s, int(rng.integers(access_point_count)), access_point_count + int(rng.integers(len(data_frames))))
        for ready_s in context.draw_poisson_times(data_airtime / exchange_s).tolist()
    ]

    schedule = []
    busy_until_s = -math.inf
    for ready_s, sender_index, waveform_index in sorted(requests):
        start_s = max(ready_s, busy_until_s + _DIFS_S)
        schedule.append((start_s, sender_index, waveform_index))
        busy_until_s = start_s + waveforms[waveform_index].duration_s
        if waveform_index >= access_point_count:
            schedule.append((busy_until_s + _SIFS_S, (sender_index + 1) % access_point_count, len(waveforms) - 1))
            busy_until_s += _SIFS_S + ack.duration_s
    starts_s, sender_indices, waveform_indices = np.reshape(schedule, (-1, 3)).T
    # A common clock error keeps the gaps between the frames of different access points.
    clock_ppm = context.draw_clock_ppm()
    return [
        context.create_transmitter(
            "wifi",
            waveforms,
            starts_s[sender_indices == index],
            center_hz,
            snr_db=snr_db + rng.uniform(-_SNR_SPREAD_DB, _SNR_SPREAD_DB),
            waveform_indices=waveform_indices[sender_indices == index].astype(int),
            clock_ppm=clock_ppm,
        )
        for index in range(access_point_count)
    ]


def _create_data_waveform(rng: Rng, rate_mbps: float) -> Waveform:
    frame = _DATA_FRAME_CONTROL + rng.bytes(int(rate_mbps * rng.uniform(40, 130)))
    return create_dsss_frame_waveform(
        frame, rate_mbps=rate_mbps, is_short_preamble=rate_mbps > 1 and rng.random() < 0.5
    )


def _modulate_symbols(frame: bytes, rate_mbps: float, preamble: Preamble) -> Array:
    """Return a symbol for each microsecond. At 5.5 and 11 Mb/s, those after the PLCP header are placeholders."""
    duration_us = math.ceil(8 * len(frame) / rate_mbps)
    service = _LENGTH_EXTENSION if duration_us * rate_mbps >= 8 * (len(frame) + 1) else 0
    header = encode_plcp_header(PlcpHeader(rate_mbps, duration_us), service=service)
    fields = preamble.delimiter.to_bytes(DELIMITER_BIT_COUNT // 8, "little") + header + frame
    bits = [preamble.sync_bit] * preamble.sync_bit_count
    bits += np.unpackbits(np.frombuffer(fields, np.uint8), bitorder="little").tolist()
    header_start = preamble.sync_bit_count + DELIMITER_BIT_COUNT
    preamble_bits, header_bits, frame_bits = np.split(
        _scramble_bits(bits, _SCRAMBLER_SEEDS[preamble]), [header_start, header_start + 8 * PLCP_HEADER_SIZE]
    )
    steps = [
        _map_bits_to_steps(preamble_bits, 1),
        _map_bits_to_steps(header_bits, preamble.header_rate_mbps),
        _map_bits_to_steps(frame_bits, rate_mbps) if rate_mbps in _BARKER_RATES_MBPS else np.zeros(duration_us, int),
    ]
    symbols: Array = 1j ** (np.cumsum(np.concatenate(steps)) % 4)
    return symbols


def _scramble_bits(bits: list[int], seed: tuple[int, ...]) -> Array:
    outputs = list(reversed(seed))
    for bit in bits:
        outputs.append(bit ^ outputs[-SCRAMBLER_DELAYS[0]] ^ outputs[-SCRAMBLER_DELAYS[1]])
    return np.array(outputs[len(seed) :])


def _map_bits_to_steps(bits: Array, rate_mbps: float) -> Array:
    """Return the phase steps in quarter cycles."""
    steps: Array = 2 * bits if rate_mbps == 1 else np.take(DQPSK_STEPS, 2 * bits[0::2] + bits[1::2])
    return steps
