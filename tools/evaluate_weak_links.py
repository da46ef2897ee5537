"""Measure the detection of links under the noise, and print the tables of docs/results.md.

    .venv/bin/python tools/evaluate_weak_links.py trials [--links PATTERN] [--conditions quiet all] [--snr DB]
    .venv/bin/python tools/evaluate_weak_links.py negatives [--set weak|iq|real] [--band-mhz LOW HIGH] [--scene N]
    .venv/bin/python tools/evaluate_weak_links.py cost [--cases PATTERN]

A trial succeeds if it raises exactly one alert, with the link's label, within 3 s. A cell has the successes, their
median time, and the labels of any trials with other alerts. Without --snr, a link is at its target SNR in a quiet band,
and 3 dB higher in any other condition. weak_link_scenes.py has the links and the conditions.
The published figures use the default seeds. Seeds below 1000 were used in development.
"""

import argparse
import hashlib
import os
import sys
import time
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from joblib import Parallel, delayed

import false_alerts
from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors.registry import DETECTOR_MODULES
from dronewatch.rf.warm_up import warm_up_rf_kernels
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.scrambled_scene import ScrambledScene
from dronewatch.training import trials
from recordings import LoopedRecording
from weak_link_scenes import CONDITIONS, DEADLINE_S, LINKS, create_scene

DETECTOR_PACKAGE = "dronewatch.rf.detectors."
PERMITTED_LOSS_DB = 3
MAX_SCENES_PER_SELECTED_SCENE = 200
DETECTOR_METHODS = ("plan_epoch", "apply_analyses", "apply_classifications", "review_epoch")


class CostCase(NamedTuple):
    center_hz: float
    sample_rate: float
    signal_names: tuple[str, ...] = ()


COST_SNR_DB = 12.5
COST_CASES = {
    "915-quiet": CostCase(915e6, 2.4e6),
    "915-busy": CostCase(915e6, 2.4e6, ("lorawan", "meshtastic", "meters")),
    "1280-quiet": CostCase(1280e6, 2.4e6),
    "2440-quiet": CostCase(2440e6, 20e6),
    "2440-busy": CostCase(2440e6, 20e6, ("wifi", "bluetooth")),
    "5785-quiet": CostCase(5785e6, 20e6),
}


@cache
def load_models():
    return ModelRegistry()


def list_detector_modules(options):
    modules = [DETECTOR_PACKAGE + name for name in options.detectors] if options.detectors else DETECTOR_MODULES
    return list(dict.fromkeys([*modules, *(DETECTOR_PACKAGE + name for name in options.add)]))


def load_specs(options):
    return [import_module(module_name).SPEC for module_name in list_detector_modules(options)]


def list_alerts(source, specs, *, stops_at_first=False):
    """Return the new alerts of `source`, from a processor that has only the detectors of `specs`."""
    alerts = []
    with patch("dronewatch.rf.processor.load_detector_specs", lambda: specs):
        for alert in trials.generate_new_alerts(source, load_models(), until_s=np.inf):
            if alert.state == "new":
                alerts.append(alert)
                if stops_at_first:
                    break
    return alerts


def attach_sample_cache(scene, cache_directory):
    """Make `scene` store its samples in a file, and read them from there in later runs. Return `scene`.

    The file is named after the receiver and the schedule, so it must be deleted if only a waveform changes.
    """
    if cache_directory is None:
        return scene
    digest = hashlib.sha256(repr((scene.receiver, scene.center_hz, getattr(scene, "spur_count", None))).encode())
    for item in scene.transmitters:
        digest.update(np.r_[item.snr_db, item.starts_s, item.centers_hz, item.multipath.gains].tobytes())
    cache_directory.mkdir(parents=True, exist_ok=True)
    path = cache_directory / f"{digest.hexdigest()[:20]}.iq"
    path.touch()
    render_samples = scene.render_samples

    def read_samples(first_sample, sample_count, center_hz):
        offset = 2 * scene.dtype.itemsize * first_sample
        values = np.fromfile(path, scene.dtype, count=2 * sample_count, offset=offset)
        if len(values) == 2 * sample_count:
            return values.reshape(-1, 2)
        samples = render_samples(first_sample, sample_count, center_hz)
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), samples.tobytes(), offset)
        return samples

    scene.render_samples = read_samples
    return scene


def run_link_trial(link_name, snr_db, condition_name, seed, options):
    """Return the alerts of one trial, and the expected label."""
    scene = create_scene(
        link_name,
        snr_db,
        condition_name,
        seed=seed,
        sample_rate=options.rate,
        duration_s=options.duration or DEADLINE_S,
    )
    alerts = list_alerts(attach_sample_cache(scene, options.cache), load_specs(options), stops_at_first=options.fast)
    if options.verbose:
        texts = [f"{alert.label} at {alert.offset_s:.2f} s: {alert.reason}" for alert in alerts]
        case = f"{link_name}, {condition_name}, {snr_db:g} dB, seed {seed}, {scene.center_hz / 1e6:.2f} MHz"
        print(f"{case}: {'; '.join(texts) or 'none'}", file=sys.stderr, flush=True)
    return alerts, scene.transmitters[0].label


