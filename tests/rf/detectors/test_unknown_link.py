"""Emitter measurements and `unknown_link`: on burst lists where timing decides, and on samples where it does not."""

from collections import Counter

import numpy as np
import pytest

from dronewatch.dsp.sample_formats import from_complex
from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import run_synchronously
from dronewatch.node.processors import ProcessorSettings
from dronewatch.results import BURST_MEASUREMENT_DTYPE, BurstSpan, Detection
from dronewatch.rf.detectors.unknown_link.cyclic_prefix import check_cyclic_prefix
from dronewatch.rf.detectors.unknown_link.grouping import STORED_BURST_DTYPE
from dronewatch.rf.detectors.unknown_link.interval_search import fit_interval
from dronewatch.rf.detectors.unknown_link.survey import EmitterSurvey
from dronewatch.rf.snippet import IqSnippet
from dronewatch.sim.catalogue import INTERFERER_SIGNALS, get_default_tuning, make_scene
from dronewatch.sim.cellular_waveforms import create_lte_pusch_waveform, create_nr_data_waveform
from dronewatch.sim.ofdm import create_lte_waveform, create_wifi_ofdm_waveform
from dronewatch.sim.receiver import Multipath
from dronewatch.sim.scene import apply_channel
from dronewatch.sim.single_carrier import create_wifi_dsss_waveform
from dronewatch.sim.unlisted import create_generic_ofdm_waveform
from dronewatch.training import trials
from recordings import list_lookalike_recordings, read_iq
from support import make_noise, needs_data

MODELS = ModelRegistry()
FAMILIES = MODELS.family_model.families
CENTER_HZ = 2437e6
SAMPLE_RATE = 20e6
ANALYSIS_STEP_S = 0.35
HOPPER_REASON = "hops at a steady interval"
FRAGMENT_REASON = "fragments of another signal"
WIFI = {"width_hz": 17e6, "family": "wifi_ofdm"}


