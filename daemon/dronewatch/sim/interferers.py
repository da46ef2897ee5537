"""Non-drone traffic, which must not raise an alert."""

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.sim.analog import create_microwave_waveform
from dronewatch.sim.ofdm import create_lte_waveform, create_wifi_ofdm_waveform
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext, create_channel_grid
from dronewatch.sim.single_carrier import (
    create_fsk_waveform,
    create_lora_waveform,
    create_oqpsk_waveform,
    create_psk_waveform,
    create_wifi_dsss_waveform,
)
from dronewatch.sim.waveform import Waveform, draw_log_uniform

_WIFI_CHANNELS_HZ = np.concatenate(
    (create_channel_grid(2412, 5, 13), create_channel_grid(5180, 20, 8), create_channel_grid(5745, 20, 5))
)
_WIFI_SIFS_S = 16e-6  # between a packet and its acknowledgement
_WIFI_MIN_IDLE_S = 50e-6  # between an acknowledgement and the next packet
_WIFI_FIXED_GAPS_S = 66e-6  # the sum of those two
WIFI_BEACON_INTERVAL_S = 102.4e-3
_WIFI_SNR_OFFSETS_DB = np.array([0, -4.5, 4.5])  # of the access point and the two stations

BLUETOOTH_SLOT_S = 625e-6
_BLUETOOTH_MAX_DURATIONS_S = {1: 366e-6, 3: 1622e-6, 5: 2870e-6}  # by the packet's slot count
BLUETOOTH_ACK_DURATION_S = 126e-6
BLUETOOTH_DEVIATION_HZ = 160e3

_BLE_ADVERTISING_CHANNELS_HZ = np.array([2402e6, 2426e6, 2480e6])
_BLE_DATA_CHANNELS_HZ = np.setdiff1d(create_channel_grid(2402, 2, 40), _BLE_ADVERTISING_CHANNELS_HZ)
_BLE_INTERFRAME_SPACE_S = 150e-6
# Every valid connection interval: 7.5 ms to 4 s.
BLE_INTERVALS_S = 1.25e-3 * np.arange(6, 3201)

_ZIGBEE_BYTE_S = 32e-6
_ZIGBEE_MIN_INTERVAL_S = 4.5e-3  # longer than the longest packet

_MICROWAVE_OFFSET_COUNT = 6  # distinct frequencies of one oven; a scene resamples the burst for each

SUB_GHZ_REGION_BOUNDARY_HZ = 890e6  # between the 868 MHz band and the 915 MHz band
# Bandwidth in Hz and channels.
_LORAWAN_868_PLANS = ((125e3, np.r_[create_channel_grid(867.1, 0.2, 8), 869.525e6]),)
_LORAWAN_915_PLANS = (
    (125e3, create_channel_grid(902.3, 0.2, 64)),
    (500e3, np.r_[create_channel_grid(903, 1.6, 8), create_channel_grid(923.3, 0.6, 8)]),
)
# Bandwidth in Hz and spreading factor, from the default preset to the fastest.
_MESHTASTIC_PRESETS = ((250e3, 11), (250e3, 9), (250e3, 7), (500e3, 7))
_MESHTASTIC_CHANNELS_HZ = np.r_[433.875e6, 869.525e6, create_channel_grid(902.125, 0.25, 104)]


def create_wifi_transmitters(context: SceneContext, snr_db: float, *, airtime: float = 0.3) -> list[Transmitter]:
    """An access point with beacons, and two stations 4.5 dB below and above `snr_db`. Every packet is acknowledged.

    `airtime` is the fraction of the time that packets and acknowledgements occupy.
    """
    rng = context.rng
    center_hz = context.choose_channel(_WIFI_CHANNELS_HZ, width_hz=16.6e6)
    standard = str(rng.choice(["g", "n", "n", "ax"]))
    ack = create_wifi_ofdm_waveform(32e-6)
    packets = [create_wifi_ofdm_waveform(draw_log_uniform(rng, 80e-6, 2.5e-3), standard=standard) for _ in range(12)]
    transmitters = schedule_wifi_exchanges(context, packets, ack, center_hz, snr_db=snr_db, airtime=airtime)

    is_2g4 = center_hz < 3e9
    beacon = create_wifi_dsss_waveform(rng.uniform(1e-3, 3e-3)) if is_2g4 else create_wifi_ofdm_waveform(400e-6)
    beacon_starts_s = context.draw_periodic_times(WIFI_BEACON_INTERVAL_S)
    return [*transmitters, context.create_transmitter("wifi", [beacon], beacon_starts_s, center_hz, snr_db=snr_db)]


