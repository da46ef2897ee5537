"""Measure link detection on simulated scenes, and print the tables of docs/results.md.

    .venv/bin/python tools/evaluate_links.py busy|quiet|false-iq|false-weak|false-lists [--seed N] [--trials N]
    .venv/bin/python tools/evaluate_links.py sweep|hold [--seed N] [--trials N]
    .venv/bin/python tools/evaluate_links.py false-real [--only TEXT] [--center-mhz F]

A false alert is printed with the options that rerun its trial alone.
The published figures use the default seeds. Lower ones were used in development.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

import false_alerts
from dronewatch.config.fields import BANDS
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors.registry import list_dwell_requirements
from dronewatch.sim.catalogue import DRONE_SIGNALS, get_default_tuning, make_scene
from dronewatch.sim.driver import SimulatedTuner
from dronewatch.sim.remote_id import REMOTE_ID_SIGNALS
from dronewatch.sources.sweep import SweepSource
from dronewatch.training import trials

LINK_SIGNALS = [name for name in DRONE_SIGNALS if name not in ("droneid", "analog-video", "ocusync-video-40")]
SWEEP_SIGNALS = [*DRONE_SIGNALS, *REMOTE_ID_SIGNALS]
WIDEBAND_RATE = 20e6
NARROWBAND_RATE = 2.4e6
WIDEBAND_SWEEP = ("2.4GHz", "5.8GHz")
DEFAULT_SNRS_DB = (-10, -5, 0, 5, 10, 20)
# The headline SNR of each table has this many times as many trials.
HEADLINE_TRIAL_FACTOR = 8
# A link must be detected within this time, or by the end of this many dwells inside the passband if that is later.
MIN_DEADLINE_S = 2.0
DEADLINE_DWELL_COUNT = 8
# Two epochs: the one in which the last dwell ends, and the one that classifies its bursts.
DEADLINE_MARGIN_S = 0.06
MIN_HOP_HZ = 1e4
SWEEP_TIMEOUT_S = 60
HOLD_DURATION_S = 600
DEFAULT_SEEDS = {
    "busy": 8000,
    "quiet": 8000,
    "false-iq": 37_000,
    "false-weak": 37_000,
    "false-lists": 33_000,
    "sweep": 8000,
    "hold": 10_000,
}
DEFAULT_TRIAL_COUNTS = {
    "busy": 5,
    "quiet": 5,
    "false-iq": 360,
    "false-weak": 1080,
    "false-lists": 9060,
    "sweep": 7,
    "hold": 1,
}


class SweepCase(NamedTuple):
    signal_name: str
    band_names: tuple[str, ...]
    sample_rate: float


def is_wideband(signal_name):
    return get_default_tuning(signal_name).sample_rate > 10e6


def draw_center_hz(signal_name, rng):
    if is_wideband(signal_name):
        return rng.uniform(2410e6, 2440e6 if signal_name == "futaba" else 2466e6)
    is_915_mhz = rng.random() < 0.6
    if signal_name == "sik":
        return rng.uniform(916.5e6, 926e6) if is_915_mhz else 869e6
    return rng.uniform(905e6, 914e6) if is_915_mhz else rng.uniform(864.5e6, 868.5e6)


def compute_deadline_s(scene):
    """Return the deadline for the scene's first transmitter, or None if it is too rarely inside the passband."""
    transmitter = scene.transmitters[0]
    order = np.argsort(transmitter.starts_s)
    centers_hz = transmitter.centers_hz[order]
    ends_s = (transmitter.starts_s + transmitter.durations_s)[order]
    is_in_passband = np.abs(centers_hz - scene.center_hz) + transmitter.widths_hz[order] / 2 < scene.sample_rate / 2
    dwell_ends_s = ends_s[is_in_passband & (np.abs(np.diff(centers_hz, append=0)) > MIN_HOP_HZ)]
    if len(dwell_ends_s) >= DEADLINE_DWELL_COUNT:
        return max(MIN_DEADLINE_S, dwell_ends_s[DEADLINE_DWELL_COUNT - 1])
    return MIN_DEADLINE_S if is_in_passband.any() and scene.sample_rate == WIDEBAND_RATE else None