def make_bursts(
    interval_ms, *, duration_ms=0.9, width_hz=0.4e6, channel_count=40, family="fsk", center_hz=CENTER_HZ, span_s=3.0
):
    """Return the bursts that a 20 MHz passband shows of a hopper with channels 1.7 MHz apart."""
    rng = np.random.default_rng(0)
    starts_s = np.arange(0.003, span_s, interval_ms / 1e3)
    offsets_hz = np.resize(1.7e6 * (rng.permutation(channel_count) - channel_count // 2), len(starts_s))
    bursts = np.zeros(len(starts_s), BURST_MEASUREMENT_DTYPE)
    bursts["start_s"] = starts_s + rng.normal(0, 12e-6, len(starts_s))
    bursts["center_hz"] = center_hz + offsets_hz
    bursts["duration_s"] = duration_ms / 1e3
    bursts["width_hz"] = width_hz
    bursts["snr"] = 10
    bursts["family"] = FAMILIES.index(family)
    return bursts[np.abs(offsets_hz) < SAMPLE_RATE / 2]


def run_survey(bursts, *, detections=(), links=(), center_hz=CENTER_HZ, sample_rate=SAMPLE_RATE):
    """Return all detections and the last emitter measurements."""
    survey = EmitterSurvey(StftGeometry.from_sample_rate(sample_rate), links, FAMILIES, Counter())
    survey.reported_links.add_detections(detections)
    steps = np.ceil(bursts["start_s"] / ANALYSIS_STEP_S)
    reviews = []
    for step in np.unique(steps):
        survey.add_bursts(bursts[steps == step])
        reviews.append(survey.analyse_bursts(step * ANALYSIS_STEP_S, center_hz=center_hz, segment_start_s=0.0))
    return [detection for review in reviews for detection in review.detections], reviews[-1].emitters


def make_neighbours(bursts, *, delay_ms, duration_ms, offset_hz=0.0, width_hz=0.4e6, snr=10, family="unknown"):
    """Return one other burst for each of `bursts`, which starts `delay_ms` after it."""
    neighbours = bursts.copy()
    neighbours["start_s"] += delay_ms / 1e3
    neighbours["center_hz"] += offset_hz
    neighbours["duration_s"] = duration_ms / 1e3
    neighbours["width_hz"] = width_hz
    neighbours["snr"] = snr
    neighbours["family"] = FAMILIES.index(family)
    return neighbours


def get_packet_reason(bursts, **options):
    """Return the reason of the emitter with the default duration of `make_bursts`."""
    _, emitters = run_survey(bursts, **options)
    (reason,) = [emitter.reason for emitter in emitters if emitter.duration_s == pytest.approx(0.9e-3)]
    return reason


def make_detection(label, bursts):
    spans = tuple(map(BurstSpan._make, bursts[list(BurstSpan._fields)].tolist()))
    return Detection(label, "controller", ("rf",), confidence=0.9, reason="", offset_s=0.0, spans=spans)


def list_results(signals, duration_s, seed):
    scene = make_scene(
        signals, center_hz=CENTER_HZ, sample_rate=SAMPLE_RATE, duration_s=duration_s, seed=seed, sample_format="cs8"
    )
    return list(run_synchronously(scene, ProcessorSettings(MODELS)))


@pytest.mark.parametrize("interval_ms", [1.13, 7.0, 9.09, 23.7, 57.0])
def test_hopper_is_detected_with_its_figures(interval_ms):
    detections, _ = run_survey(make_bursts(interval_ms))
    detection = detections[-1]
    assert detection.label == detection.emitter.label == "unknown_link"
    assert detection.emitter.interval_s == pytest.approx(interval_ms / 1e3, rel=1e-3)
    assert detection.emitter.channel_count == 11
    assert f"900 us, 400 kHz wide, on a {interval_ms:g} ms grid over 11 channels" in detection.reason


def test_detection_is_renewed_about_once_per_second():
    detections, _ = run_survey(make_bursts(7.0, span_s=6))
    assert np.diff([detection.offset_s for detection in detections[:4]]) == pytest.approx([3 * ANALYSIS_STEP_S] * 3)


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"interval_ms": 7.3, "channel_count": 1}, "one channel, no hopping"),
        ({"interval_ms": 7.3, "channel_count": 2}, "too few channels so far"),
        ({"interval_ms": 73.37, "channel_count": 8}, "interval outside 1 to 60 ms"),
        ({"interval_ms": 700, "channel_count": 8}, "too few bursts so far"),
        ({"interval_ms": 2.3, "duration_ms": 0.05}, "pulses too short for packets"),
        ({"interval_ms": 8.75, "width_hz": 1e6}, "Bluetooth timing"),
        ({"interval_ms": 1.25, "width_hz": 0.22e6, "duration_ms": 0.37}, "Bluetooth timing"),
        ({"interval_ms": 26.2144}, FRAGMENT_REASON),  # the segmenter's epoch
        ({"interval_ms": 20, "duration_ms": 5.5, "width_hz": 1e5, "channel_count": 3}, "mains or television timing"),
        ({"interval_ms": 8, "width_hz": 1e6, "duration_ms": 0.3}, "mouse or game controller timing"),
        ({"interval_ms": 8 / 3, "width_hz": 1e6, "duration_ms": 0.3}, "mouse or game controller timing"),
        ({"interval_ms": 10, "center_hz": 5800e6}, "cordless phone timing"),
        ({"interval_ms": 50, "duration_ms": 8.3, "center_hz": 915e6}, "meter or sensor network timing"),
        ({"interval_ms": 3, "family": "lte", "center_hz": 1750e6}, "cellular timing"),
        ({"interval_ms": 60 / 13, "duration_ms": 0.55, "width_hz": 2e5, "center_hz": 900e6}, "cellular timing"),
        ({"interval_ms": 16.68, "duration_ms": 7, "family": "microwave"}, "mains or television timing"),
    ],
)
def test_everyday_emitter_is_listed_with_reason_and_not_detected(parameters, reason):
    detections, (emitter,) = run_survey(make_bursts(**parameters), center_hz=parameters.get("center_hz", CENTER_HZ))
    assert (detections, emitter.label, emitter.reason) == ([], None, reason)


