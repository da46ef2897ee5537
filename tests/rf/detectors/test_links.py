from dataclasses import replace

import numpy as np
import pytest

import dronewatch
import evaluate_expresslrs
from dronewatch.errors import ConfigError
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.results import BURST_MEASUREMENT_DTYPE
from dronewatch.rf.detectors.links.bluetooth_rejection import is_bluetooth_subset, is_slow_connection
from dronewatch.rf.detectors.links.burst_history import ENTRY_DTYPE
from dronewatch.sim.catalogue import get_default_tuning, make_scene
from dronewatch.sim.controllers import CONTROLLERS, create_expresslrs_transmitters
from dronewatch.sim.interferers import BLE_INTERVALS_S, create_ble_connection_transmitters
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource
from dronewatch.sim.scene_context import SceneContext, create_channel_grid
from dronewatch.sim.scene_writer import write_scene
from dronewatch.sim.single_carrier import create_fsk_waveform
from dronewatch.training import trials
from recordings import DATA_DIRECTORY, read_iq
from support import ROOT, filter_new_alerts, needs_data, replay_labels, replay_source, write_sigmf

MODELS = ModelRegistry()
FAMILY_NAMES = MODELS.family_model.families
PARTIAL_DEFINITION = 'label = "x"\nfamily = "fsk"\nbandwidth = "300k"\n'


def make_bursts(starts_s, centers_hz, *, duration_s, width_hz, snr=20, family="fsk"):
    bursts = np.zeros(len(starts_s), BURST_MEASUREMENT_DTYPE)
    bursts["start_s"] = starts_s
    bursts["duration_s"] = duration_s
    bursts["center_hz"] = centers_hz
    bursts["width_hz"] = width_hz
    bursts["snr"] = snr
    bursts["family"] = FAMILY_NAMES.index(family)
    return bursts


def make_frsky_bursts(rng, *, duration_s=3, interval_s=9e-3, start_s=0.0, snr=10, family="fsk", shift_hz=0):
    """Return the bursts of a FrSky D16 link that has 10 of its 47 channels in the passband."""
    slots = np.arange(int(duration_s / interval_s))
    channels = (rng.integers(47) + slots * rng.choice([11, 13, 17, 19, 29])) % 47
    is_in_passband = channels < 10
    starts_s = start_s + slots[is_in_passband] * interval_s + rng.normal(0, 10e-6, is_in_passband.sum())
    centers_hz = 2430e6 + 1.5e6 * channels[is_in_passband] + shift_hz
    return make_bursts(starts_s, centers_hz, duration_s=4.2e-3, width_hz=190e3, snr=snr, family=family)


def detect_transmitters(*burst_lists):
    """Return the label of each distinct transmitter that is detected in the merged lists."""
    bursts = np.sort(np.concatenate(burst_lists), order="start_s")
    detections = trials.detect_links(bursts, MODELS.links, FAMILY_NAMES, sample_rate=20e6)
    return sorted(label for label, _ in {(detection.label, detection.association_key) for detection in detections})


@pytest.mark.parametrize("clock_ppm", [-2000, 0, 100])
def test_link_is_detected_despite_missing_hops_and_clock_error(clock_ppm):
    bursts = make_frsky_bursts(np.random.default_rng(0), interval_s=9e-3 * (1 + clock_ppm / 1e6))
    assert detect_transmitters(bursts) == ["frsky"]


@pytest.mark.parametrize(
    "overrides",
    [{"family": "lora"}, {"interval_s": 8.75e-3}, {"interval_s": 45e-3, "duration_s": 9}, {"shift_hz": -1.5e9}],
    ids=["family", "interval", "subharmonic", "band"],
)
def test_train_with_one_wrong_property_is_not_detected(overrides):
    assert detect_transmitters(make_frsky_bursts(np.random.default_rng(0), **overrides)) == []


def test_bursts_at_random_times_are_not_detected():
    bursts = make_frsky_bursts(np.random.default_rng(0), duration_s=300)
    bursts["start_s"] = np.random.default_rng(1).uniform(0, 300, len(bursts))
    assert detect_transmitters(bursts) == []


def test_interleaved_trains_are_two_transmitters():
    rng = np.random.default_rng(2)
    first = make_frsky_bursts(rng, duration_s=6)
    second = make_frsky_bursts(rng, duration_s=6, start_s=3.1e-3, snr=14)
    assert detect_transmitters(first, second) == ["frsky", "frsky"]


