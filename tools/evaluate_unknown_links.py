"""Measure `unknown_link` on simulated scenes, and print the tables of docs/results.md.

    .venv/bin/python tools/evaluate_unknown_links.py hoppers|video|removed|listed|false-lists [--seed N] [--trials N]

hoppers, video  random links that no definition lists, at 10 dB in 8 bits
removed         each listed link, with the definitions of its label removed
listed          each drone signal with all definitions, which must not also raise `unknown_link`
false-lists     simulated burst measurements of everyday traffic, one minute for each trial

The published figures use the default seed. Those below 1000 were used in development.
"""

import argparse
from collections import Counter
from itertools import islice

import numpy as np
from joblib import Parallel, delayed

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors.unknown_link.groups import LABEL
from dronewatch.rf.detectors.unknown_link.hoppers import MIN_CHANNEL_COUNT
from dronewatch.sim.catalogue import DRONE_SIGNALS, INTERFERER_SIGNALS, get_default_tuning, make_scene
from dronewatch.sim.controllers import CONTROLLERS
from dronewatch.sim.interferers import BLE_INTERVALS_S, create_ble_connection_transmitters
from dronewatch.sim.scene_context import SceneContext
from dronewatch.training import trials

DEADLINE_S = 3.0
# A narrow passband shows few hops of a slow link, and a link that resembles another definition waits for 15 s.
REMOVED_DEADLINE_S = 20.0
SNR_DB = 10
BURST_LIST_DURATION_S = 60
FREQUENCY_RANGE_HZ = (380e6, 5.9e9)
MAX_NARROWBAND_HZ = 1.7e9
VIDEO_RANGES_HZ = ((2410e6, 2474e6), (5735e6, 5840e6))
# Two bursts define a grid, so that fewer hops than this cannot show one at any useful false-alarm probability.
MIN_VISIBLE_HOP_COUNT = 6
DEFAULT_SEED = 21_000
DEFAULT_TRIAL_COUNTS = {"hoppers": 200, "video": 40, "removed": 1, "listed": 1, "false-lists": 600}


def make_8_bit_scene(signal_name, center_hz, sample_rate, seed, snr_db=SNR_DB, duration_s=DEADLINE_S):
    return make_scene(
        [(signal_name, snr_db)],
        center_hz=center_hz,
        sample_rate=sample_rate,
        duration_s=duration_s,
        seed=seed,
        sample_format="cs8",
    )


def draw_unlisted_scene(table, seed):
    rng = np.random.default_rng([seed, 1])
    if table == "video":
        return make_8_bit_scene("unlisted-video", rng.uniform(*VIDEO_RANGES_HZ[seed % 2]), 20e6, seed)
    center_hz = rng.uniform(*FREQUENCY_RANGE_HZ)
    return make_8_bit_scene("unlisted-hopper", center_hz, 2.4e6 if center_hz < MAX_NARROWBAND_HZ else 20e6, seed)


def has_enough_hops(scene):
    """Return whether the passband shows the first transmitter's grid and its hopping."""
    transmitter = scene.transmitters[0]
    centers_hz = transmitter.centers_hz
    is_visible = np.abs(centers_hz - scene.center_hz) + transmitter.widths_hz / 2 < scene.sample_rate / 2
    hop_count = np.count_nonzero(is_visible & (np.diff(centers_hz, prepend=0) != 0))
    return hop_count >= MIN_VISIBLE_HOP_COUNT and len(np.unique(centers_hz[is_visible])) >= MIN_CHANNEL_COUNT


def list_alerts(scene, models, options):
    alerts = trials.generate_new_alerts(scene, models, until_s=scene.duration_s + 0.01)
    return list(islice(alerts, 1 if options.first_only else None))


def run_unlisted_trial(seed, options):
    scene = draw_unlisted_scene(options.table, seed)
    alerts = list_alerts(scene, ModelRegistry(), options)
    if options.table == "video":
        return "wide OFDM", alerts
    family = scene.transmitters[0].waveforms[0].family.replace("unknown", "ofdm")
    return family if has_enough_hops(scene) else "too few hops or channels in the passband", alerts


def print_unlisted_table(options):
    seeds = range(options.seed, options.seed + options.trials)
    results = Parallel(-1)(delayed(run_unlisted_trial)(seed, options) for seed in seeds)
    print(
        "| Links | Trials | Alert | As unknown_link | More than one alert | Median delay |\n|---|---|---|---|---|---|"
    )
    for name in [*sorted({name for name, _ in results}), "all"]:
        rows = [alerts for row_name, alerts in results if name in (row_name, "all")]
        first_alerts = [alerts[0] for alerts in rows if alerts]
        unknown_count = sum(alert.label == LABEL for alert in first_alerts)
        repeated_count = "not tested" if options.first_only else sum(len(alerts) > 1 for alerts in rows)
        delay = f"{np.median([alert.offset_s for alert in first_alerts]):.1f} s" if first_alerts else ""
        print(f"| {name} | {len(rows)} | {len(first_alerts)} | {unknown_count} | {repeated_count} | {delay} |")
    print("Missed seeds:", [seed for seed, (_, alerts) in zip(seeds, results, strict=True) if not alerts])


