"""Measure the false-alarm statistics of the detector of OcuSync video under the noise.

    .venv/bin/python tools/evaluate_weak_ocusync.py tails [--trials EPOCHS]
    .venv/bin/python tools/evaluate_weak_ocusync.py lookalikes [--trials SCENES] [--duration SECONDS]
    .venv/bin/python tools/evaluate_weak_ocusync.py cost

`tails` compares each statistic's tail on noise with its model. `lookalikes` puts signals with OcuSync's numerology in
its band, at -12 to 6 dB, every second time under Wi-Fi and Bluetooth of a similar level. `cost` is the detector's share
of a core while a cellular signal is present. evaluate_weak_links.py measures the detection of real links.
"""

import argparse
import math
from collections import Counter
from functools import partial

import numpy as np

import evaluate_weak_links
import false_alerts
from dronewatch.rf.detectors.ocusync.prefixes import SUBCARRIER_SPACINGS_HZ
from dronewatch.rf.detectors.weak_ocusync import confirmation, detector, sequences, symbols
from dronewatch.sim.catalogue import SIGNALS
from dronewatch.sim.ofdm import create_droneid_waveform, create_lte_sidelink_waveform
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.scrambled_scene import ScrambledScene

SAMPLE_RATE = 20e6
CENTER_HZ = 2437e6
EPOCH_SAMPLES = 1 << 19
SNR_RANGE_DB = (-12, 6)
HEADROOM_DB = 18
NOISE_SEQUENCE_LEVEL = 0.04  # -14 dB, near the weakest that is found, at which noise passes most easily
CELLULAR_NAMES = ("lte", "lte-uplink", "lte-tdd", "nr-uplink", "nr-tdd")


def create_sidelink_transmitters(context, snr_db):
    """The simulator's sidelink has OcuSync's sequence lengths, so only the references' position distinguishes it."""
    waveform = create_lte_sidelink_waveform(int(context.rng.choice([50, 100])))
    starts_s = context.draw_periodic_times(1e-3 * context.rng.integers(2, 6))
    return [context.create_transmitter("lte", [waveform], starts_s, context.center_hz, snr_db=snr_db)]


def create_rapid_droneid_transmitters(context, snr_db):
    """DroneID also has length 601. These bursts are 120 times as frequent as an aircraft's."""
    waveform = create_droneid_waveform(symbol_count=int(context.rng.choice([8, 9])))
    starts_s = context.draw_periodic_times(5e-3)
    return [context.create_transmitter("dji_droneid", waveform, starts_s, context.center_hz, snr_db=snr_db)]


def create_mixed_transmitters(names, context, snr_db):
    return [transmitter for name in names for transmitter in SIGNALS[name](context, snr_db)]


LOOKALIKES = {
    **{name: SIGNALS[name] for name in (*CELLULAR_NAMES, "ocusync-o4-control", "ocusync-o4plus-control")},
    "sidelink": create_sidelink_transmitters,
    "rapid-droneid": create_rapid_droneid_transmitters,
    "two-lte-uplinks": partial(create_mixed_transmitters, ["lte-uplink", "lte-uplink"]),
    "lte-uplink-and-nr": partial(create_mixed_transmitters, ["lte-uplink", "nr-tdd"]),
    "sidelink-and-lte": lambda *arguments: [*create_sidelink_transmitters(*arguments), *SIGNALS["lte"](*arguments)],
    "radar-and-lte": partial(create_mixed_transmitters, ["radar-chirped", "lte-tdd"]),
}


def create_scene(create_transmitters, snr_db, *, seed, duration_s, traffic_snr_db=None, sample_rate=SAMPLE_RATE):
    """Return a scene of one signal. With `traffic_snr_db`, it also has Wi-Fi and Bluetooth."""
    rng = np.random.default_rng(seed)
    context = SceneContext(rng, duration_s, CENTER_HZ, sample_rate)
    transmitters = create_transmitters(context, snr_db)
    if traffic_snr_db is not None:
        transmitters += create_mixed_transmitters(["wifi", "bluetooth"], context, traffic_snr_db)
    receiver = ReceiverModel.draw_random(rng, sample_rate).with_headroom(HEADROOM_DB)
    return ScrambledScene(transmitters, receiver, center_hz=CENTER_HZ, duration_s=duration_s, seed=seed)