@pytest.mark.parametrize("shift_hz", [0, 13e6])
def test_replies_are_not_another_transmitter(shift_hz):
    bursts = make_frsky_bursts(np.random.default_rng(2), duration_s=6)
    replies = bursts.copy()
    replies["start_s"] += 4.5e-3
    replies["center_hz"] += shift_hz
    assert detect_transmitters(bursts, replies) == ["frsky"]


@pytest.mark.parametrize("seed", range(3))
def test_frequency_selective_fading_does_not_split_transmitter(seed):
    rng = np.random.default_rng(seed)
    bursts = make_frsky_bursts(rng, duration_s=9)
    channels = rng.integers(20, size=len(bursts))
    bursts["center_hz"] = 2430e6 + 1.5e6 * channels
    bursts["snr"] = np.where(channels < 10, 5, 50)
    assert detect_transmitters(bursts) == ["frsky"]


def test_subset_of_ble_packets_on_link_interval_is_not_detected():
    def make_bursts_on_ble_channels(starts_s):
        centers_hz = 2430e6 + 2e6 * (3 * np.arange(len(starts_s)) % 7)
        return make_bursts(starts_s, centers_hz, duration_s=1.2e-3, width_hz=700e3)

    flysky_interval_s = 3.85e-3
    ble_starts_s = (12.5e-3 * np.arange(720)[:, None] + (0, 1.44e-3)).ravel() * (1 + 20e-6)
    slots = np.rint(ble_starts_s / flysky_interval_s)
    is_on_slot = np.abs(ble_starts_s - slots * flysky_interval_s) < 60e-6
    assert detect_transmitters(make_bursts_on_ble_channels(ble_starts_s[is_on_slot])) == []

    # The control: as many bursts, on slots that are unrelated to the connection interval.
    random_slots = slots[is_on_slot] + np.random.default_rng(0).integers(9, size=is_on_slot.sum())
    assert detect_transmitters(make_bursts_on_ble_channels(random_slots * flysky_interval_s)) == ["flysky"]


@pytest.mark.parametrize(("outlier_indices", "expected"), [([], True), ([0], True), ([7], True), ([2, 5, 9], False)])
def test_ble_channel_check_tolerates_one_outlier(outlier_indices, expected):
    members = np.zeros(13, ENTRY_DTYPE)
    members["start_s"] = 9e-3 * np.arange(13) ** 2
    members["duration_s"] = 1.5e-3
    members["center_hz"] = 2430e6 + 2e6 * (3 * np.arange(13) % 7)
    members["center_hz"][outlier_indices] += 1e6
    members["trailing_count"] = 1
    assert is_bluetooth_subset(members, 9e-3, 7, 0.5) == expected


def test_ble_connection_at_ten_link_intervals_is_not_detected():
    # Spektrum's interval is 11 ms, and 70 ms is six intervals plus the delay of its second packet.
    starts_s = (0.11 * np.arange(60)[:, None] + (0, 0.07)).ravel()
    centers_hz = 2430e6 + 1e6 * np.random.default_rng(0).integers(18, size=len(starts_s))
    bursts = make_bursts(starts_s, centers_hz, duration_s=1.5e-3, width_hz=650e3)
    assert is_slow_connection(bursts, 11e-3, cycle_intervals=2)
    assert detect_transmitters(bursts) == []


def test_two_piconets_on_one_link_grid_are_not_detected():
    rng = np.random.default_rng(1)
    frame_starts_s = 7.5e-3 * np.arange(800)
    starts_s = np.sort(rng.choice(np.r_[frame_starts_s, frame_starts_s + 4.5e-3], 200, replace=False))
    centers_hz = 2470e6 + 1e6 * rng.integers(8, size=len(starts_s))
    assert detect_transmitters(make_bursts(starts_s, centers_hz, duration_s=430e-6, width_hz=400e3)) == []


@pytest.mark.parametrize(("has_hop_cycle", "expected"), [(True, ["flysky"]), (False, [])])
def test_strict_link_returns_to_a_channel_after_whole_cycles(has_hop_cycle, expected):
    rng = np.random.default_rng(2)
    slots = np.arange(2000)
    channels = rng.permutation(16)[slots % 16] if has_hop_cycle else rng.integers(16, size=len(slots))
    is_in_passband = channels < 4
    starts_s = 1.47e-3 * slots[is_in_passband]
    bursts = make_bursts(starts_s, 2430e6 + 5e6 * channels[is_in_passband], duration_s=450e-6, width_hz=600e3)
    assert detect_transmitters(bursts) == expected