def schedule_wifi_exchanges(
    context: SceneContext, packets: list[Waveform], ack: Waveform, center_hz: float, *, snr_db: float, airtime: float
) -> list[Transmitter]:
    """Return three stations that send each other `packets` in random order, each of which `ack` follows."""
    rng = context.rng
    packet_durations_s = np.array([packet.duration_s for packet in packets])
    mean_busy_s = packet_durations_s.mean() + ack.duration_s
    exchange_count = int(1.2 * context.duration_s * airtime / mean_busy_s) + 20  # more than the span can hold
    packet_indices = rng.integers(len(packets), size=exchange_count)
    durations_s = packet_durations_s[packet_indices]
    mean_backoff_s = max(mean_busy_s * (1 / airtime - 1) - _WIFI_FIXED_GAPS_S, 0)
    idle_s = _WIFI_MIN_IDLE_S + rng.exponential(mean_backoff_s, exchange_count)
    ack_ends_s = np.cumsum(idle_s + durations_s + _WIFI_SIFS_S + ack.duration_s)
    packet_ends_s = ack_ends_s - _WIFI_SIFS_S - ack.duration_s
    packet_starts_s = packet_ends_s - durations_s
    ack_starts_s = packet_ends_s + _WIFI_SIFS_S

    station_count = len(_WIFI_SNR_OFFSETS_DB)
    sender_indices = rng.integers(station_count, size=exchange_count)
    transmitters = []
    for station_index, station_snr_db in enumerate(snr_db + _WIFI_SNR_OFFSETS_DB):
        is_sender = sender_indices == station_index
        is_recipient = (sender_indices + 1) % station_count == station_index
        starts_s = np.concatenate((packet_starts_s[is_sender], ack_starts_s[is_recipient]))
        waveform_indices = np.concatenate((packet_indices[is_sender], np.full(is_recipient.sum(), len(packets))))
        transmitter = context.create_transmitter(
            "wifi", [*packets, ack], starts_s, center_hz, snr_db=station_snr_db, waveform_indices=waveform_indices
        )
        transmitters.append(transmitter)
    return transmitters


def create_bluetooth_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A Bluetooth Classic link with music or a call: packets of 1, 3 or 5 slots, with replies on the same channel."""
    rng = context.rng
    slot_count = int(rng.choice([1, 1, 3, 5]))
    duration_s = _BLUETOOTH_MAX_DURATIONS_S[slot_count] * rng.choice([1, rng.uniform(0.7, 1)])
    if rng.random() < 0.4:  # enhanced data rate
        packet = create_psk_waveform(1e6, duration_s)
    else:
        packet = create_fsk_waveform(1e6, BLUETOOTH_DEVIATION_HZ, duration_s)
    is_call = slot_count == 1 and rng.random() < 0.6
    if is_call:
        starts_s = context.draw_periodic_times(BLUETOOTH_SLOT_S * int(rng.choice([2, 4, 6, 12])))
        reply = packet
    else:
        # Packets start on the grid of slot pairs, after a random number of idle pairs.
        pair_starts_s = context.draw_periodic_times(2 * BLUETOOTH_SLOT_S)
        idle_pair_counts = rng.geometric(rng.uniform(0.15, 0.8), len(pair_starts_s)) - 1
        starts_s = pair_starts_s[0] + 2 * BLUETOOTH_SLOT_S * np.cumsum((slot_count + 1) // 2 + idle_pair_counts)
        reply = create_fsk_waveform(1e6, BLUETOOTH_DEVIATION_HZ, BLUETOOTH_ACK_DURATION_S)
    channel_map_hz = rng.choice(create_channel_grid(2402, 1, 79), int(rng.integers(20, 80)), replace=False)
    centers_hz = rng.choice(channel_map_hz, len(starts_s))
    clock_ppm = context.draw_clock_ppm()
    central = context.create_transmitter("bluetooth", packet, starts_s, centers_hz, snr_db=snr_db, clock_ppm=clock_ppm)
    peripheral = context.create_transmitter(
        "bluetooth",
        reply,
        starts_s + slot_count * BLUETOOTH_SLOT_S,
        centers_hz,
        snr_db=snr_db + rng.normal(0, 3),
        clock_ppm=clock_ppm,
    )
    return [central, peripheral]


def create_ble_advertising_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A beacon: one packet per advertising channel, at an interval to which up to 10 ms is added at random."""
    rng = context.rng
    duration_s = rng.uniform(128e-6, 376e-6)
    event_starts_s = context.draw_periodic_times(draw_log_uniform(rng, 0.02, 1))
    event_starts_s = event_starts_s + np.cumsum(rng.uniform(0, 0.01, len(event_starts_s)))
    packet_interval_s = duration_s + rng.uniform(150e-6, 1.2e-3)
    starts_s = (event_starts_s[:, None] + packet_interval_s * np.arange(len(_BLE_ADVERTISING_CHANNELS_HZ))).ravel()
    centers_hz = np.tile(_BLE_ADVERTISING_CHANNELS_HZ, len(event_starts_s))
    waveform = create_fsk_waveform(1e6, 250e3, duration_s)
    return [context.create_transmitter("ble", waveform, starts_s, centers_hz, snr_db=snr_db)]