def run_lookalike_trial(seed, scene_index, duration_s):
    rng = np.random.default_rng([seed, scene_index])
    name = list(LOOKALIKES)[scene_index % len(LOOKALIKES)]
    snr_db = rng.uniform(*SNR_RANGE_DB)
    traffic_snr_db = snr_db + rng.uniform(-3, 10) if scene_index % 2 else None
    scene_seed = int(rng.integers(2**31))
    scene = create_scene(
        LOOKALIKES[name], snr_db, seed=scene_seed, duration_s=duration_s, traffic_snr_db=traffic_snr_db
    )
    input_text = f"--seed {seed}, scene {scene_index} ({name} at {snr_db:.0f} dB)"
    alerts = evaluate_weak_links.list_alerts(scene, [detector.SPEC])
    return [false_alerts.describe_alert(alert, input_text) for alert in alerts]


def measure_noise_tails(seed, epoch_count):
    """Return the observed and the modelled number of events in Gaussian noise, by the name of the event."""
    rng = np.random.default_rng(seed)
    observed, modelled = Counter(), Counter()
    for epoch_index in range(epoch_count):
        samples = rng.standard_normal((EPOCH_SAMPLES, 2), np.float32)
        (timing,) = symbols.measure_prefixes(samples, SAMPLE_RATE, [SUBCARRIER_SPACINGS_HZ[epoch_index % 2]])
        grid = symbols.demodulate_symbols(samples, SAMPLE_RATE, timing)
        symbol_count, carrier_count = grid.carriers.shape
        chirp_rate = rng.integers(1, 601) / 601
        matches = sequences.match_sequence(grid.carriers, sequences.ReferenceSequence(601, (chirp_rate, chirp_rate)))
        for score in (12, 14, sequences.MIN_SINGLE_SCORE):
            name = f"A symbol's score exceeds {score:g}"
            observed[name] += int((matches.scores.sum(axis=1) > score).sum())
            modelled[name] += symbol_count * sequences.get_delay_count(carrier_count) * (1 + score) * math.exp(-score)

        # The null hypothesis of an alert: references that are independent of the rises in power.
        levels = np.median(grid.levels, axis=1)
        indices = np.flatnonzero(rng.random(symbol_count) < 0.5)
        sequence_levels = np.full(len(indices), NOISE_SEQUENCE_LEVEL)
        openings, control_count = confirmation.find_openings(grid, levels, indices, sequence_levels, carrier_count)
        name = "A burst starts at a random symbol"
        observed[name] += len(openings)
        modelled[name] += control_count / len(confirmation.CONTROL_DELAYS)
    return {name: (count, modelled[name]) for name, count in observed.items()}


def print_tail_table(options):
    print(f"| Event, in {options.trials} epochs of noise | Observed | Model |\n|---|---|---|")
    for name, (observed_count, modelled_count) in measure_noise_tails(options.seed, options.trials).items():
        print(f"| {name} | {observed_count} | {modelled_count:.0f} |")


def print_lookalike_results(options):
    arguments = [(options.seed, index, options.duration) for index in range(options.trials)]
    false_alerts.print_false_alerts(run_lookalike_trial, arguments, options.duration)


def print_cost_table(options):
    module_name = "weak_ocusync.detector"
    cost_options = argparse.Namespace(**vars(options), detectors=[module_name], add=[], cache=None)
    print("| Signals, at 20 MS/s | Share of one core |\n|---|---|")
    for names in ((), ("wifi", "bluetooth"), ("lte",), ("lte-uplink",), ("nr-tdd",)):
        case = evaluate_weak_links.CostCase(CENTER_HZ, SAMPLE_RATE, names)
        share = evaluate_weak_links.measure_core_shares(case, cost_options)[module_name]
        print(f"| {', '.join(names) or 'none'} | {share:.1%} |", flush=True)


def main():
    modes = {"tails": print_tail_table, "lookalikes": print_lookalike_results, "cost": print_cost_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--seed", type=int, default=18_000, help="seeds below 1000 were used in development")
    parser.add_argument("--trials", type=int, default=100, help="epochs of noise, or scenes")
    parser.add_argument("--duration", type=float, default=5.0, help="of each scene, in seconds")
    options = parser.parse_args()
    modes[options.mode](options)


if __name__ == "__main__":
    main()
