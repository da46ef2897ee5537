"""Measure the Remote ID demodulators through the whole pipeline, and print the tables of docs/results.md.

.venv/bin/python tools/evaluate_demodulators.py curves|multipath|busy|empty [ROW ...] [--seed N] [--frames N]

Every scene is 20 MS/s in 8 bits. Each frame has random contents, a random time and channel, and a carrier error of up
to 50 kHz. A frame counts if the pipeline reports a detection with exactly its bytes.

curves     The fraction of frames that decode against SNR, in white noise.
multipath  The same, with a new channel for each frame: Rayleigh taps with an exponential profile of 100 ns RMS delay
           spread. The SNR is that of the received frame, so the curves show distortion and not fading.
busy       With 30% Wi-Fi airtime on channel 6 and Bluetooth: the fraction that decodes of the frames that overlap no
           other burst in time and frequency, and each demodulator's share of one core.
empty      Each demodulator's share of one core on noise.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import run_synchronously
from dronewatch.node.processors import ProcessorSettings
from dronewatch.protocols import ble
from dronewatch.rf.detectors.registry import DETECTOR_MODULES, load_detector_specs
from dronewatch.rf.warm_up import warm_up_rf_kernels
from dronewatch.sim import interferers, remote_id_frames
from dronewatch.sim.ble import create_ble_waveform
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.waveform import Rng, Waveform
from dronewatch.sim.wifi_dsss import create_dsss_frame_waveform, create_dsss_traffic
from dronewatch.sim.wifi_ofdm import create_ofdm_frame_waveform, create_wifi_traffic

SAMPLE_RATE = 20e6
WIFI_CENTER_HZ = 2437e6
BLE_TUNING_HZ = 2431e6  # the window holds channel 38, nine data channels and most of Wi-Fi channel 6
BLE_CHANNEL_INDICES = [index for index, hz in enumerate(ble.CHANNEL_CENTERS_HZ) if abs(hz - BLE_TUNING_HZ) <= 9e6]
MAX_CARRIER_ERROR_HZ = 50e3
MAX_CLOCK_ERROR_PPM = 20
GAP_RANGE_S = (2e-3, 4e-3)  # between frames
TAP_DELAYS_S = 25e-9 * np.arange(32)
DELAY_SPREAD_S = 100e-9
BUSY_WIFI_SNR_DB = 15
# The two kinds of traffic are independent, and together occupy 30% of the time. DSSS is mostly five networks' beacons.
BUSY_OFDM_AIRTIME = 0.2
BUSY_DSSS_AIRTIME = 0.125
BUSY_BLUETOOTH_SNR_DB = 20
BUSY_FRAME_INTERVAL_S = 20e-3  # the least mean time between frames
EMPTY_DURATION_S = 3.0
DEMODULATOR_NAMES = ("ble", "wifi")  # packages under rf/detectors


class Frame(NamedTuple):
    payload: bytes  # as in `Packet`
    waveform: Waveform
    center_hz: float


class Row(NamedTuple):
    create_frame: Callable[[Rng], Frame]
    tuning_hz: float
    snrs_db: Sequence[float]  # in the width of the frame's waveform
    busy_snr_db: float


def draw_aircraft_state(rng):
    return remote_id_frames.AircraftState(
        serial=f"1581F6N8A{rng.integers(10**11):011d}",
        latitude=rng.uniform(-60, 60),
        longitude=rng.uniform(-179, 179),
        height_m=rng.uniform(0, 120),
        speed_m_s=rng.uniform(0, 20),
    )


def create_ble_frame(phy, rng):
    """Return a 376 us legacy advertisement or a 246-byte Coded PDU, with a modulation index of 0.45 to 0.55."""
    messages = remote_id_frames.encode_messages(draw_aircraft_state(rng))
    options = {"address": rng.bytes(6).hex(":"), "counter": int(rng.integers(256))}
    if phy == "1M":
        pdu = remote_id_frames.create_legacy_pdu(messages[rng.integers(2)], **options)
    else:
        pdu = remote_id_frames.create_aux_adv_ind(remote_id_frames.encode_pack(messages * 3), **options)
    channel_index = int(rng.choice(BLE_CHANNEL_INDICES))
    clock_ppm = MAX_CLOCK_ERROR_PPM * rng.uniform(-1, 1)
    waveform = create_ble_waveform(
        pdu, channel_index, phy, modulation_index=rng.uniform(0.45, 0.55), clock_ppm=clock_ppm
    )
    return Frame(pdu, waveform, ble.CHANNEL_CENTERS_HZ[channel_index])


def create_wifi_frame(create_waveform, rng):
    """Return DJI's 151-byte beacon on channel 6. `create_waveform` takes the frame without its FCS."""
    beacon = remote_id_frames.create_dji_beacon(draw_aircraft_state(rng), counter=int(rng.integers(256)))
    return Frame(beacon, create_waveform(beacon), WIFI_CENTER_HZ)


