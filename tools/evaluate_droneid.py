"""Measure DroneID detection and decoding, and print the tables of docs/results.md.

.venv/bin/python tools/evaluate_droneid.py curves|false-frames|tails|look-alikes [--seed N] [--trials N]
"""

import argparse
from functools import cache
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import run_synchronously
from dronewatch.node.processors import ProcessorSettings
from dronewatch.results import Packet
from dronewatch.rf.detectors.droneid import coding, frame
from dronewatch.rf.detectors.droneid.chirp_search import CHIRP_RATE_HZ_PER_S
from dronewatch.rf.detectors.droneid.demodulator import LEAD_S, demodulate_burst
from dronewatch.rf.detectors.droneid.detector import detect_burst
from dronewatch.rf.detectors.droneid.reference_match import ERROR_HYPOTHESIS_COUNT, SEGMENT_S, match_references
from dronewatch.rf.detectors.droneid.synchronisation import SyncResult
from dronewatch.rf.snippet import IqSnippet
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.ocusync import create_ocusync_waveform
from dronewatch.sim.ofdm import create_lte_sidelink_waveform
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.scrambled_scene import ScrambledScene
from dronewatch.sim.single_carrier import create_lora_waveform
from dronewatch.sim.waveform import Waveform
from recordings import DATA_DIRECTORY, read_iq

RECORDING_SAMPLE_RATE = 50e6
# The first sample and the frequency offset of three complete bursts in each recording.
REAL_BURSTS = {
    "rf/drone/mavic_air_2": ((92_969, 2.0074e6), (128_594, 2.0074e6), (165_430, -12.4702e6)),
    "links/droneid/mini2.sigmf-meta": ((7_985, 9.6136e6), (250_814, 9.6136e6), (590_040, 9.6136e6)),
}
BURST_SAMPLES = 32_160
FIRST_SYMBOL_SAMPLES = 3_594
CENTER_HZ = 2437e6
SAMPLE_RATE = 20e6
SNRS_DB = (-11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0, 10)
NEGATIVE_SIGNALS = (None, "lte", "ocusync-video-10", "ocusync-video-20")  # None is noise
WINDOW_SAMPLES = 20_000
WINDOWS_PER_BATCH = 1000
FORCED_DECODE_INTERVAL = 10
CHANNEL_SAMPLE_RATE = 10e6
TAIL_SCORES = (8, 10, 12, 14, 16, 18)


LOOK_ALIKE_SNR_RANGE_DB = (-15, 25)
LOOK_ALIKE_DURATION_S = 1.5  # more than two intervals of DroneID
LOOK_ALIKE_PAYLOAD_COUNT = 16


def create_radar_chirp(duration_s):
    """Return a pulse that sweeps at the rate of DroneID's first reference symbol."""
    times_s = np.arange(-duration_s / 2, duration_s / 2, 1 / frame.SAMPLE_RATE)
    samples = np.exp(-1j * np.pi * CHIRP_RATE_HZ_PER_S * times_s**2)
    return Waveform("lora", CHIRP_RATE_HZ_PER_S * duration_s, duration_s, frame.SAMPLE_RATE, lambda _: samples)


# Signals that have one of DroneID's reference symbols, or a similar one. The simulator adds 1 to `root`.
LOOK_ALIKES = {
    **{
        f"{format_name}-{carrier_count}x{symbol_count}-root-{root}": create_ocusync_waveform(
            carrier_count, format_name=format_name, symbol_count=symbol_count, root=root - 1
        )
        for format_name, carrier_count, symbol_count in (
            ("o2-video", 601, 15),
            ("o2-video", 601, 9),
            ("o3-video", 1201, 15),
            ("o4plus-video", 601, 13),
            ("o4plus-control", 289, 10),
        )
        for root in frame.REFERENCE_ROOTS.values()
    },
    "lte-sidelink": create_lte_sidelink_waveform(50),
    "radar-whole-band": create_radar_chirp(67e-6),
    "radar-half-band": create_radar_chirp(30e-6),
    "lora": create_lora_waveform(1625e3, 5, 1e-3),
}


class TrialResult(NamedTuple):
    is_decoded: bool
    is_detected: bool