@pytest.mark.parametrize(("interval_s", "cycle_s", "expected"), [(6.99e-3, 55.92e-3, ["xn297"]), (7e-3, 0.328, [])])
def test_pair_of_packets_in_a_console_frame_is_not_a_toy_drone(interval_s, cycle_s, expected):
    cycle_starts_s = np.arange(0, 5, cycle_s)
    starts_s = np.sort(np.r_[cycle_starts_s, cycle_starts_s + interval_s])
    assert detect_transmitters(make_bursts(starts_s, 2479.8e6, duration_s=290e-6, width_hz=660e3)) == expected


@pytest.mark.parametrize(("channel_spacing_hz", "expected"), [(1e6, ["expresslrs"]), (2e6, [])])
def test_link_off_its_channel_grid_must_not_be_on_ble_channels(channel_spacing_hz, expected):
    rng = np.random.default_rng(3)
    hop_starts_s = 2e-3 * np.sort(rng.choice(1000, 200, replace=False))
    starts_s = np.add.outer(hop_starts_s, [0, 1e-3]).ravel()
    centers_hz = np.repeat(2404e6 + channel_spacing_hz * np.resize(rng.permutation(9), len(hop_starts_s)), 2)
    assert detect_transmitters(make_bursts(starts_s, centers_hz, duration_s=600e-6, width_hz=500e3)) == expected


@pytest.mark.parametrize(("interval_s", "expected"), [(118e-3, ["sik"]), (120e-3, [])])
def test_slotted_meter_network_is_not_a_telemetry_radio(interval_s, expected):
    slots = np.arange(60)
    centers_hz = 865e6 + 0.2e6 * (3 * slots % 10)
    bursts = make_bursts(interval_s * slots, centers_hz, duration_s=19.5e-3, width_hz=150e3)
    assert detect_transmitters(bursts) == expected


@pytest.mark.parametrize(("is_truncated", "expected"), [(False, ["expresslrs"]), (True, [])])
def test_burst_at_the_passband_edge_is_on_no_channel_grid(is_truncated, expected):
    starts_s = np.add.outer(np.arange(0, 1, 0.034), [0, 2e-3]).ravel()
    bursts = make_bursts(starts_s, 2450.3e6, duration_s=385e-6, width_hz=700e3)
    bursts["is_truncated"] = is_truncated
    assert detect_transmitters(bursts) == expected


def test_hop_cycle_is_not_slow_connection():
    assert not is_slow_connection(make_frsky_bursts(np.random.default_rng(0)), 9e-3, cycle_intervals=47)


def test_ble_connections_at_150_shortest_intervals_are_not_detected():
    rng = np.random.default_rng(7)
    for interval_s in BLE_INTERVALS_S[:150]:
        context = SceneContext(rng, 10, 2440e6, 20e6)
        transmitters = create_ble_connection_transmitters(context, 15, interval_s=interval_s)
        scene = SceneSource(transmitters, ReceiverModel(20e6), center_hz=2440e6, duration_s=10)
        bursts = trials.simulate_burst_measurements(scene, FAMILY_NAMES, rng)
        assert detect_transmitters(bursts) == [], f"interval_s={interval_s}"


def detect_scene_transmitters(transmitters, tuning):
    """Return the labels that are detected in a list of the bursts inside the passband, with exact measurements."""
    burst_lists = []
    for transmitter in transmitters:
        is_received = np.abs(transmitter.centers_hz - tuning.center_hz) < tuning.sample_rate / 2
        bursts = make_bursts(
            transmitter.starts_s[is_received],
            transmitter.centers_hz[is_received],
            duration_s=transmitter.durations_s[is_received],
            width_hz=transmitter.widths_hz[is_received],
            snr=10 ** (transmitter.snr_db / 10),
            family=transmitter.waveforms[0].family,
        )
        burst_lists.append(bursts)
    return detect_transmitters(*burst_lists)


def get_scene_duration_s(tuning):
    return 3 if tuning.sample_rate > 10e6 else 14


@pytest.mark.parametrize("signal_name", [*CONTROLLERS, "lightbridge-video"])
def test_burst_list_of_link_is_one_transmitter(signal_name):
    tuning = get_default_tuning(signal_name)
    duration_s = get_scene_duration_s(tuning)
    scene = make_scene([(signal_name, 12)], **tuning._asdict(), duration_s=duration_s, seed=2027)
    assert detect_scene_transmitters(scene.transmitters, tuning) == [scene.transmitters[0].label]