@pytest.mark.parametrize(
    ("neighbour", "expected"),
    [
        pytest.param({"delay_ms": 0.9, "duration_ms": 2, "offset_hz": 0.5e6}, FRAGMENT_REASON, id="rest of a sweep"),
        pytest.param({"delay_ms": -2, "duration_ms": 2}, FRAGMENT_REASON, id="head of a cut packet"),
        pytest.param({"delay_ms": -1, "duration_ms": 4, "width_hz": 9e6}, FRAGMENT_REASON, id="cell around a block"),
        pytest.param({"delay_ms": -0.5, "duration_ms": 0.5, **WIFI}, FRAGMENT_REASON, id="Wi-Fi masks the start"),
        pytest.param({"delay_ms": 0, "duration_ms": 2, **WIFI}, FRAGMENT_REASON, id="Wi-Fi around its own part"),
        pytest.param({"delay_ms": -0.5, "duration_ms": 2, **WIFI}, HOPPER_REASON, id="Wi-Fi that only overlaps"),
        pytest.param({"delay_ms": 0.95, "duration_ms": 0.3}, HOPPER_REASON, id="reply"),
        pytest.param({"delay_ms": 0.9, "duration_ms": 2, "offset_hz": 3e6}, HOPPER_REASON, id="distant signal"),
        pytest.param({"delay_ms": 0, "duration_ms": 0.2, "offset_hz": 0.5e6, "snr": 1}, HOPPER_REASON, id="splatter"),
        pytest.param({"delay_ms": 0, "duration_ms": 4, "width_hz": 1.6e6, "snr": 2}, HOPPER_REASON, id="envelope"),
    ],
)
def test_only_whole_packets_are_a_hopper(neighbour, expected):
    bursts = make_bursts(7.3)
    assert get_packet_reason(np.r_[bursts, make_neighbours(bursts, **neighbour)]) == expected


def test_scattered_centres_are_not_channels():
    bursts = make_bursts(7.3, channel_count=3)
    assert get_packet_reason(bursts) == HOPPER_REASON
    bursts["center_hz"] = CENTER_HZ + np.random.default_rng(0).uniform(0, 0.9e6, len(bursts))
    assert get_packet_reason(bursts) == "no distinct channels"


def test_three_looped_bursts_are_not_a_hopper():
    bursts = make_bursts(2.3, channel_count=3)
    assert get_packet_reason(bursts) == HOPPER_REASON
    is_looped = np.isin(np.arange(len(bursts)) % 93, (0, 1, 5))
    assert get_packet_reason(bursts[is_looped]) == "too few channels so far"


@pytest.mark.parametrize(
    ("offset_hz", "sample_rate", "expected"),
    [
        pytest.param(0.6e6, 2.4e6, HOPPER_REASON, id="no room for a third"),
        pytest.param(1.05e6, 2.4e6, "too few channels so far", id="one signal at both edges"),
        pytest.param(0.6e6, 20e6, "too few channels so far", id="wide passband"),
    ],
)
def test_two_channels_suffice_only_if_they_fill_the_passband(offset_hz, sample_rate, expected):
    bursts = make_bursts(7.3, width_hz=0.5e6, channel_count=1, family="lora")
    bursts["center_hz"] += np.resize([offset_hz, offset_hz, -offset_hz, -offset_hz], len(bursts))
    assert get_packet_reason(bursts, sample_rate=sample_rate) == expected


def test_bluetooth_outside_its_band_needs_its_channels():
    bursts = make_bursts(4.375, center_hz=915e6)
    assert get_packet_reason(bursts, center_hz=915e6) == HOPPER_REASON
    bursts["center_hz"] = 1e6 * np.rint(bursts["center_hz"] / 1e6)
    assert get_packet_reason(bursts, center_hz=915e6) == "Bluetooth timing"


def test_four_phases_of_a_mains_cycle_are_not_a_shorter_grid():
    bursts = make_bursts(1e3 / 59.9 / 11, channel_count=7)
    assert get_packet_reason(bursts) == HOPPER_REASON
    is_fragment = np.isin(np.arange(len(bursts)) % 11, (0, 1, 3, 4))
    assert get_packet_reason(bursts[is_fragment]) == "microwave oven timing"


@pytest.mark.parametrize(("span_fraction", "expected"), [(1, HOPPER_REASON), (0.25, "mains or television timing")])
def test_chirps_at_the_mains_period_in_a_narrow_span_are_an_oven(span_fraction, expected):
    bursts = make_bursts(10, channel_count=7, family="lora")
    bursts["center_hz"] = CENTER_HZ + span_fraction * (bursts["center_hz"] - CENTER_HZ)
    assert get_packet_reason(bursts) == expected