@cache
def load_real_bursts(recording_name="rf/drone/mavic_air_2"):
    """Return each burst at baseband, with the neighbouring signals filtered out."""
    iq, _ = read_iq(DATA_DIRECTORY / recording_name)
    is_in_band = np.abs(np.fft.fftfreq(BURST_SAMPLES, 1 / RECORDING_SAMPLE_RATE)) < 0.52 * frame.WIDTH_HZ
    exponent_per_hz = -2j * np.pi * np.arange(BURST_SAMPLES) / RECORDING_SAMPLE_RATE
    return [
        np.fft.ifft(np.fft.fft(iq[start : start + BURST_SAMPLES] * np.exp(exponent_per_hz * offset_hz)) * is_in_band)
        for start, offset_hz in REAL_BURSTS[recording_name]
    ]


def draw_real_bursts(rng):
    """Return the bursts of either aircraft, with nine symbols or without the first, and normal or inverted."""
    bursts = load_real_bursts(str(rng.choice(list(REAL_BURSTS))))
    start = rng.choice([0, FIRST_SYMBOL_SAMPLES])
    is_mirrored = rng.random() < 0.5
    return [burst[start:].conj() if is_mirrored else burst[start:] for burst in bursts]


def make_real_burst_scene(snr_db, seed):
    """Return 80 ms from a random low-cost receiver, with one real burst at a random time and frequency."""
    rng = np.random.default_rng([seed, round(10 * snr_db) + 1000])
    bursts = load_real_bursts()
    burst = bursts[seed % len(bursts)]
    duration_s = BURST_SAMPLES / RECORDING_SAMPLE_RATE
    waveform = Waveform("ocusync", frame.WIDTH_HZ, duration_s, RECORDING_SAMPLE_RATE, lambda _: burst.copy())
    centers_hz = CENTER_HZ + rng.uniform(-0.5, 0.5, 1) * (SAMPLE_RATE - frame.WIDTH_HZ - 0.2e6)
    transmitter = Transmitter("dji_droneid", [waveform], rng.uniform(0, 0.079, 1), centers_hz, np.zeros(1, int), snr_db)
    receiver = ReceiverModel.draw_random(rng, SAMPLE_RATE)
    return SceneSource([transmitter], receiver, center_hz=CENTER_HZ, duration_s=0.08, seed=seed)


def run_sensitivity_trial(snr_db, seed):
    results = run_synchronously(make_real_burst_scene(snr_db, seed), ProcessorSettings(ModelRegistry()))
    detections = [detection for result in results for detection in result.detections]
    return TrialResult(
        is_decoded=any(detection.frame for detection in detections),
        is_detected=any(detection.label == "dji_droneid" for detection in detections),
    )


def print_sensitivity_table(first_seed, trial_count):
    seeds = range(first_seed, first_seed + trial_count)
    with Parallel(-1) as parallel:
        fractions = [
            np.mean(parallel(delayed(run_sensitivity_trial)(snr_db, seed) for seed in seeds), axis=0)
            for snr_db in SNRS_DB
        ]
    print(f"| SNR, dB | {' | '.join(map(str, SNRS_DB))} |\n|---|{'---|' * len(SNRS_DB)}")
    for name, row in zip(("Decoded", "Alerted"), np.transpose(fractions), strict=True):
        print(f"| {name} | {' | '.join(f'{fraction:.0%}' for fraction in row)} |")


def count_false_positives(seed):
    """Return the detection count and the frame count for WINDOWS_PER_BATCH windows without DroneID.

    One window in FORCED_DECODE_INTERVAL is also decoded, whether or not it has the reference symbols.
    """
    rng = np.random.default_rng(seed)
    signal_name = NEGATIVE_SIGNALS[seed % len(NEGATIVE_SIGNALS)]
    signals = [(signal_name, rng.uniform(0, 25))] if signal_name else []
    scene = make_scene(signals, center_hz=CENTER_HZ, sample_rate=SAMPLE_RATE, duration_s=1.1, seed=seed)
    offset_hz = float(np.clip(scene.transmitters[0].centers_hz[0] - CENTER_HZ, -5e6, 5e6)) if signal_name else 0.0
    forced_sync = SyncResult(correlation=1.0, position_s=LEAD_S, is_mirrored=False)
    detection_count = 0
    frame_count = 0
    for index in range(WINDOWS_PER_BATCH):
        samples = scene.render_samples(index * WINDOW_SAMPLES, WINDOW_SAMPLES, CENTER_HZ)
        snippet = IqSnippet(samples, SAMPLE_RATE, offset_hz, frame.WIDTH_HZ)
        outputs = detect_burst(snippet, 0, CENTER_HZ, 0.0)
        is_decoded = any(isinstance(output, Packet) for output in outputs)
        if index % FORCED_DECODE_INTERVAL == 0:
            is_decoded |= coding.decode_block(demodulate_burst(snippet, forced_sync).soft_bits) is not None
        detection_count += len(outputs)
        frame_count += is_decoded
    return detection_count, frame_count


