"""The false-alert evaluations of evaluate_links.py: scenes of everyday traffic, and looped real recordings."""

import sys
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.interferers import BLE_INTERVALS_S, create_ble_connection_transmitters
from dronewatch.sim.scene import SceneSource
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.scrambled_scene import ScrambledScene
from dronewatch.sim.switching_supply import SWITCHING_SUPPLIES
from dronewatch.sim.waveform import Waveform
from dronewatch.training import trials
from recordings import LoopedRecording, list_lookalike_recordings, list_negative_recordings, read_iq

IQ_SCENE_DURATION_S = 10
BURST_LIST_DURATION_S = 60
LOOP_DURATION_S = 4
RELABELLED_CENTERS_MHZ = (433.92, 868, 915, 1280, 2437, 5800)
PROGRESS_LINE_COUNT = 20
# The scenes of `false-weak`.
UNDER_NOISE_PROBABILITY = 0.65
SUPPLY_PROBABILITY = 0.08  # of each kind
SPUR_COUNTS = (0, 0, 2, 6)


class Environment(NamedTuple):
    """Where a receiver is tuned, and the probability that each signal is present there."""

    ranges_mhz: list[tuple[float, float]]
    sample_rates: list[float]
    signal_probabilities: list[tuple[str, float]]


class FalseAlert(NamedTuple):
    label: str
    description: str


def list_cellular_probabilities(probability):
    return [(name, probability) for name in ("lte", "lte-uplink", "lte-volte", "lte-tdd", "nr-uplink", "nr-tdd")]


# Cellular signals are also placed inside the drone bands, so that the band alone cannot reject them.
BAND_2G4 = Environment(
    [(2405, 2478)],
    [10e6, 20e6],
    [
        *((name, 0.5) for name in ("wifi", "bluetooth", "bluetooth", "ble-adverts", "ble-connection", "zigbee")),
        *((name, 0.3) for name in ("ble-connection", "microwave", "mouse", "keyboard")),
        *((name, 0.15) for name in ("gamepad-bluetooth", "gamepad-dongle", "gamepad-hopping", "cordless-phone")),
        *list_cellular_probabilities(0.06),
    ],
)
BAND_5G8 = Environment(
    [(5600, 5650), (5735, 5840), (5735, 5840)],
    [10e6, 20e6],
    [
        *(("wifi", 0.6), ("cordless-phone", 0.2), ("radar-pulsed", 0.3), ("radar-chirped", 0.3)),
        *list_cellular_probabilities(0.12),
    ],
)
BAND_SUB_GHZ = Environment(
    [(903, 927), (864, 870)],
    [2.4e6],
    [
        *((name, 0.5) for name in ("lorawan", "meshtastic", "meters", "meters", "smart-meters")),
        *list_cellular_probabilities(0.08),
    ],
)
BAND_433 = Environment(
    [(433, 435)], [2.4e6], [("meshtastic", 0.6), ("analog-tv", 0.3), *list_cellular_probabilities(0.1)]
)
BAND_1G2 = Environment(
    [(1220, 1360)],
    [2.4e6, 10e6],
    [("radar-pulsed", 0.5), ("radar-chirped", 0.5), ("analog-tv", 0.2), *list_cellular_probabilities(0.08)],
)
BROADCAST_BAND = Environment([(470, 790)], [2.4e6, 10e6], [("analog-tv", 1)])
DECT_BAND = Environment([(1882, 1898), (1921, 1929)], [2.4e6, 10e6], [("dect", 1), ("lte-uplink", 0.3)])
CELLULAR_BANDS = Environment(
    [(703, 748), (832, 862), (1710, 1785), (2300, 2395), (2500, 2690), (3400, 3800)],
    [2.4e6, 20e6, 20e6],
    list_cellular_probabilities(0.25),
)
# Scenes cycle through these. The length is odd, so that every entry occurs with and without a real recording.
ENVIRONMENTS = (
    *(BAND_SUB_GHZ, BAND_2G4, BAND_5G8, BAND_2G4, BAND_1G2),
    *(BAND_SUB_GHZ, BAND_2G4, CELLULAR_BANDS, BAND_433, BAND_2G4),
    *(BAND_SUB_GHZ, BAND_2G4, BAND_5G8, BROADCAST_BAND, BAND_SUB_GHZ, BAND_2G4, DECT_BAND),
)


def list_real_recordings():
    return [*list_negative_recordings(), *list_lookalike_recordings()]


def get_environment(scene_index):
    return ENVIRONMENTS[scene_index % len(ENVIRONMENTS)]