def create_ofdm_frame(rate_mbps, rng):
    return create_wifi_frame(partial(create_ofdm_frame_waveform, rate_mbps=rate_mbps), rng)


def create_dsss_frame(rate_mbps, rng):
    """Return a beacon with a roll-off of 0.5 to 1. At 2 Mb/s, half of them have the short preamble."""
    create_waveform = partial(
        create_dsss_frame_waveform,
        rate_mbps=rate_mbps,
        is_short_preamble=rate_mbps == 2 and rng.random() < 0.5,
        roll_off=rng.uniform(0.5, 1),
        clock_ppm=MAX_CLOCK_ERROR_PPM * rng.uniform(-1, 1),
    )
    return create_wifi_frame(create_waveform, rng)


ROWS = {
    "ble-1m": Row(partial(create_ble_frame, "1M"), BLE_TUNING_HZ, (6, 7, 8, 9, 10, 12, 20), 15),
    "ble-s8": Row(partial(create_ble_frame, "Coded S=8"), BLE_TUNING_HZ, (-2, -1, 0, 1, 3, 10), 15),
    "ble-s2": Row(partial(create_ble_frame, "Coded S=2"), BLE_TUNING_HZ, (3, 4, 5, 6, 8, 15), 15),
    "dsss-1": Row(partial(create_dsss_frame, 1), WIFI_CENTER_HZ, (-7, -6, -5, -3.5, 0, 10), 10),
    "dsss-2": Row(partial(create_dsss_frame, 2), WIFI_CENTER_HZ, (-4, -3, -2, -1, 1, 10), 10),
    "ofdm-6": Row(partial(create_ofdm_frame, 6), WIFI_CENTER_HZ, (-2, -1, 0, 1, 1.8, 3, 5), 10),
    "ofdm-12": Row(partial(create_ofdm_frame, 12), WIFI_CENTER_HZ, (1, 2, 3, 4, 6, 8), 10),
    "ofdm-24": Row(partial(create_ofdm_frame, 24), WIFI_CENTER_HZ, (7, 8, 9, 10, 12, 15), 15),
}


def draw_multipath(rng):
    gains = rng.normal(size=len(TAP_DELAYS_S)) + 1j * rng.normal(size=len(TAP_DELAYS_S))
    return Multipath(TAP_DELAYS_S, gains * np.exp(-TAP_DELAYS_S / DELAY_SPREAD_S / 2))


def create_frame_transmitters(row, snr_db, frame_count, rng, *, has_multipath=False, extra_gap_s=0.0):
    """Return a transmitter for each frame by its payload, and the duration of the scene."""
    transmitters = {}
    time_s = rng.uniform(*GAP_RANGE_S)
    for _ in range(frame_count):
        frame = row.create_frame(rng)
        centers_hz = frame.center_hz + MAX_CARRIER_ERROR_HZ * rng.uniform(-1, 1, 1)
        multipath = draw_multipath(rng) if has_multipath else Multipath()
        transmitters[frame.payload] = Transmitter(
            "remote_id", [frame.waveform], np.array([time_s]), centers_hz, np.zeros(1, int), snr_db, multipath
        )
        time_s += frame.waveform.duration_s + rng.uniform(*GAP_RANGE_S) + extra_gap_s
    return transmitters, time_s


@cache
def get_settings():
    """Load the models and the kernels, so that neither is timed."""
    models = ModelRegistry()
    warm_up_rf_kernels(StftGeometry.from_sample_rate(SAMPLE_RATE), models.rf_models, [np.dtype(np.int8)])
    return ProcessorSettings(models)