def create_ble_connection_transmitters(
    context: SceneContext, snr_db: float, *, interval_s: float | None = None
) -> list[Transmitter]:
    """Two devices that exchange one or more packet pairs per connection interval, and then hop."""
    rng = context.rng
    interval_s = interval_s or float(BLE_INTERVALS_S[int(draw_log_uniform(rng, 1, 80)) - 1])
    bit_rate = float(rng.choice([1e6, 1e6, 2e6]))
    # A packet is either empty, at 80 bits, or 10 to 265 bytes long.
    central_duration_s, peripheral_duration_s = (
        float(rng.choice([80, 8 * int(draw_log_uniform(rng, 10, 266))])) / bit_rate for _ in range(2)
    )
    pair_duration_s = central_duration_s + peripheral_duration_s + 2 * _BLE_INTERFRAME_SPACE_S
    pairs_per_event = max(1, min(int(rng.choice([1, 1, 2, 4, 6])), int(interval_s / pair_duration_s)))
    event_starts_s = context.draw_periodic_times(interval_s)
    clock_ppm = context.draw_clock_ppm()
    starts_s = (event_starts_s[:, None] + pair_duration_s * np.arange(pairs_per_event)).ravel()

    channel_count = len(_BLE_DATA_CHANNELS_HZ)
    first_channel_index = rng.integers(channel_count)
    hop_increment = rng.integers(5, 17)
    channel_indices = (first_channel_index + hop_increment * np.arange(len(event_starts_s))) % channel_count
    centers_hz = np.repeat(_BLE_DATA_CHANNELS_HZ[channel_indices], pairs_per_event)

    def create_device(duration_s: float, delay_s: float, device_snr_db: float) -> Transmitter:
        waveform = create_fsk_waveform(bit_rate, bit_rate / 4, duration_s)
        return context.create_transmitter(
            "ble", waveform, starts_s + delay_s, centers_hz, snr_db=device_snr_db, clock_ppm=clock_ppm
        )

    peripheral_snr_db = snr_db + rng.normal(0, 3)
    return [
        create_device(central_duration_s, 0.0, snr_db),
        create_device(peripheral_duration_s, central_duration_s + _BLE_INTERFRAME_SPACE_S, peripheral_snr_db),
    ]


def create_zigbee_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A home network on one channel."""
    rng = context.rng
    packets = [create_oqpsk_waveform(_ZIGBEE_BYTE_S * int(rng.integers(11, 134))) for _ in range(5)]
    starts_s = _remove_close_starts(context.draw_poisson_times(draw_log_uniform(rng, 2, 80)), _ZIGBEE_MIN_INTERVAL_S)
    center_hz = context.choose_channel(create_channel_grid(2405, 5, 16), width_hz=2e6)
    return [context.create_transmitter("zigbee", packets, starts_s, center_hz, snr_db=snr_db)]


def create_lorawan_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """The sensors of a busy gateway, with every packet on a random channel."""
    rng = context.rng
    plans = _LORAWAN_915_PLANS if context.center_hz > SUB_GHZ_REGION_BOUNDARY_HZ else _LORAWAN_868_PLANS
    transmitters = []
    for width_hz, channels_hz in plans:
        packets = [
            create_lora_waveform(width_hz, spreading_factor, rng.uniform(40, 60) * 2**spreading_factor / width_hz)
            for spreading_factor in (7, 7, 8, 9, 10)
        ]
        starts_s = context.draw_poisson_times(draw_log_uniform(rng, 0.5, 10))
        centers_hz = rng.choice(channels_hz, len(starts_s))
        transmitters.append(context.create_transmitter("lorawan", packets, starts_s, centers_hz, snr_db=snr_db))
    return transmitters


def create_meshtastic_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A mesh network on one channel."""
    rng = context.rng
    width_hz, spreading_factor = _MESHTASTIC_PRESETS[rng.integers(len(_MESHTASTIC_PRESETS))]
    packet_durations_s = [symbol_count * 2**spreading_factor / width_hz for symbol_count in (50, 78, 100)]
    packets = [
        create_lora_waveform(width_hz, spreading_factor, duration_s, preamble_symbols=16)
        for duration_s in packet_durations_s
    ]
    max_duration_s = max(packet_durations_s)
    rate_per_s = rng.uniform(0.05, 0.4) / max_duration_s
    starts_s = _remove_close_starts(context.draw_poisson_times(rate_per_s), max_duration_s)
    center_hz = context.choose_channel(_MESHTASTIC_CHANNELS_HZ, width_hz=width_hz)
    return [context.create_transmitter("meshtastic", packets, starts_s, center_hz, snr_db=snr_db)]