def run_listed_trial(signal_name, seed, options):
    """Return the labels of a signal's alerts. For the table "removed", its own definitions are not loaded."""
    duration_s = REMOVED_DEADLINE_S if options.table == "removed" else DEADLINE_S
    scene = make_8_bit_scene(signal_name, *get_default_tuning(signal_name), seed, options.snr, duration_s)
    models = ModelRegistry()
    if options.table == "removed":
        models.links[:] = [link for link in models.links if link.label != scene.transmitters[0].label]
    return " and ".join(alert.label for alert in list_alerts(scene, models, options)) or "none"


def print_listed_table(options):
    print("| Link | Alerts |\n|---|---|")
    seeds = range(options.seed, options.seed + options.trials)
    with Parallel(-1) as parallel:
        for name in CONTROLLERS if options.table == "removed" else DRONE_SIGNALS:
            if options.only in name:
                labels = Counter(parallel(delayed(run_listed_trial)(name, seed, options) for seed in seeds))
                print(f"| `{name}` | {', '.join(f'{key} ({count})' for key, count in labels.items())} |", flush=True)


def run_negative_list_trial(seed):
    """Return the first detection in one to five interferers of one band, each of which is the first in turn.

    Every 2.4 GHz scene also has a Bluetooth LE connection: in turn up to 100 ms, and at any valid interval.
    """
    rng = np.random.default_rng([seed, 2])
    first_name = list(INTERFERER_SIGNALS)[seed % len(INTERFERER_SIGNALS)]
    center_hz, sample_rate = get_default_tuning(first_name)
    neighbours = [name for name in INTERFERER_SIGNALS if abs(get_default_tuning(name).center_hz - center_hz) < 100e6]
    names = [first_name, *map(str, rng.choice(neighbours, rng.integers(5)))]
    center_hz += rng.uniform(-1, 1) * sample_rate
    signals = [(name, rng.uniform(3, 25)) for name in names]
    scene = make_scene(
        signals, center_hz=center_hz, sample_rate=sample_rate, duration_s=BURST_LIST_DURATION_S, seed=seed
    )
    if 2.4e9 < center_hz < 2.5e9:
        intervals_s = BLE_INTERVALS_S[BLE_INTERVALS_S <= 0.1] if seed % 2 else BLE_INTERVALS_S
        context = SceneContext(rng, BURST_LIST_DURATION_S, center_hz, sample_rate)
        connection = create_ble_connection_transmitters(context, 15, interval_s=float(rng.choice(intervals_s)))
        scene.transmitters = [*scene.transmitters, *connection]
    family_names = ModelRegistry().family_model.families
    bursts = trials.simulate_burst_measurements(scene, family_names, rng)
    detections = trials.detect_unknown_links(bursts, family_names, center_hz=center_hz, sample_rate=sample_rate)
    return [f"seed {seed}: {item.reason} ({item.emitter.family}) in {names}" for item in islice(detections, 1)]


def print_false_alerts(options):
    seeds = range(options.seed, options.seed + options.trials)
    alerts = [alert for batch in Parallel(-1)(map(delayed(run_negative_list_trial), seeds)) for alert in batch]
    print(*alerts, f"{len(alerts)} false alerts in {options.trials * BURST_LIST_DURATION_S / 3600:.1f} hours", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=list(DEFAULT_TRIAL_COUNTS))
    parser.add_argument("--seed", type=int, default=DEFAULT_SEED, help="the first seed")
    parser.add_argument("--trials", type=int, help="trials for each listed link, or in total")
    parser.add_argument("--snr", type=float, default=SNR_DB, help="of a listed link, in dB")
    parser.add_argument("--only", default="", help="test only the listed links whose names contain this text")
    parser.add_argument("--first-only", action="store_true", help="stop each trial at its first alert")
    options = parser.parse_args()
    options.trials = options.trials or DEFAULT_TRIAL_COUNTS[options.table]
    if options.table == "false-lists":
        print_false_alerts(options)
    elif options.table in ("removed", "listed"):
        print_listed_table(options)
    else:
        print_unlisted_table(options)


if __name__ == "__main__":
    main()