def receive_payloads(transmitters, tuning_hz, duration_s, seed):
    """Return the payloads of the packets that the pipeline reports."""
    receiver = ReceiverModel(SAMPLE_RATE, sample_format="cs8")
    scene = SceneSource(transmitters, receiver, center_hz=tuning_hz, duration_s=duration_s, seed=seed)
    results = run_synchronously(scene, get_settings())
    return {detection.packet.payload for result in results for detection in result.detections if detection.packet}


@contextmanager
def measure_demodulator_times():
    """Yield a counter of the processor time of each demodulator's planning, jobs and merging, in seconds."""
    times_s = Counter()

    def run_timed(name, function, *arguments):
        start_s = time.thread_time()
        result = function(*arguments)
        times_s[name] += time.thread_time() - start_s
        return result

    def create_timed_detector(name, create_detector, context):
        detector = create_detector(context)
        plan_epoch = detector.plan_epoch

        def plan_timed_epoch(epoch):
            plan = run_timed(name, plan_epoch, epoch)
            return plan._replace(
                jobs=[partial(run_timed, name, job) for job in plan.jobs],
                analyses=[partial(run_timed, name, analysis) for analysis in plan.analyses],
            )

        detector.plan_epoch = plan_timed_epoch
        detector.apply_analyses = partial(run_timed, name, detector.apply_analyses)
        return detector

    specs = load_detector_specs()
    for index, module_name in enumerate(DETECTOR_MODULES):
        name = module_name.split(".")[-2]
        if name in DEMODULATOR_NAMES:
            create_detector = partial(create_timed_detector, name, specs[index].create_detector)
            specs[index] = replace(specs[index], create_detector=create_detector)
    with patch("dronewatch.rf.processor.load_detector_specs", return_value=specs):
        yield times_s


def format_core_shares(times_s, duration_s):
    return " | ".join(f"{times_s[name] / duration_s:.1%}" for name in DEMODULATOR_NAMES)


def print_curve(name, row, frame_count, seed, *, has_multipath):
    fractions = []
    false_count = 0
    for snr_index, snr_db in enumerate(row.snrs_db):
        rng = np.random.default_rng([seed, snr_index])
        frames, duration_s = create_frame_transmitters(row, snr_db, frame_count, rng, has_multipath=has_multipath)
        payloads = receive_payloads(list(frames.values()), row.tuning_hz, duration_s, int(rng.integers(1 << 30)))
        fractions.append(len(payloads & frames.keys()) / len(frames))
        false_count += len(payloads - frames.keys())
    print(f"| SNR, dB | {' | '.join(f'{snr_db:g}' for snr_db in row.snrs_db)} | False frames |")
    print(f"|---|{'---|' * (len(fractions) + 1)}")
    print(f"| {name} | {' | '.join(f'{fraction:.0%}' for fraction in fractions)} | {false_count} |\n", flush=True)


def create_busy_band(rng, duration_s, tuning_hz):
    """Return Wi-Fi on channel 6, a Bluetooth Classic link, an LE connection and ten advertisers."""
    context = SceneContext(rng, duration_s, tuning_hz, SAMPLE_RATE)
    transmitters = create_wifi_traffic(context, BUSY_WIFI_SNR_DB, airtime=BUSY_OFDM_AIRTIME, center_hz=WIFI_CENTER_HZ)
    transmitters += create_dsss_traffic(context, BUSY_WIFI_SNR_DB, airtime=BUSY_DSSS_AIRTIME, center_hz=WIFI_CENTER_HZ)
    transmitters += interferers.create_bluetooth_transmitters(context, BUSY_BLUETOOTH_SNR_DB)
    transmitters += interferers.create_ble_connection_transmitters(context, BUSY_BLUETOOTH_SNR_DB)
    for _ in range(10):
        # A legacy advertisement of the greatest length, with manufacturer data.
        pdu = b"\x42\x25" + rng.bytes(6) + b"\x1e\xff" + rng.bytes(29)
        starts_s = context.draw_periodic_times(rng.uniform(0.1, 0.11))
        transmitters.append(
            context.create_transmitter(
                "ble", [create_ble_waveform(pdu, 38)], starts_s, ble.CHANNEL_CENTERS_HZ[38], snr_db=rng.uniform(10, 25)
            )
        )
    return transmitters