def draw_link_scene(signal_name, snr_db, is_busy, rng):
    center_hz = draw_center_hz(signal_name, rng)
    # These levels are drawn for quiet scenes too, which the published seeds depend on.
    interferers = [("wifi", 12.5), ("bluetooth", rng.uniform(8, 17)), ("bluetooth", rng.uniform(8, 17))]
    if not is_wideband(signal_name):
        interferers = [("lorawan", rng.uniform(8, 17)), ("meters", rng.uniform(8, 17))]
    return make_scene(
        [(signal_name, snr_db), *(interferers if is_busy else ())],
        center_hz=center_hz,
        sample_rate=WIDEBAND_RATE if is_wideband(signal_name) else NARROWBAND_RATE,
        duration_s=3 if is_wideband(signal_name) else 20,
        seed=int(rng.integers(2**31)),
    )


def run_detection_trial(signal_name, snr_db, is_busy, seed):
    """Return whether the first alert is the link's, and is raised by the deadline."""
    rng = np.random.default_rng([seed, LINK_SIGNALS.index(signal_name), snr_db + 100, is_busy])
    deadline_s = None
    while deadline_s is None:
        scene = draw_link_scene(signal_name, snr_db, is_busy, rng)
        deadline_s = compute_deadline_s(scene)
    if deadline_s > MIN_DEADLINE_S:
        deadline_s += DEADLINE_MARGIN_S
    alert = next(trials.generate_new_alerts(scene, ModelRegistry(), until_s=deadline_s), None)
    return alert is not None and alert.label == scene.transmitters[0].label


def print_detection_table(options, *, is_busy):
    snrs_db = options.snr or DEFAULT_SNRS_DB
    headline_snr_db = 10 if is_busy else 0
    print(f"| Link | {' | '.join(f'{snr_db} dB' for snr_db in snrs_db)} |\n|---|{'---|' * len(snrs_db)}")
    with Parallel(-1) as parallel:
        for signal_name in (name for name in LINK_SIGNALS if options.only in name):
            cells = []
            for snr_db in snrs_db:
                is_headline = snr_db == headline_snr_db and not options.snr
                trial_count = options.trials * (HEADLINE_TRIAL_FACTOR if is_headline else 1)
                seeds = range(options.seed, options.seed + trial_count)
                results = parallel(delayed(run_detection_trial)(signal_name, snr_db, is_busy, seed) for seed in seeds)
                cells.append(f"{sum(results)}/{trial_count}")
            print(f"| `{signal_name}` | {' | '.join(cells)} |", flush=True)


def list_transmitter_ranges(case):
    """Return the frequency ranges in which a case's transmitter may be placed."""
    if case.signal_name == "analog-video":
        return [(5650e6, 5940e6)]
    if case.signal_name == "droneid":
        return [(2410e6, 2460e6), (5750e6, 5800e6)]
    if "ocusync" in case.signal_name:
        return [(2410e6, 2470e6), (5740e6, 5830e6)]
    return [BANDS[case.band_names[0]]]


def generate_sweep_alert_times(case, seed, duration_s):
    """Yield the time of each alert, or infinity for one with a wrong label, for a link at 10 dB among interferers."""
    rng = np.random.default_rng([seed, SWEEP_SIGNALS.index(case.signal_name)])
    ranges_hz = list_transmitter_ranges(case)
    center_hz = rng.uniform(*ranges_hz[rng.integers(len(ranges_hz))])
    if case.sample_rate == WIDEBAND_RATE:
        interferer_centers_hz = {"wifi": 2437e6, "bluetooth": 2440e6}
    else:
        interferer_centers_hz = dict.fromkeys(("lorawan", "meters"), np.mean(BANDS[case.band_names[0]]))
    scene = make_scene(
        [(case.signal_name, 10), *((name, 12.5) for name in interferer_centers_hz)],
        center_hz=center_hz,
        sample_rate=case.sample_rate,
        duration_s=duration_s + 1,
        seed=int(rng.integers(2**31)),
        preferred_centers_hz=[center_hz, *interferer_centers_hz.values()],
    )
    bands = [BANDS[name] for name in case.band_names]
    sweep = SweepSource(
        SimulatedTuner(scene), bands, settle_s=0.005, dwell_requirements=list_dwell_requirements(), seed=seed
    )
    for alert in trials.generate_new_alerts(sweep, ModelRegistry(), until_s=duration_s):
        yield alert.offset_s if alert.label == scene.transmitters[0].label else np.inf