def test_three_slots_of_one_frame_are_not_a_shorter_grid():
    bursts = make_bursts(10 / 7, channel_count=11)
    slots = np.rint((bursts["start_s"] - bursts["start_s"][0]) / (10e-3 / 7))
    assert run_survey(bursts)[0]
    assert not run_survey(bursts[np.isin(slots % 7, (0, 1, 4))])[0]


def test_packets_of_slow_ble_events_are_not_a_shorter_grid():
    rng = np.random.default_rng(0)
    events = make_bursts(71.25, duration_ms=0.2, width_hz=1e6, channel_count=11, span_s=12)
    events["center_hz"] = 2430e6 + 2e6 * rng.integers(8, size=len(events))
    events["start_s"] += 71.25e-3 / 29 * rng.integers(4, size=len(events))  # only one packet of each event is received
    assert not run_survey(events)[0]


def test_ble_channels_are_recognised_despite_bursts_on_the_passband_edge():
    bursts = make_bursts(1.75, width_hz=1e6, channel_count=1)
    event_indices = np.arange(len(bursts)) // 4
    bursts["center_hz"] = 2430e6 + 2e6 * (3 * event_indices % 8)
    bursts["is_truncated"] = event_indices % 8 < 3
    bursts["center_hz"] += 0.6e6 * bursts["is_truncated"]
    assert get_packet_reason(bursts) == "Bluetooth timing"


def test_hopper_on_ble_channels_is_detected():
    bursts = make_bursts(7.0, duration_ms=1.9, width_hz=1e6)
    bursts["center_hz"] = 2e6 * np.rint(bursts["center_hz"] / 2e6)
    assert run_survey(bursts)[0]


def test_log_odds_of_random_times_obey_markov_bound():
    rng = np.random.default_rng(0)
    bursts = np.zeros(40, STORED_BURST_DTYPE)
    bursts["center_hz"] = make_bursts(7.0)["center_hz"][:40]
    log_odds = []
    for _ in range(1000):
        bursts["start_s"] = np.sort(rng.uniform(0, 2, len(bursts)))
        log_odds.append(fit_interval(bursts, duration_s=1e-3, separation_hz=2e5, timing_error_s=2e-5).log_odds)
    assert np.mean(np.array(log_odds) > 3) < np.exp(-3)


@pytest.mark.parametrize("signal_name", INTERFERER_SIGNALS)
def test_everyday_burst_list_is_not_detected(signal_name):
    center_hz, sample_rate = get_default_tuning(signal_name)
    scene = make_scene([(signal_name, 15)] * 2, center_hz=center_hz, sample_rate=sample_rate, duration_s=8, seed=1)
    bursts = trials.simulate_burst_measurements(scene, FAMILIES, np.random.default_rng(0))
    assert list(trials.detect_unknown_links(bursts, FAMILIES, center_hz=center_hz, sample_rate=sample_rate)) == []


def test_reported_link_accounts_for_its_replies_but_not_for_another_hopper():
    link = make_bursts(7.3)
    replies = make_bursts(7.3, duration_ms=0.3)
    replies["start_s"] += 2e-3
    other = make_bursts(11.9, duration_ms=3)
    detections, emitters = run_survey(np.r_[link, replies, other], detections=[make_detection("acme", link[:10])])
    assert {round(1e3 * detection.emitter.interval_s, 1) for detection in detections} == {11.9}
    labels = {round(1e3 * emitter.duration_s, 1): emitter.label for emitter in emitters}
    assert labels == {0.9: "acme", 0.3: "acme", 3.0: "unknown_link"}


def test_reported_link_accounts_for_its_preambles():
    link = make_bursts(2.5)
    preambles = make_neighbours(link, delay_ms=-0.05, duration_ms=0.033)
    _, emitters = run_survey(np.r_[link, preambles], detections=[make_detection("acme", link)])
    assert [emitter.label for emitter in emitters] == ["acme", "acme"]


def test_faint_noise_is_not_listed():
    bursts = make_bursts(30, duration_ms=15, width_hz=3e6, channel_count=1, family="noise")
    assert len(run_survey(bursts)[1]) == 1
    bursts["snr"] = 0.1
    assert run_survey(bursts)[1] == []