def has_collision(frame, traffic):
    """Return whether the single burst of `frame` overlaps a burst of `traffic` in time and frequency."""
    start_s, end_s = frame.starts_s[0], frame.starts_s[0] + frame.durations_s[0]
    return any(
        np.any(
            (other.starts_s < end_s)
            & (other.starts_s + other.durations_s > start_s)
            & (np.abs(other.centers_hz - frame.centers_hz[0]) < (other.widths_hz + frame.widths_hz[0]) / 2)
        )
        for other in traffic
    )


def print_busy_row(name, row, frame_count, seed):
    rng = np.random.default_rng(seed)
    frames, duration_s = create_frame_transmitters(
        row, row.busy_snr_db, frame_count, rng, extra_gap_s=BUSY_FRAME_INTERVAL_S
    )
    traffic = create_busy_band(rng, duration_s, row.tuning_hz)
    transmitters = [*frames.values(), *traffic]
    receive_payloads(transmitters, row.tuning_hz, 0.1, seed)  # loads the kernels
    with measure_demodulator_times() as times_s:
        payloads = receive_payloads(transmitters, row.tuning_hz, duration_s, seed)
    clear_payloads = {payload for payload, frame in frames.items() if not has_collision(frame, traffic)}
    print(
        f"| {name} | {row.busy_snr_db:g} | {len(frames) / duration_s:.0f} "
        f"| {len(payloads & clear_payloads)} of {len(clear_payloads)} "
        f"| {len(payloads & frames.keys() - clear_payloads)} of {len(frames) - len(clear_payloads)} "
        f"| {len(payloads - frames.keys())} | {format_core_shares(times_s, duration_s)} |",
        flush=True,
    )


def print_traffic_rows(seed):
    """Print the demodulators' shares in the busy band without an aircraft, averaged over several scenes."""
    for tuning_hz in (BLE_TUNING_HZ, WIFI_CENTER_HZ):
        scenes = [create_busy_band(np.random.default_rng([seed, index]), 1.0, tuning_hz) for index in range(3)]
        receive_payloads(scenes[0], tuning_hz, 0.2, seed)  # loads the kernels
        with measure_demodulator_times() as times_s:
            false_count = sum(len(receive_payloads(traffic, tuning_hz, 1.0, seed)) for traffic in scenes)
        shares = format_core_shares(times_s, len(scenes))
        print(f"| none, at {tuning_hz / 1e6:g} MHz | | 0 | | | {false_count} | {shares} |", flush=True)


def print_empty_band(seed):
    print(f"| Tuning, MHz | {' | '.join(DEMODULATOR_NAMES)} |\n|---|---|---|")
    for tuning_hz in (BLE_TUNING_HZ, WIFI_CENTER_HZ):
        receive_payloads([], tuning_hz, 1.0, seed + 1)  # loads the kernels
        with measure_demodulator_times() as times_s:
            receive_payloads([], tuning_hz, EMPTY_DURATION_S, seed)
        print(f"| {tuning_hz / 1e6:g} | {format_core_shares(times_s, EMPTY_DURATION_S)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("curves", "multipath", "busy", "empty"))
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--seed", type=int, default=1000, help="lower seeds were used in development")
    parser.add_argument("--frames", type=int, default=100, help="for each row and SNR")
    parser.add_argument("--snr", type=float, nargs="+", help="SNRs in dB, in place of each row's own")
    options = parser.parse_args()
    if unknown_names := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown_names)}; choose from {list(ROWS)}")
    if options.table == "empty":
        print_empty_band(options.seed)
        return
    if options.table == "busy":
        columns = ["PHY", "SNR, dB", "Frames/s", "Clear", "Collided", "False frames", *DEMODULATOR_NAMES]
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        if not options.rows:
            print_traffic_rows(options.seed)
    for name in options.rows or ROWS:
        row = ROWS[name]
        if options.table == "busy":
            for snr_db in options.snr or [row.busy_snr_db]:
                print_busy_row(name, row._replace(busy_snr_db=snr_db), options.frames, options.seed)
        else:
            row = row._replace(snrs_db=options.snr or row.snrs_db)
            print_curve(name, row, options.frames, options.seed, has_multipath=options.table == "multipath")


if __name__ == "__main__":
    main()
