"""The fusion stage: with a fake network, and with the shipped network on simulated sources."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dronewatch.cli.demo import WEAK_FUSION_SCENE, create_scene_sources
from dronewatch.inference.audio_model import RF_SEQUENCE_SHAPE, FusionScores
from dronewatch.node.replay_runner import ReplayRunner
from dronewatch.results import (
    BURST_MEASUREMENT_DTYPE,
    HOPPING_TOLERANCE_HZ,
    AudioFusionInput,
    BurstSpan,
    Detection,
    EpochResult,
    FusionFeatureVector,
    LinkCandidate,
    RfFusionInput,
    SourceContext,
    create_radio_signal,
)
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.microphone import SimulatedMicrophone
from dronewatch.tracking.candidate_fusion import CandidateSelector
from dronewatch.tracking.fusion import FusionDetector
from support import filter_new_alerts

RECEIVER = SourceContext("receiver", "live")
MICROPHONE = SourceContext("microphone", "live")
WINDOW = AudioFusionInput(log_odds=1.0, drone_score=0.7, state=np.zeros(1), cepstra=np.zeros(1))
WEAK_LINK = ("expresslrs-900-200", -4)
WEAK_DETECTION = Detection(
    label="expresslrs",
    kind="controller",
    sensors=("rf",),
    confidence=0.9,
    reason="",
    offset_s=0.5,
    signal=create_radio_signal(915e6, 500e3, 0.05),
    mode_id="200 Hz",
    association_tolerance_hz=HOPPING_TOLERANCE_HZ,
)


class FakeAudioModel:
    """Returns the first feature of each emitter's latest burst as its RF log-odds, and 4 as the fused log-odds.

    n equal windows integrate to 4 sqrt(n / 7), so the third (2.62) is the first to exceed the threshold.
    """

    fusion_threshold = 2.5
    min_rf_log_odds = 0.0
    min_audio_log_odds = 0.0

    def score_fusion(self, rf_sequences, state):
        return FusionScores(np.full(len(rf_sequences), 4.0), rf_sequences[:, -1, 0])


def add_burst(detector, start_s, *, center_hz=915e6, rf_log_odds=1.0, context=RECEIVER):
    burst = np.zeros(1, BURST_MEASUREMENT_DTYPE)[0]
    fields = {"start_s": start_s, "duration_s": 0.004, "center_hz": center_hz, "width_hz": 500e3, "snr": 1.0}
    for name, value in fields.items():
        burst[name] = value
    vector = FusionFeatureVector(0, burst, np.full(RF_SEQUENCE_SHAPE[1], rf_log_odds, np.float32))
    detector.process_result(EpochResult(start_s, fusion_input=RfFusionInput([vector])), context, ())


def add_window(detector, end_s, window=WINDOW, ignored=()):
    return list(detector.process_result(EpochResult(end_s, fusion_input=window), MICROPHONE, ignored).detections)


def run_detector(windows, *, ignored=(), custom_models=(), **burst_options):
    """Return the detections of windows that end at 1 s, 2 s and so on, with one burst in each."""
    detector = FusionDetector(FakeAudioModel(), custom_models)
    detections = []
    for end_s, window in enumerate(windows, 1):
        add_burst(detector, end_s - 0.5, **burst_options)
        detections += add_window(detector, end_s, window, ignored)
    return detections


def test_integrated_log_odds_above_threshold_give_fused_detection():
    (detection,) = run_detector([WINDOW] * 3)
    assert detection.label == "drone"
    assert detection.sensors == ("rf", "acoustic")
    assert detection.offset_s == 3
    assert detection.signal.center_hz == 915e6
    assert detection.sound.drone_score == 0.7


def test_each_sensor_must_exceed_its_minimum_log_odds():
    assert run_detector([WINDOW] * 7, rf_log_odds=-0.1) == []
    assert run_detector([WINDOW._replace(log_odds=-0.1)] * 7) == []


def test_silent_window_restarts_integration():
    silent_window = AudioFusionInput(-np.inf, 0.0, None, None)
    detections = run_detector([WINDOW, WINDOW, silent_window, WINDOW, WINDOW, WINDOW])
    assert [detection.offset_s for detection in detections] == [6]


def test_bursts_are_paired_with_windows_in_node_time():
    assert run_detector([WINDOW] * 7, context=replace(RECEIVER, clock_offset_s=20)) == []


def test_equal_emitter_indices_of_two_receivers_are_distinct():
    detector = FusionDetector(FakeAudioModel())
    for end_s in (1, 2, 3):
        add_burst(detector, end_s - 0.5, center_hz=868e6, rf_log_odds=2.0)
        add_burst(detector, end_s - 0.4, context=SourceContext("second receiver", "live"))
        detections = add_window(detector, end_s)
    assert [detection.signal.center_hz for detection in detections] == [868e6]


@pytest.mark.parametrize(("ignored_center_hz", "expected_count"), [(915e6, 0), (868e6, 1)])
def test_only_bursts_of_ignored_emitter_are_excluded(ignored_center_hz, expected_count):
    signal = create_radio_signal(ignored_center_hz, 500e3, 1.0)
    spans = (BurstSpan(0.5, 0.004, ignored_center_hz, 500e3),)
    ignored = Detection("sik", "controller", ("rf",), 0.9, "", 0.5, signal, spans=spans, association_tolerance_hz=1e6)
    assert len(run_detector([WINDOW] * 3, ignored=[ignored])) == expected_count


def test_custom_label_has_priority_over_built_in_label():
    custom_model = SimpleNamespace(
        settings=SimpleNamespace(fusion_thresholds={"rover": 2.5}),
        score_fusion=lambda rf_sequences, cepstra: np.full((len(rf_sequences), 1), 4.0),
    )
    assert [detection.label for detection in run_detector([WINDOW] * 3, custom_models=[custom_model])] == ["rover"]


def add_candidate(detector, time_s, false_alarms_per_hour, context=RECEIVER):
    result = EpochResult(time_s, fusion_input=RfFusionInput((), [LinkCandidate(WEAK_DETECTION, false_alarms_per_hour)]))
    assert not detector.process_result(result, context, ()).detections


def test_candidate_and_faint_sound_give_fused_detection_without_bursts():
    detector = FusionDetector(FakeAudioModel())
    add_candidate(detector, 0.5, 5.0)
    (detection,) = add_window(detector, 1)
    assert (detection.label, detection.sensors) == ("drone", ("rf", "acoustic"))
    assert detection.signal == WEAK_DETECTION.signal
    assert "expresslrs" in detection.reason


@pytest.mark.parametrize(
    ("end_s", "window", "ignored", "context"),
    [
        pytest.param(1, WINDOW._replace(log_odds=-0.1), (), RECEIVER, id="no rotor sound"),
        pytest.param(1, AudioFusionInput(-np.inf, 0.0, None, None), (), RECEIVER, id="silence"),
        pytest.param(5, WINDOW, (), RECEIVER, id="expired"),
        pytest.param(1, WINDOW, (), replace(RECEIVER, clock_offset_s=20), id="other node time"),
        pytest.param(1, WINDOW, [replace(WEAK_DETECTION, mode_id="other")], RECEIVER, id="ignored link"),
    ],
)
def test_candidate_is_not_fused(end_s, window, ignored, context):
    detector = FusionDetector(FakeAudioModel())
    add_candidate(detector, 0.5, 1e-6, context)
    assert add_window(detector, end_s, window, ignored) == []


def test_limit_on_candidates_falls_with_duration_of_sound_and_recovers_after_an_hour():
    detector = FusionDetector(FakeAudioModel())
    detection_times_s = []
    for end_s in (*range(1, 30), 3700):
        add_candidate(detector, end_s, 1.0)
        detection_times_s += [detection.offset_s for detection in add_window(detector, end_s)]
    assert detection_times_s == [*range(1, 10), 3700]  # the exposure at 9 s is 12 s, and 10 (4 / 12)^2 > 1


@pytest.mark.parametrize(("active_s", "period_s"), [(3600, 3600), (1, 600), (5, 20)])
def test_false_alert_rate_of_candidates_is_bounded_for_any_sound(active_s, period_s):
    """Each second of an hour adds 1 / 3600 of the highest false-alarm rate with which its candidate would pass."""
    rates_per_hour = np.geomspace(1e-4, 20, 25)
    max_passing_rates = np.zeros(3600)
    for rate_per_hour in rates_per_hour:
        selector = CandidateSelector()
        for end_s in (time_s for time_s in range(4, 3600) if time_s % period_s < active_s):
            selector.add_candidates([LinkCandidate(WEAK_DETECTION, rate_per_hour)], end_s)
            if selector.select_candidate(end_s, ()) is None:
                break
            max_passing_rates[end_s - 3 : end_s + 1] = rate_per_hour
    assert 0.005 < max_passing_rates.sum() / 3600 < 0.023


def test_bursts_of_ignored_link_without_spans_are_excluded():
    assert run_detector([WINDOW] * 3, ignored=[WEAK_DETECTION]) == []


@pytest.fixture(scope="module")
def replay_sources():
    runner = ReplayRunner()
    return lambda *sources: list(runner.create_run(*sources, origin="simulated"))


def make_receiver(signal, seed=5):
    return make_scene([signal], center_hz=910e6, sample_rate=2.4e6, duration_s=6, seed=seed)


def make_microphone(snr_db, seed=6):
    return SimulatedMicrophone(duration_s=6, snr_db=snr_db, seed=seed)


def test_demo_scene_alerts_only_with_both_sensors(replay_sources):
    for source in create_scene_sources(WEAK_FUSION_SCENE):
        assert replay_sources(source) == []
    (alert,) = filter_new_alerts(replay_sources(*create_scene_sources(WEAK_FUSION_SCENE)))
    assert alert.label == "drone"
    assert alert.sensors == ["rf", "acoustic"]
    assert "link under the noise" in alert.reason


@pytest.mark.usefixtures("without_weak_detectors")
def test_network_fuses_bursts_and_sound_that_do_not_alert_alone(replay_sources):
    assert replay_sources(make_receiver(WEAK_LINK)) == []
    assert replay_sources(make_microphone(-8)) == []
    (alert,) = filter_new_alerts(replay_sources(make_receiver(WEAK_LINK), make_microphone(-8)))
    assert alert.label == "drone"
    assert alert.sensors == ["rf", "acoustic"]


@pytest.mark.usefixtures("without_weak_detectors")
def test_fusion_detects_half_of_rotors_just_below_audio_threshold(replay_sources):
    """The SNR at which a sensor alerts alone differs between seeds, for audio by over 10 dB, so it is searched for."""
    seeds = range(10, 22, 2)
    link_name, link_snr_db = WEAK_LINK
    detected_seeds = []
    for seed in seeds:
        audio_seed = seed + 1
        snr_db = next(snr_db for snr_db in range(0, -20, -2) if not replay_sources(make_microphone(snr_db, audio_seed)))
        links = ((link_name, link_snr_db - loss_db) for loss_db in range(4))
        link = next(link for link in links if not replay_sources(make_receiver(link, seed)))
        alerts = replay_sources(make_receiver(link, seed), make_microphone(snr_db, audio_seed))
        labels = {alert.label for alert in alerts}
        assert labels <= {"drone"}, f"one sensor alerts alone with seed {seed}"
        if labels:
            detected_seeds.append(seed)
    assert len(detected_seeds) >= len(seeds) / 2


@pytest.mark.parametrize(("signal", "audio_snr_db"), [(WEAK_LINK, -60), (("lorawan", 15), -8)])
@pytest.mark.usefixtures("without_weak_detectors")
def test_one_weak_sensor_does_not_alert(signal, audio_snr_db, replay_sources):
    assert replay_sources(make_receiver(signal), make_microphone(audio_snr_db)) == []


@pytest.mark.parametrize(
    ("signal", "audio_snr_db", "label", "sensor"),
    [(("meters", -40), 15, "multirotor", "acoustic"), (("crossfire", 15), -60, "crossfire", "rf")],
)
def test_sensor_without_signal_does_not_veto_other_sensor(signal, audio_snr_db, label, sensor, replay_sources):
    (alert,) = filter_new_alerts(replay_sources(make_receiver(signal), make_microphone(audio_snr_db)))
    assert alert.label == label
    assert alert.sensors == [sensor]