@pytest.mark.parametrize(
    "signal_name",
    [
        *("expresslrs-2g4-flrc-1000", "expresslrs-2g4-250", "expresslrs-900-200", "crossfire", "frsky-d16", "flysky"),
        *("spektrum-dsmx-11", "futaba", "sik", "lightbridge-video", "radiolink", "skydroid", "vbar", "walkera"),
        *("xn297", "mlrs-2g4-50"),
    ],
)
def test_link_among_interferers_raises_alert(signal_name):
    tuning = get_default_tuning(signal_name)
    if tuning.sample_rate > 10e6:
        interferers = [("wifi", 12.5), ("bluetooth", 12), ("bluetooth", 15)]
    else:
        interferers = [("lorawan", 12), ("meters", 12)]
    duration_s = get_scene_duration_s(tuning)
    scene = make_scene([(signal_name, 12), *interferers], **tuning._asdict(), duration_s=duration_s, seed=2027)
    alert = next(trials.generate_new_alerts(scene, MODELS, until_s=duration_s))
    is_video = "video" in signal_name
    assert alert.label == scene.transmitters[0].label
    assert alert.kind == ("aircraft" if is_video else "controller")
    assert alert.level == ("confirmed" if is_video else "possible")


@pytest.mark.parametrize("mode", ["2g4-flrc-1000", "2g4-250", "2g4-100", "900-200", "900-150"])
@pytest.mark.parametrize(
    ("telemetry_ratio", "ends"),
    [(2, slice(0, 1)), (2, slice(1, 2)), (2, slice(0, 2)), (4, slice(0, 2)), (0, slice(0, 1))],
)
def test_expresslrs_is_one_transmitter_at_any_telemetry_ratio(mode, telemetry_ratio, ends):
    tuning = get_default_tuning(f"expresslrs-{mode}")
    context = SceneContext(np.random.default_rng(0), 3, *tuning)
    transmitters = create_expresslrs_transmitters(context, 20, mode=mode, telemetry_ratio=telemetry_ratio)
    assert detect_scene_transmitters(transmitters[ends], tuning) == ["expresslrs"]


