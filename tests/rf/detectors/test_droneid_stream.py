"""The stream search for DroneID under the noise. Expected values come from the scenes and from theory."""

import math
from dataclasses import replace

import numpy as np
import pytest

import evaluate_droneid
from dronewatch.dsp.stft import StftGeometry
from dronewatch.results import MAX_FALSE_ALARMS_PER_HOUR, BurstSpan
from dronewatch.rf.detectors.droneid import detector, frame, stream_detector
from dronewatch.rf.detectors.droneid.agreement import BurstHistory, WeakBurst
from dronewatch.rf.detectors.droneid.reference_match import (
    ERROR_HYPOTHESIS_COUNT,
    SEGMENT_LEAD_S,
    ReferenceMatch,
    match_references,
)
from dronewatch.rf.detectors.droneid.stream_search import plan_bands
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.sim.ofdm import create_droneid_waveform
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter, apply_channel
from dronewatch.sim.waveform import Waveform
from evaluate_weak_links import list_alerts
from support import needs_data

CHANNEL_HZ = 5776.5e6
STREAM_SEARCH = [stream_detector.SPEC]
BOTH_DETECTORS = [detector.SPEC, stream_detector.SPEC]


def make_transmitter(snr_db, starts_s=(0.01, 0.04), *, waveform=None, center_hz=CHANNEL_HZ):
    count = len(starts_s)
    waveforms = [waveform or create_droneid_waveform()]
    return Transmitter("x", waveforms, np.array(starts_s), np.full(count, center_hz), np.zeros(count, int), snr_db)


def make_source(*transmitters, tuning_hz=CHANNEL_HZ, sample_rate=10e6, clock_ppm=0, duration_s=0.05, seed=0):
    receiver = ReceiverModel(sample_rate, clock_ppm=clock_ppm)
    return SceneSource(transmitters, receiver, center_hz=tuning_hz, duration_s=duration_s, seed=seed)


def make_weak_burst(start_s, *, scores=(20, 22), error_hz=50e3, is_mirrored=False):
    span = BurstSpan(start_s, frame.BURST_DURATION_S, CHANNEL_HZ, frame.WIDTH_HZ)
    return WeakBurst(span, ReferenceMatch(*scores, error_hz), is_mirrored, 0.04)


@pytest.mark.parametrize("sample_rate", [10e6, 10.4183e6])
@pytest.mark.parametrize("error_hz", [0, 7.5e3, -116e3, 530e3])
def test_both_symbols_match_at_any_carrier_error(sample_rate, error_hz):
    burst = create_droneid_waveform().generate(np.random.default_rng(0))
    samples = apply_channel(burst, frame.SAMPLE_RATE, sample_rate, offset_hz=error_hz, multipath=Multipath())
    # The chirp falls by 9.015 MHz in 66.7 us, so a higher carrier makes it appear later.
    body_s = 3368 / 15.36e6 + error_hz / 9.015e6 / 15e3
    segment = samples[round((body_s - SEGMENT_LEAD_S) * sample_rate) :]
    for is_mirrored in (False, True):
        match = match_references(segment.conj() if is_mirrored else segment, sample_rate, is_mirrored=is_mirrored)
        assert match.error_hz == pytest.approx(error_hz, abs=15e3 / 4)
        assert 450 < match.score <= 600


def test_tail_of_score_on_noise_is_within_assumed_bound():
    scores = evaluate_droneid.measure_noise_scores(seed=0, trial_count=2000)
    for score in (8, 10):
        bound = len(scores) * ERROR_HYPOTHESIS_COUNT * math.exp(-score)
        assert bound / 3 < np.sum(scores > score) < 1.2 * bound


@pytest.mark.parametrize(
    ("sample_rate", "offset_hz", "clock_ppm"), [(5e6, 0, 0), (10e6, 0, 20), (20e6, -7.5e6, -20), (61.44e6, 21e6, 20)]
)
def test_burst_under_noise_raises_confirmed_alert_with_its_frequency_and_snr(sample_rate, offset_hz, clock_ppm):
    tuning = {"tuning_hz": CHANNEL_HZ - offset_hz, "sample_rate": sample_rate, "clock_ppm": clock_ppm}
    (alert,) = list_alerts(make_source(make_transmitter(-8), **tuning), STREAM_SEARCH)
    assert (alert.label, alert.level) == ("dji_droneid", "confirmed")
    assert "under the noise" in alert.reason
    assert alert.rf.center_hz == pytest.approx(CHANNEL_HZ * (1 - clock_ppm / 1e6), abs=5e3)
    assert alert.rf.snr_db == pytest.approx(-8, abs=2)