def create_meter_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """Utility meters that hop over 64 channels: some at random times, and one at a constant interval."""
    rng = context.rng
    first_channel_mhz = 902.2 if context.center_hz > SUB_GHZ_REGION_BOUNDARY_HZ else 863.1
    channels_hz = create_channel_grid(first_channel_mhz, float(rng.choice([0.1, 0.2, 0.25, 0.4])), 64)
    random_starts_s = context.draw_poisson_times(draw_log_uniform(rng, 1, 40))
    periodic_starts_s = context.draw_periodic_times(float(rng.choice([0.05, 0.1, 0.25, 0.4, 0.7, 1, 2])))
    transmitters = []
    for starts_s in (random_starts_s, periodic_starts_s):
        bit_rate = float(rng.choice([19.2e3, 38.4e3, 50e3, 100e3, 150e3]))
        deviation_hz = bit_rate * rng.uniform(0.25, 0.7)
        bit_count = draw_log_uniform(rng, 200, 1500)
        waveform = create_fsk_waveform(bit_rate, deviation_hz, min(0.04, bit_count / bit_rate))
        centers_hz = rng.choice(channels_hz, len(starts_s))
        transmitters.append(context.create_transmitter("meter", waveform, starts_s, centers_hz, snr_db=snr_db))
    return transmitters


def create_lte_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A cell inside the passband, at any tuning: continuous (FDD), or alternating with its uplink (TDD)."""
    rng = context.rng
    resource_block_count = int(rng.choice([6, 15, 25] if context.width_hz < 8e6 else [25, 50, 100]))
    load = rng.uniform(0, 1)
    waveform = create_lte_waveform(resource_block_count, load=load, subframe_count=int(rng.choice([10, 10, 3, 4])))
    starts_s = context.draw_periodic_times(10e-3 if waveform.duration_s > 5e-3 else 5e-3)  # a frame or a half-frame
    center_hz = context.center_hz + rng.uniform(-0.3, 0.3) * context.width_hz
    return [context.create_transmitter("lte", [waveform] * 2, starts_s, center_hz, snr_db=snr_db, clock_ppm=0)]


def create_microwave_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A microwave oven: one burst per mains cycle, or two for a commercial oven."""
    rng = context.rng
    interval_s = 1 / float(rng.choice([50, 60, 100, 120]))
    duration_s = min(rng.uniform(5e-3, 8.5e-3), 0.75 * interval_s)
    waveform = create_microwave_waveform(duration_s, drift_hz=draw_log_uniform(rng, 1e6, 12e6))
    starts_s = context.draw_periodic_times(interval_s)
    mean_center_hz = context.choose_channel(create_channel_grid(2430, 1, 40), width_hz=0)
    centers_hz = mean_center_hz + rng.choice(rng.normal(0, 0.4e6, _MICROWAVE_OFFSET_COUNT), len(starts_s))
    return [context.create_transmitter("microwave", waveform, starts_s, centers_hz, snr_db=snr_db)]


def _remove_close_starts(starts_s: Array, min_interval_s: float) -> Array:
    """Return the starts that are more than `min_interval_s` after their predecessor."""
    kept_starts_s: Array = starts_s[np.diff(starts_s, prepend=-np.inf) > min_interval_s]
    return kept_starts_s