@pytest.mark.parametrize(("first_channel_hz", "expected"), [(2430e6, []), (2430.4e6, ["expresslrs"])])
def test_game_controller_with_flrc_timing_is_rejected_by_channel_grid(first_channel_hz, expected):
    slots = np.arange(400)
    centers_hz = first_channel_hz + 1e6 * (7 * (slots // 2) % 17)
    assert detect_transmitters(make_bursts(2e-3 * slots, centers_hz, duration_s=0.37e-3, width_hz=700e3)) == expected


def test_expresslrs_reply_that_merges_with_its_packet_is_not_frsky():
    slots = np.arange(300)
    centers_hz = 910e6 + 0.6e6 * np.random.default_rng(0).integers(20, size=150)[slots // 2]
    bursts = make_bursts(10e-3 * slots, centers_hz, duration_s=8.96e-3, width_hz=500e3, family="lora")
    assert detect_transmitters(bursts) == ["expresslrs"]


@needs_data
@pytest.mark.parametrize(
    ("mode_name", "telemetry_ratio", "case_name"),
    [("250", 2, "handset"), ("250", 8, "aircraft"), ("500", 2, "gemini"), ("fsk", 4, "tuned-high")],
)
def test_real_expresslrs_packets_raise_one_alert(mode_name, telemetry_ratio, case_name):
    mode, case = evaluate_expresslrs.MODES[mode_name], evaluate_expresslrs.CASES[case_name]
    alerts = evaluate_expresslrs.list_alerts(mode, telemetry_ratio, case, duration_s=1.5, seed=2027)
    assert [alert.label for alert in alerts] == ["expresslrs"]


@needs_data
@pytest.mark.parametrize(
    ("label", "recording_name", "duration_s"), [("walkera", "walkera_devo", 0.73e-3), ("xn297", "xn297", 0.48e-3)]
)
def test_real_controller_packets_raise_alert(label, recording_name, duration_s):
    packet = evaluate_expresslrs.read_packet(f"controllers/{recording_name}", 1e6, duration_s)
    scene = make_scene([(label, 15)], **get_default_tuning(label)._asdict(), duration_s=2, seed=2027)
    scene.transmitters = [replace(end, waveforms=[packet] * len(end.waveforms)) for end in scene.transmitters]
    assert next(trials.generate_new_alerts(scene, MODELS, until_s=2)).label == label


@pytest.mark.parametrize(("shift_hz", "is_unusual"), [(0, False), (-230e6, True)])
def test_link_outside_its_band_needs_more_bursts_and_says_so(shift_hz, is_unusual):
    slots = np.cumsum(np.resize([3, 4, 1, 5, 2, 7], 30))
    centers_hz = 2430e6 + shift_hz + 1.5e6 * (3 * np.arange(len(slots)) % 10)
    bursts = make_bursts(9e-3 * slots, centers_hz, duration_s=4.5e-3, width_hz=190e3)
    detection = next(trials.detect_links(bursts, MODELS.links, FAMILY_NAMES, sample_rate=20e6))
    assert detection.label == "frsky"
    assert ("outside its usual band" in detection.reason) == is_unusual
    assert detect_transmitters(bursts[:9]) == ([] if is_unusual else ["frsky"])


def test_three_simultaneous_links_raise_three_alerts():
    signals = [("expresslrs-2g4-250", 10), ("frsky-d16", 10), ("flysky", 10), ("wifi", 12.5), ("bluetooth", 12)]
    scene = make_scene(signals, center_hz=2437e6, sample_rate=20e6, duration_s=4, seed=2027)
    assert sorted(alert.label for alert in filter_new_alerts(replay_source(scene))) == ["expresslrs", "flysky", "frsky"]


@needs_data
@pytest.mark.parametrize(
    "recording_name",
    [
        "f2360_s19.2_bw20_0.08s_hackrf",
        "f2585_s19.2_bw20_0.08s_hackrf_home",
        "f806_s19.2_bw20_0.08s_hackrf",
        "cv2x_sidelink",
    ],
)
def test_real_lte_at_2_4_ghz_raises_no_alert(tmp_path, recording_name):
    iq, recording = read_iq(DATA_DIRECTORY / f"rf/lte/{recording_name}.sigmf-meta")
    assert replay_labels(write_sigmf(tmp_path / "x", np.resize(iq, 15_000_000), recording.sample_rate, 2437e6)) == []


def test_documented_example_definition_detects_its_link(tmp_path):
    definition_path = tmp_path / "acme.toml"
    definition_path.write_text((ROOT / "docs/links.md").read_text().split("```toml\n")[1].split("```")[0])
    context = SceneContext(np.random.default_rng(0), 2, 2440e6, 10e6)
    starts_s = context.draw_periodic_times(14e-3)
    centers_hz = np.resize(context.rng.permutation(create_channel_grid(2410, 2.5, 24)), len(starts_s))
    waveform = create_fsk_waveform(250e3, 80e3, 2.1e-3)
    transmitter = context.create_transmitter("x", waveform, starts_s, centers_hz, snr_db=10)
    path = write_scene(SceneSource([transmitter], ReceiverModel(10e6), center_hz=2440e6, duration_s=2), tmp_path / "x")
    assert replay_labels(path) == ["unknown_link"]
    assert replay_labels(path, links=[definition_path]) == ["acme"]
    assert replay_labels(path, links=[tmp_path]) == ["acme"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PARTIAL_DEFINITION + "duration_ms = 2", "either interval_ms or"),
        (PARTIAL_DEFINITION + "duration_ms = 2\nmin_airtime = 0.1", "without interval_ms needs bands"),
        (PARTIAL_DEFINITION + "duration_ms = 20\ninterval_ms = 5", "shorter than interval_ms"),
        (PARTIAL_DEFINITION + "duration_ms = 2\ninterval_ms = [5, 41]", "at most 8 times the lowest"),
        (PARTIAL_DEFINITION + "duration_ms = [3, 2]\ninterval_ms = 5", "lowest, highest"),
        (PARTIAL_DEFINITION + "duration_ms = 2\ninterval = 5", "did you mean 'interval_ms'"),
        (PARTIAL_DEFINITION.replace("fsk", "gfsk") + "duration_ms = 2\ninterval_ms = 5", "no family 'gfsk'"),
    ],
)
def test_invalid_definition_error_names_file_and_cause(tmp_path, video_file, text, message):
    (tmp_path / "x.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"x.toml: .*{message}"):
        list(dronewatch.replay(video_file, links=[tmp_path]))