def format_cell(results):
    """Return the summary of pairs of alerts and expected label."""
    times_s = []
    failures = Counter()
    for alerts, expected_label in results:
        labels = [alert.label for alert in alerts]
        if labels == [expected_label]:
            times_s.append(alerts[0].offset_s)
        elif labels:
            failures[" + ".join(labels)] += 1
    parts = [f"{len(times_s)}/{len(results)}", *([f"{np.median(times_s):.1f} s"] if times_s else [])]
    return ", ".join([*parts, *(f"{count} as {labels}" for labels, count in failures.items())])


def select_names(names, patterns):
    selected = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    return selected or sys.exit(f"no name matches {' or '.join(patterns)}; the names are {', '.join(names)}")


def print_trial_table(options):
    seeds = range(options.seed, options.seed + options.trials)
    print("| Link | Signal | Condition | SNR | Alerts |\n|---|---|---|---|---|")
    for link_name in select_names(LINKS, options.links):
        link = LINKS[link_name]
        for condition_name in options.conditions:
            for snr_db in options.snr or [link.target_snr_db + PERMITTED_LOSS_DB * (condition_name != "quiet")]:
                run_trial = delayed(partial(run_link_trial, link_name, snr_db, condition_name))
                cell = format_cell(Parallel(-1)(run_trial(seed, options) for seed in seeds))
                origin = "real" if link.is_real else "simulated"
                print(f"| `{link_name}` | {origin} | {condition_name} | {snr_db:g} dB | {cell} |", flush=True)


def run_negative_scene(scene_index, options):
    draw_scene = false_alerts.draw_weak_scene if options.set == "weak" else false_alerts.draw_iq_scene
    scene, description = draw_scene(options.seed, scene_index)
    scene.duration_s = get_negative_duration_s(options)
    input_text = f"--set {options.set} --seed {options.seed} --scene {scene_index} ({description})"
    if options.verbose:
        print(input_text, file=sys.stderr, flush=True)
    alerts = list_alerts(attach_sample_cache(scene, options.cache), load_specs(options))
    return [false_alerts.describe_alert(alert, input_text) for alert in alerts]


def run_negative_recording(path, center_mhz, options):
    source = LoopedRecording(path, center_hz=1e6 * center_mhz, duration_s=get_negative_duration_s(options))
    input_text = f"--set real --only {path.stem} --center-mhz {center_mhz:g}"
    return [false_alerts.describe_alert(alert, input_text) for alert in list_alerts(source, load_specs(options))]


def get_negative_duration_s(options):
    full_duration_s = false_alerts.LOOP_DURATION_S if options.set == "real" else false_alerts.IQ_SCENE_DURATION_S
    return min(options.duration or np.inf, full_duration_s)


def select_scene_indices(options):
    """Return the first `options.trials` scenes that are tuned inside --band-mhz and whose description has --only."""
    draw_scene = false_alerts.draw_weak_scene if options.set == "weak" else false_alerts.draw_iq_scene
    low_mhz, high_mhz = options.band_mhz
    indices = []
    for index in range(options.trials * MAX_SCENES_PER_SELECTED_SCENE):
        ranges_mhz = false_alerts.get_environment(index).ranges_mhz
        if len(indices) < options.trials and any(low < high_mhz and high > low_mhz for low, high in ranges_mhz):
            scene, description = draw_scene(options.seed, index)
            if low_mhz <= scene.center_hz / 1e6 <= high_mhz and options.only in description:
                indices.append(index)
    return indices or sys.exit(f"no scene matches --band-mhz {low_mhz:g} {high_mhz:g} and --only '{options.only}'")


def print_negative_results(options):
    if options.set == "real":
        run_trial = run_negative_recording
        arguments = [(*case, options) for case in false_alerts.list_real_cases(options)]
    else:
        run_trial = run_negative_scene
        arguments = [(index, options) for index in options.scene or select_scene_indices(options)]
    false_alerts.print_false_alerts(run_trial, arguments, get_negative_duration_s(options))


def call_with_timer(cpu_times_s, name, function, *arguments):
    start_s = time.process_time()
    result = function(*arguments)
    cpu_times_s[name] += time.process_time() - start_s
    return result