def draw_visible_snr_db(rng):
    return rng.uniform(0, 25)


def draw_weak_snr_db(rng):
    return rng.uniform(-15, 0) if rng.random() < UNDER_NOISE_PROBABILITY else draw_visible_snr_db(rng)


def draw_negative_scene(rng, environment, duration_s, draw_snr_db=draw_visible_snr_db):
    """Return a scene with a random selection of the environment's signals and no drone, and its description."""
    center_hz = 1e6 * rng.uniform(*rng.choice(environment.ranges_mhz))
    sample_rate = rng.choice(environment.sample_rates)
    names = []
    while not names:
        names = [name for name, probability in environment.signal_probabilities if rng.random() < probability]
    signals = [(name, draw_snr_db(rng)) for name in names]
    seed = int(rng.integers(2**31))
    scene = make_scene(signals, center_hz=center_hz, sample_rate=sample_rate, duration_s=duration_s, seed=seed)
    signal_text = ", ".join(f"{name}:{snr_db:.0f}" for name, snr_db in signals)
    return scene, f"{center_hz / 1e6:.1f} MHz, {sample_rate / 1e6:g} MS/s: {signal_text}"


def create_recording_transmitter(path, context):
    """Return a transmitter that repeats a real recording, with or without pauses, at a random offset."""
    iq, recording = read_iq(path)
    sample_rate = recording.sample_rate
    iq = iq[: int(0.3 * sample_rate)]
    waveform = Waveform("real", sample_rate, len(iq) / sample_rate, sample_rate, lambda _: iq)
    rng = context.rng
    starts_s = context.draw_periodic_times(waveform.duration_s * rng.choice([1, rng.uniform(1, 8)]))
    offset_range_hz = max(0.1 * context.width_hz, context.width_hz - sample_rate)
    center_hz = context.center_hz + rng.uniform(-0.5, 0.5) * offset_range_hz
    return context.create_transmitter(path.stem, [waveform], starts_s, center_hz, snr_db=rng.uniform(0, 15))


def describe_alert(alert, input_text):
    """Return the record of an alert or a detection."""
    return FalseAlert(alert.label, f"{input_text}\n    {alert.label} at {alert.offset_s:.2f} s: {alert.reason}")