def test_hopper_like_listed_link_waits_for_link_detector():
    bursts = make_bursts(9.0, duration_ms=4.25, width_hz=0.19e6, span_s=17)  # FrSky D16
    assert run_survey(bursts)[0][0].offset_s < 1.5
    assert 15 < run_survey(bursts, links=MODELS.links)[0][0].offset_s < 17


@pytest.mark.parametrize(
    ("waveform", "expected"),
    [
        (create_wifi_ofdm_waveform(2e-3), ("wifi", 0)),
        (create_wifi_ofdm_waveform(2e-3, standard="ax"), ("wifi", 0)),
        (create_wifi_dsss_waveform(2e-3), ("wifi", 0)),
        (create_lte_waveform(50, load=0.5, subframe_count=3), ("cellular", 0)),
        (create_generic_ofdm_waveform(9e6, 2e-3, spacing_hz=30e3, prefix_fraction=0.07), ("cellular", 0)),
        (create_generic_ofdm_waveform(9e6, 2e-3, spacing_hz=15e3, prefix_fraction=1 / 4), ("cellular", 0)),
        (create_lte_pusch_waveform(48, group=3), ("cellular", 0)),
        (create_nr_data_waveform(24), ("cellular", 0)),
        (create_generic_ofdm_waveform(9e6, 2e-3, spacing_hz=15e3, prefix_fraction=1 / 8), ("other_ofdm", 67)),
        (create_generic_ofdm_waveform(9e6, 3.2e-3, spacing_hz=30e3, prefix_fraction=1 / 16), ("other_ofdm", 33)),
        (create_generic_ofdm_waveform(9e6, 2e-3, spacing_hz=25e3, prefix_fraction=1 / 8), ("other_ofdm", 40)),
        (create_generic_ofdm_waveform(9e6, 2e-3, spacing_hz=25e3, prefix_fraction=0), ("not_ofdm", 0)),
    ],
)
def test_prefix_check_identifies_symbol_length(waveform, expected):
    samples = waveform.generate(np.random.default_rng(0))
    iq = apply_channel(samples, waveform.sample_rate, SAMPLE_RATE, offset_hz=1e6, multipath=Multipath())
    received = from_complex((0.1 * iq + 0.03 * make_noise(len(iq))).astype(np.complex64), np.dtype(np.int8))
    check = check_cyclic_prefix(IqSnippet(received, SAMPLE_RATE, 1e6, min(waveform.width_hz, 17e6)))
    assert (check.waveform, round(1e6 * check.symbol_s)) == expected


def test_weak_periodic_waveform_is_not_ofdm():
    noise = make_noise(60_000)
    periodic = np.resize(noise[:1258], len(noise))
    received = from_complex((0.04 * periodic + 0.1 * noise[::-1]).astype(np.complex64), np.dtype(np.int8))
    assert check_cyclic_prefix(IqSnippet(received, SAMPLE_RATE, 0.0, 9e6)).waveform == "not_ofdm"


@needs_data
def test_real_5g_is_never_unlisted_ofdm():
    (path,) = [path for path in list_lookalike_recordings() if path.stem == "nr_n78_3627"]
    iq, recording = read_iq(path)
    samples = from_complex((0.1 * iq / iq.std()).astype(np.complex64), np.dtype(np.int8))
    snippets = [IqSnippet(part, recording.sample_rate, 0.0, 9e6) for part in np.array_split(samples, 40)]
    waveforms = {check_cyclic_prefix(snippet).waveform for snippet in snippets}
    assert "cellular" in waveforms
    assert "other_ofdm" not in waveforms


def test_unlisted_video_is_detected_as_aircraft():
    results = list_results([("unlisted-video", 10)], 1.5, seed=3)
    (detection,) = [detection for result in results for detection in result.detections]
    assert (detection.label, detection.kind) == ("unknown_link", "aircraft")
    assert "not Wi-Fi or cellular" in detection.reason


def test_recording_of_20_ms_lists_its_emitters():
    emitters = [emitter for result in list_results([("wifi", 20)], 0.02, seed=1) for emitter in result.emitters]
    assert "Wi-Fi" in {emitter.reason for emitter in emitters}