def print_false_positives(first_seed, window_count):
    seeds = range(first_seed, first_seed + window_count // WINDOWS_PER_BATCH)
    detection_count, frame_count = np.sum(Parallel(-1)(delayed(count_false_positives)(seed) for seed in seeds), axis=0)
    print(f"{frame_count} frames and {detection_count} detections in {WINDOWS_PER_BATCH * len(seeds):,} windows")


def make_look_alike_scene(name, snr_db, seed, duration_s=LOOK_ALIKE_DURATION_S):
    """Return a burst of LOOK_ALIKES every 2 to 10 ms, on a DroneID channel, at 10 MS/s."""
    rng = np.random.default_rng(seed)
    context = SceneContext(rng, duration_s, frame.CHANNELS_HZ[3], CHANNEL_SAMPLE_RATE)
    starts_s = context.draw_periodic_times(rng.uniform(2e-3, 10e-3))
    waveforms = [LOOK_ALIKES[name]] * LOOK_ALIKE_PAYLOAD_COUNT
    transmitter = context.create_transmitter(name, waveforms, starts_s, context.center_hz, snr_db=snr_db)
    receiver = ReceiverModel.draw_random(rng, CHANNEL_SAMPLE_RATE).with_headroom(snr_db)
    return ScrambledScene([transmitter], receiver, center_hz=context.center_hz, duration_s=duration_s, seed=seed)


def count_look_alike_detections(seed):
    name = list(LOOK_ALIKES)[seed % len(LOOK_ALIKES)]
    scene = make_look_alike_scene(name, np.random.default_rng([seed, 1]).uniform(*LOOK_ALIKE_SNR_RANGE_DB), seed)
    results = run_synchronously(scene, ProcessorSettings(ModelRegistry()))
    return sum(detection.label == "dji_droneid" for result in results for detection in result.detections)


def print_look_alike_detections(first_seed, scene_count):
    seeds = range(first_seed, first_seed + scene_count)
    detection_count = sum(Parallel(-1)(delayed(count_look_alike_detections)(seed) for seed in seeds))
    print(f"{detection_count} DroneID detections in {scene_count} scenes of {LOOK_ALIKE_DURATION_S} s")


def measure_noise_scores(seed, trial_count):
    """Return the stream search's score of the second reference symbol, for `trial_count` segments of noise."""
    rng = np.random.default_rng(seed)
    sample_count = round(SEGMENT_S * CHANNEL_SAMPLE_RATE)
    segments = (rng.standard_normal(2 * sample_count, np.float32).view(np.complex64) for _ in range(trial_count))
    return np.array([match_references(iq, CHANNEL_SAMPLE_RATE, is_mirrored=False).second_score for iq in segments])


def print_tail_table(seed, trial_count):
    scores = measure_noise_scores(seed, trial_count)
    print(f"| Score | {' | '.join(map(str, TAIL_SCORES))} |\n|---|{'---|' * len(TAIL_SCORES)}")
    print(f"| Measured, of {trial_count:,} | {' | '.join(str(np.sum(scores > score)) for score in TAIL_SCORES)} |")
    bounds = trial_count * ERROR_HYPOTHESIS_COUNT * np.exp(-np.array(TAIL_SCORES))
    print(f"| Assumed bound | {' | '.join(f'{bound:.1f}' for bound in bounds)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=("curves", "false-frames", "tails", "look-alikes"))
    parser.add_argument("--seed", type=int, default=5000, help="the first seed; lower ones were used in development")
    parser.add_argument("--trials", type=int, help="trials for each SNR, or windows or scenes in total")
    options = parser.parse_args()
    if options.table == "curves":
        print_sensitivity_table(options.seed, options.trials or 100)
    elif options.table == "look-alikes":
        print_look_alike_detections(options.seed, options.trials or 50 * len(LOOK_ALIKES))
    elif options.table == "tails":
        print_tail_table(options.seed, options.trials or 100_000)
    else:
        print_false_positives(options.seed, options.trials or 100_000)


if __name__ == "__main__":
    main()