def draw_iq_scene(seed, scene_index):
    """Return a drone-free scene and its description. Every second scene includes a real recording."""
    rng = np.random.default_rng([seed, scene_index])
    scene, description = draw_negative_scene(rng, get_environment(scene_index), IQ_SCENE_DURATION_S)
    if scene_index % 2:
        paths = list_real_recordings()
        context = SceneContext(rng, IQ_SCENE_DURATION_S, scene.center_hz, scene.sample_rate)
        transmitter = create_recording_transmitter(paths[scene_index // 2 % len(paths)], context)
        description += f", real {transmitter.label}:{transmitter.snr_db:.0f}"
        scene = SceneSource(
            [*scene.transmitters, transmitter],
            scene.receiver.with_headroom(transmitter.snr_db + 6),
            center_hz=scene.center_hz,
            duration_s=IQ_SCENE_DURATION_S,
            seed=scene_index,
        )
    return scene, description


def draw_weak_scene(seed, scene_index):
    """Return a scene like `draw_iq_scene`'s with switching supplies and spurs, and most signals under the noise."""
    rng = np.random.default_rng([seed, scene_index, 1])
    environment = get_environment(scene_index)
    probabilities = [*environment.signal_probabilities, *((name, SUPPLY_PROBABILITY) for name in SWITCHING_SUPPLIES)]
    environment = environment._replace(signal_probabilities=probabilities)
    scene, description = draw_negative_scene(rng, environment, IQ_SCENE_DURATION_S, draw_weak_snr_db)
    transmitters = list(scene.transmitters)
    receiver = scene.receiver
    if scene_index % 2:
        paths = list_real_recordings()
        context = SceneContext(rng, IQ_SCENE_DURATION_S, scene.center_hz, scene.sample_rate)
        snr_db = draw_weak_snr_db(rng) - 5  # over the recording's whole band, as in `draw_iq_scene`
        path = paths[rng.integers(len(paths))]
        transmitters.append(replace(create_recording_transmitter(path, context), snr_db=snr_db))
        description += f", real {path.stem}:{snr_db:.0f}"
        receiver = receiver.with_headroom(snr_db + 6)
    spur_count = int(rng.choice(SPUR_COUNTS))
    scene = ScrambledScene(
        transmitters,
        receiver,
        center_hz=scene.center_hz,
        duration_s=IQ_SCENE_DURATION_S,
        seed=int(rng.integers(2**31)),
        spur_count=spur_count,
    )
    return scene, f"{description}, {spur_count} spurs"


def run_iq_trial(seed, scene_index, draw_scene=draw_iq_scene):
    """Return the alerts of one scene."""
    scene, description = draw_scene(seed, scene_index)
    alerts = trials.generate_new_alerts(scene, ModelRegistry(), until_s=IQ_SCENE_DURATION_S)
    return [describe_alert(alert, f"--seed {seed} --scene {scene_index} ({description})") for alert in alerts]


def run_list_trial(seed, scene_index):
    """Return the first detection, if any, in one scene's burst list.

    Every 2.4 GHz scene has a Bluetooth LE connection, and these cycle through the valid intervals.
    """
    rng = np.random.default_rng([seed, scene_index])
    environment = get_environment(scene_index)
    scene, description = draw_negative_scene(rng, environment, BURST_LIST_DURATION_S)
    if environment is BAND_2G4:
        connection_index = sum(get_environment(index) is BAND_2G4 for index in range(scene_index))
        interval_s = BLE_INTERVALS_S[connection_index % len(BLE_INTERVALS_S)]
        context = SceneContext(rng, BURST_LIST_DURATION_S, scene.center_hz, scene.sample_rate)
        connection = create_ble_connection_transmitters(context, rng.uniform(3, 25), interval_s=interval_s)
        scene.transmitters = [*scene.transmitters, *connection]
    models = ModelRegistry()
    family_names = models.family_model.families
    bursts = trials.simulate_burst_measurements(scene, family_names, rng)
    detection = next(trials.detect_links(bursts, models.links, family_names, sample_rate=scene.sample_rate), None)
    return [describe_alert(detection, f"--seed {seed} --scene {scene_index} ({description})")] if detection else []


def run_real_trial(path, center_mhz):
    """Return the alerts of one recording that is looped, and labelled with another centre frequency."""
    source = LoopedRecording(path, center_hz=1e6 * center_mhz, duration_s=LOOP_DURATION_S)
    alerts = trials.generate_new_alerts(source, ModelRegistry(), until_s=np.inf)
    return [describe_alert(alert, f"--only {path.stem} --center-mhz {center_mhz:g}") for alert in alerts]


def measure_trial(run_trial, arguments):
    """Return a trial's alerts and its CPU time in seconds."""
    start_s = time.process_time()
    return run_trial(*arguments), time.process_time() - start_s


def print_false_alerts(run_trial, trial_arguments, trial_duration_s):
    """Print each alert as its trial ends, the progress on stderr, and then the totals."""
    counts = Counter()
    total_cpu_s = 0.0
    trial_count = len(trial_arguments)
    jobs = (delayed(measure_trial)(run_trial, arguments) for arguments in trial_arguments)
    results = Parallel(-1 if trial_count > 1 else 1, return_as="generator_unordered")(jobs)
    for done_count, (alerts, cpu_s) in enumerate(results, 1):
        total_cpu_s += cpu_s
        for alert in alerts:
            counts[alert.label] += 1
            print(alert.description, flush=True)
        if done_count % (1 + trial_count // PROGRESS_LINE_COUNT) == 0:
            print(f"{done_count}/{trial_count} trials, {counts.total()} false alerts", file=sys.stderr, flush=True)
    total_s = trial_count * trial_duration_s
    print(f"{counts.total()} false alerts in {trial_count} trials, {total_s / 3600:.2f} hours", dict(counts))
    print(f"{total_cpu_s / total_s:.3f} s of CPU for each second")


def print_simulated_false_alerts(run_trial, scene_duration_s, options):
    scene_indices = options.scene or range(options.trials)
    print_false_alerts(run_trial, [(options.seed, index) for index in scene_indices], scene_duration_s)


def list_real_cases(options):
    """Return the pairs of recording and centre frequency in MHz that the options select."""
    paths = [path for path in list_real_recordings() if options.only in f"{path.parent.name}/{path.stem}"]
    if not paths:
        sys.exit(f"no real recording matches --only '{options.only}'; set DRONEWATCH_DATA to their directory")
    centers_mhz = options.center_mhz or RELABELLED_CENTERS_MHZ
    return [(path, center_mhz) for center_mhz in centers_mhz for path in paths]


def print_real_false_alerts(options):
    print_false_alerts(run_real_trial, list_real_cases(options), LOOP_DURATION_S)