def test_receiver_with_swapped_i_and_q_raises_alert():
    source = make_source(make_transmitter(-9), tuning_hz=CHANNEL_HZ - 4e6, sample_rate=20e6, clock_ppm=20)
    render_samples = source.render_samples
    source.render_samples = lambda *arguments: render_samples(*arguments)[:, ::-1].copy()
    (alert,) = list_alerts(source, STREAM_SEARCH)
    assert alert.rf.center_hz == pytest.approx(CHANNEL_HZ - 8e6 + 115.5e3, abs=5e3)


@needs_data
def test_most_real_bursts_raise_alert_at_minus_11_db():
    alert_count = 0
    for seed in range(12):
        burst = evaluate_droneid.draw_real_bursts(np.random.default_rng(seed))[seed % 3]
        waveform = Waveform("ocusync", frame.WIDTH_HZ, len(burst) / 50e6, 50e6, lambda _, burst=burst: burst)
        source = make_source(make_transmitter(-11, [0.03], waveform=waveform), clock_ppm=20, seed=seed)
        alert_count += len(list_alerts(source, STREAM_SEARCH))
    assert alert_count >= 8


def test_link_that_fades_in_and_out_has_one_alert():
    strong = make_transmitter(10, [0.1], waveform=create_droneid_waveform(create_flight_payload("A", 1, 0)))
    source = make_source(make_transmitter(-7, [0.01, 0.04, 2.2, 2.23]), strong, sample_rate=5e6, duration_s=2.3)
    assert len(list_alerts(source, BOTH_DETECTORS)) == 1


@pytest.mark.parametrize("start_s", [0.01, 0.0257])  # the second burst ends in the next epoch
def test_decodable_burst_is_left_to_burst_detector(start_s):
    waveform = create_droneid_waveform(create_flight_payload("A", 1, 0))
    source = make_source(make_transmitter(0, [start_s], waveform=waveform), duration_s=0.08)
    assert len(list_alerts(source, STREAM_SEARCH)) == 1
    assert [alert.identity.serial for alert in list_alerts(source, BOTH_DETECTORS)] == ["A"]


@pytest.mark.parametrize("snr_db", [-8, 2])
@pytest.mark.parametrize("name", ["o2-video-601x9-root-600", "o2-video-601x15-root-147", "radar-whole-band"])
def test_signal_with_one_reference_symbol_raises_no_alert(name, snr_db):
    source = evaluate_droneid.make_look_alike_scene(name, snr_db, seed=1, duration_s=0.15)
    assert list_alerts(source, BOTH_DETECTORS) == []


def test_only_channels_in_passband_are_searched():
    geometry = StftGeometry.from_sample_rate(20e6)
    offsets_hz = [band.channel.offset_hz for band in plan_bands(geometry, 2440e6)]
    assert offsets_hz == pytest.approx([4.5e6, -4.5e6], abs=5e3)
    assert [band.channel.offset_hz for band in plan_bands(geometry, None)] == [0]
    assert plan_bands(geometry, 2480e6) == []
    assert plan_bands(StftGeometry.from_sample_rate(2.4e6), 2444.5e6) == []


@pytest.mark.parametrize(
    ("later_burst", "is_detected"),
    [
        (make_weak_burst(0.64), True),
        (make_weak_burst(1.85, error_hz=54e3), True),
        (make_weak_burst(0.02), False),
        (make_weak_burst(0.9), False),
        (make_weak_burst(6.4), False),
        (make_weak_burst(0.64, error_hz=70e3), False),
        (make_weak_burst(0.64, is_mirrored=True), False),
        (make_weak_burst(0.64, scores=(17, 22)), False),
        (make_weak_burst(0.64, scores=(400, 30)), False),
        (make_weak_burst(0.9, scores=(28, 35)), True),
    ],
)
def test_marginal_burst_needs_earlier_burst_that_agrees(later_burst, is_detected):
    history = BurstHistory()
    assert history.add_burst(make_weak_burst(0)).false_alarms_per_hour > MAX_FALSE_ALARMS_PER_HOUR
    assert (history.add_burst(later_burst).false_alarms_per_hour <= MAX_FALSE_ALARMS_PER_HOUR) == is_detected


def test_marginal_bursts_raise_alert_only_at_droneid_interval(monkeypatch):
    def match_marginally(*arguments, **options):
        match = match_references(*arguments, **options)
        return match._replace(first_score=min(match.first_score, 22), second_score=min(match.second_score, 22))

    monkeypatch.setattr("dronewatch.rf.detectors.droneid.stream_search.match_references", match_marginally)
    transmitter = make_transmitter(-8, [0.01, 0.62])
    (alert,) = list_alerts(make_source(transmitter, duration_s=0.65), STREAM_SEARCH)
    assert "0.61 s after another" in alert.reason
    frequent = replace(transmitter, starts_s=np.array([0.01, 0.04]))
    assert list_alerts(make_source(frequent), STREAM_SEARCH) == []