def create_timed_detector(create_detector, call_timed, context):
    """Return a detector whose methods, jobs and analyses run through `call_timed`."""
    detector = create_detector(context)
    for method_name in DETECTOR_METHODS:
        setattr(detector, method_name, partial(call_timed, getattr(detector, method_name)))
    plan_epoch = detector.plan_epoch

    def plan_timed_epoch(epoch):
        plan = plan_epoch(epoch)
        jobs, analyses = ([partial(call_timed, job) for job in group] for group in (plan.jobs, plan.analyses))
        return plan._replace(jobs=jobs, analyses=analyses)

    detector.plan_epoch = plan_timed_epoch
    return detector


def measure_core_shares(case, options):
    """Return the CPU time for each second of samples, by detector. Shared work is charged to its first user."""
    duration_s = options.duration or DEADLINE_S
    tuning = {"center_hz": case.center_hz, "duration_s": duration_s, "seed": options.seed}
    signals = [(name, COST_SNR_DB) for name in case.signal_names]
    drawn = make_scene(signals, sample_rate=case.sample_rate, sample_format="cs8", **tuning)
    scene = attach_sample_cache(ScrambledScene(drawn.transmitters, drawn.receiver, **tuning), options.cache)
    specs = load_specs(options)
    with patch("dronewatch.rf.warm_up.load_detector_specs", lambda: specs):
        warm_up_rf_kernels(StftGeometry.from_sample_rate(case.sample_rate), load_models().rf_models, [scene.dtype])
    scene.duration_s = duration_s / 10  # loads the remaining kernels
    list_alerts(scene, specs)

    scene.duration_s = duration_s
    cpu_times_s = Counter()
    scene.render_samples = partial(call_with_timer, cpu_times_s, "simulation", scene.render_samples)
    timed_specs = []
    for module_name, spec in zip(list_detector_modules(options), specs, strict=True):
        call_timed = partial(call_with_timer, cpu_times_s, module_name.removeprefix(DETECTOR_PACKAGE))
        create_detector = partial(create_timed_detector, spec.create_detector, call_timed)
        timed_specs.append(replace(spec, create_detector=create_detector))
    call_with_timer(cpu_times_s, "total", list_alerts, scene, timed_specs)
    total_s = cpu_times_s.pop("total") - cpu_times_s.pop("simulation")
    shares = {**cpu_times_s, "everything else": total_s - cpu_times_s.total(), "total": total_s}
    return {name: time_s / duration_s for name, time_s in shares.items()}


def print_cost_table(options):
    case_names = select_names(COST_CASES, options.cases)
    columns = [measure_core_shares(COST_CASES[name], options) for name in case_names]
    headings = [f"{name}, {COST_CASES[name].sample_rate / 1e6:g} MS/s" for name in case_names]
    print(f"| Share of one core | {' | '.join(headings)} |\n|---|{'---|' * len(headings)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{column[name]:.1%}' for column in columns)} |")


def main():
    modes = {"trials": print_trial_table, "negatives": print_negative_results, "cost": print_cost_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_option = parser.add_argument
    add_option("mode", choices=modes)
    add_option("--detectors", nargs="+", help=f"run only these modules of {DETECTOR_PACKAGE[:-1]}")
    add_option("--add", nargs="+", default=[], help="also run these modules, which need not be registered")
    add_option("--seed", type=int, default=18_000, help="the first seed")
    add_option("--trials", type=int, default=20, help="trials for each cell, or scenes in total")
    add_option("--duration", type=float, help="of each scene, in seconds")
    add_option("--cache", type=Path, help="a directory for rendered samples: 40 MB for each second at 20 MS/s")
    add_option("--verbose", action="store_true", help="print every trial on stderr")
    add_option("--links", nargs="+", default=["*"], help="trials: shell patterns of link names")
    add_option("--conditions", nargs="+", choices=CONDITIONS, default=["quiet"], help="trials")
    add_option("--snr", type=float, nargs="+", help="trials: in-band SNRs in dB")
    add_option("--rate", type=float, help="trials: the sample rate, instead of the link's default")
    add_option("--fast", action="store_true", help="trials: stop at the first alert, so that no second one is seen")
    add_option("--set", choices=("weak", "iq", "real"), default="weak", help="negatives: as in evaluate_links.py")
    add_option("--scene", type=int, nargs="+", help="negatives: the indices of the scenes")
    add_option("--band-mhz", type=float, nargs=2, default=(0, np.inf), help="negatives: the range of tunings")
    add_option("--only", default="", help="negatives: text that a scene's description or a recording's name contains")
    add_option("--center-mhz", type=float, nargs="+", help="negatives: the frequencies to relabel recordings with")
    add_option("--cases", nargs="+", default=["*"], help=f"cost: shell patterns of {', '.join(COST_CASES)}")
    options = parser.parse_args()
    modes[options.mode](options)
    print(f"{time.process_time():.0f} s of CPU in this process", file=sys.stderr)


if __name__ == "__main__":
    main()