def measure_sweep_latency_s(case, seed):
    return next(generate_sweep_alert_times(case, seed, SWEEP_TIMEOUT_S), np.inf)


def count_sweep_alerts(case, seed):
    return len(list(generate_sweep_alert_times(case, seed, HOLD_DURATION_S)))


def print_hold_results(options):
    cases = [SweepCase("expresslrs-2g4-50", WIDEBAND_SWEEP, WIDEBAND_RATE)]
    for signal_name in ("expresslrs-900-25", "crossfire", "frsky-r9", "sik"):
        cases.append(SweepCase(signal_name, ("915MHz",), NARROWBAND_RATE))
    alert_counts = Parallel(-1)(delayed(count_sweep_alerts)(case, options.seed) for case in cases)
    for case, alert_count in zip(cases, alert_counts, strict=True):
        bands = " and ".join(case.band_names)
        print(f"{case.signal_name}, sweeping {bands}: {alert_count} alert(s) in {HOLD_DURATION_S // 60} minutes")


def print_sweep_table(options):
    signal_names = [name for name in SWEEP_SIGNALS if options.only in name]
    cases = [SweepCase(name, WIDEBAND_SWEEP, WIDEBAND_RATE) for name in signal_names if is_wideband(name)]
    for name in signal_names:
        if not is_wideband(name):
            cases += [SweepCase(name, (band_name,), NARROWBAND_RATE) for band_name in ("868MHz", "915MHz")]
    seeds = range(options.seed, options.seed + options.trials)
    print("| Link | Bands | Median | Slowest |\n|---|---|---|---|")
    with Parallel(-1) as parallel:
        for case in cases:
            latencies_s = parallel(delayed(measure_sweep_latency_s)(case, seed) for seed in seeds)
            summary_s = (np.median(latencies_s), max(latencies_s))
            cells = (f"{latency_s:.1f} s" if latency_s < np.inf else "missed" for latency_s in summary_s)
            print(f"| `{case.signal_name}` | {', '.join(case.band_names)} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=[*DEFAULT_SEEDS, "false-real"])
    parser.add_argument("--seed", type=int, help="the first seed")
    parser.add_argument("--trials", type=int, help="trials for each cell, or scenes in total")
    parser.add_argument("--snr", type=int, nargs="+", help="the SNRs to test, in dB")
    parser.add_argument("--only", default="", help="test only the links or recordings whose names contain this text")
    parser.add_argument("--scene", type=int, nargs="+", help="the indices of the false-alert scenes to run")
    parser.add_argument("--center-mhz", type=float, nargs="+", help="the frequencies to relabel recordings with")
    options = parser.parse_args()
    if options.table == "false-real":
        false_alerts.print_real_false_alerts(options)
        return
    if options.seed is None:
        options.seed = DEFAULT_SEEDS[options.table]
    options.trials = options.trials or DEFAULT_TRIAL_COUNTS[options.table]
    if options.table == "false-iq":
        false_alerts.print_simulated_false_alerts(false_alerts.run_iq_trial, false_alerts.IQ_SCENE_DURATION_S, options)
    elif options.table == "false-weak":
        run_trial = partial(false_alerts.run_iq_trial, draw_scene=false_alerts.draw_weak_scene)
        false_alerts.print_simulated_false_alerts(run_trial, false_alerts.IQ_SCENE_DURATION_S, options)
    elif options.table == "false-lists":
        false_alerts.print_simulated_false_alerts(
            false_alerts.run_list_trial, false_alerts.BURST_LIST_DURATION_S, options
        )
    elif options.table == "hold":
        print_hold_results(options)
    elif options.table == "sweep":
        print_sweep_table(options)
    else:
        print_detection_table(options, is_busy=options.table == "busy")


if __name__ == "__main__":
    main()
