from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.signal
import scipy.stats

import dronewatch
from dronewatch.rf.detectors import registry
from dronewatch.sim.analog import create_fm_video_waveform
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.television import create_television_waveform
from dronewatch.sim.waveform import Waveform, modulate_frequency
from evaluate_video_tail import measure_noise
from recordings import DATA_DIRECTORY, read_iq
from support import filter_new_alerts, make_noise, needs_data, replay_source, write_sigmf

STRONG_DETECTOR = "dronewatch.rf.detectors.analog_video"
WEAK_DETECTOR = "dronewatch.rf.detectors.weak_video.detector"
LINE_SAMPLES = 640  # 64 us at 10 MS/s


@pytest.fixture(autouse=True)
def select_video_detectors(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [STRONG_DETECTOR, WEAK_DETECTOR])


def freeze_waveform(waveform):
    samples = waveform.generate(np.random.default_rng(1))
    return replace(waveform, generate=lambda _: samples)


@cache
def create_video(standard, clock_ratio=1.0):
    """Return a frame with a swing of 4 MHz and a width of 6 MHz."""
    waveform = freeze_waveform(create_fm_video_waveform(standard))
    return replace(
        waveform, sample_rate=waveform.sample_rate * clock_ratio, duration_s=waveform.duration_s / clock_ratio
    )


@cache
def create_television(system_name):
    return freeze_waveform(create_television_waveform(system_name))


def create_transmitter(waveform, snr_db, center_hz, interval_s=(0, 0.2)):
    starts_s = np.arange(*interval_s, waveform.duration_s)
    return Transmitter(
        "x", [waveform], starts_s, np.full(len(starts_s), center_hz), np.zeros(len(starts_s), int), snr_db
    )


def list_alerts(transmitters, sample_rate, center_hz=1280e6, duration_s=0.2, **impairments):
    source = SceneSource(
        transmitters, ReceiverModel(sample_rate, **impairments), center_hz=center_hz, duration_s=duration_s
    )
    return filter_new_alerts(replay_source(source))


@pytest.mark.parametrize(("standard", "line_rate_hz", "clock_ratio"), [("PAL", 15_625, 0.996), ("NTSC", 15_734, 1.004)])
def test_video_under_the_noise_is_detected_and_measured(standard, line_rate_hz, clock_ratio):
    transmitter = create_transmitter(create_video(standard, clock_ratio), -10, 5806e6, (0, 0.1))
    (alert,) = list_alerts([transmitter], 10e6, center_hz=5805e6, duration_s=0.1)
    assert alert.label == "analog_video"
    assert "sync pulses under the noise" in alert.reason
    assert f"{standard} lines at {line_rate_hz * clock_ratio:,.0f}"[:-1] in alert.reason
    assert alert.rf.center_hz == pytest.approx(5806e6, abs=1e6)
    assert alert.rf.snr_db + 10 * np.log10(alert.rf.bandwidth_hz / 6e6) == pytest.approx(-10, abs=1.5)


@pytest.mark.parametrize(("center_hz", "expected_count"), [(1280e6, 1), (600e6, 0)])
def test_slice_of_the_picture_is_detected_only_in_a_video_band(center_hz, expected_count):
    alerts = list_alerts([create_transmitter(create_video("PAL"), -8, center_hz)], 2.4e6, center_hz=center_hz)
    assert ["slice of the picture" in alert.reason for alert in alerts] == [True] * expected_count


@needs_data
@pytest.mark.parametrize(("sample_rate", "center_hz"), [(10e6, 5925e6), (2.4e6, 1280e6)])
def test_looped_real_video_is_detected_at_minus_10_db(tmp_path, sample_rate, center_hz):
    iq, _ = read_iq(DATA_DIRECTORY / "rf/drone/analog_fpv_ntsc.sigmf-meta")
    iq = np.tile(
        scipy.signal.resample(iq / iq.std(), round(len(iq) * sample_rate / 10e6)), round(1e6 * 40 / sample_rate)
    )
    samples = 0.03 * (iq * np.sqrt(0.1 * 6e6 / sample_rate) + make_noise(len(iq)))
    path = write_sigmf(tmp_path / "video", samples, sample_rate, center_hz)
    assert [alert.label for alert in filter_new_alerts(dronewatch.replay(path))] == ["analog_video"]


def test_video_is_detected_in_visits_of_one_epoch(tmp_path):
    scene = SceneSource(
        [create_transmitter(create_video("PAL"), -10, 5806e6)], ReceiverModel(10e6), center_hz=5806e6, duration_s=0.2
    )
    visit_samples = 1 << 18
    visits = list(zip(range(0, 6 * visit_samples, visit_samples), [5786e6, 5806e6] * 3, strict=True))
    samples = np.concatenate([scene.render_samples(start, visit_samples, center_hz) for start, center_hz in visits])
    captures = [{"core:sample_start": start, "core:frequency": center_hz} for start, center_hz in visits]
    path = write_sigmf(tmp_path / "sweep", samples, 10e6, datatype="ci8", captures=captures)
    (alert,) = filter_new_alerts(dronewatch.replay(path))
    assert alert.rf.center_hz == pytest.approx(5806e6, abs=1e6)


def test_fading_video_raises_one_alert():
    intervals_s = {-9: (0, 0.12), 15: (0.12, 1.2), -8: (1.2, 1.4)}
    transmitters = [
        create_transmitter(create_video("PAL"), snr_db, 1280e6, span) for snr_db, span in intervals_s.items()
    ]
    (alert,) = list_alerts(transmitters, 2.4e6, duration_s=1.4)
    assert alert.offset_s < 0.12


def test_iq_image_raises_no_second_alert(monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", [WEAK_DETECTOR])
    transmitter = create_transmitter(create_video("PAL"), 22, 5806e6)
    (alert,) = list_alerts([transmitter], 20e6, center_hz=5799.5e6, image_gain=0.04)
    assert alert.rf.center_hz == pytest.approx(5806e6, abs=1e6)


@pytest.mark.parametrize(
    ("system_name", "offset_hz", "snr_db"),
    [
        pytest.param("B", 2.25e6, -8, id="vision-carrier"),
        pytest.param("L", 2.75e6, -5, id="positive-modulation"),
        pytest.param("B", -0.5e6, 28, id="luminance-sidebands"),
        pytest.param("M", -1.2e6, 20, id="colour-burst"),
    ],
)
def test_slice_of_television_raises_no_alert(system_name, offset_hz, snr_db):
    assert list_alerts([create_transmitter(create_television(system_name), snr_db, 1280e6 + offset_hz)], 2.4e6) == []


@pytest.mark.parametrize(
    ("width_hz", "rise_fraction", "offset_hz", "sample_rate"),
    [
        pytest.param(1e6, 0.999, 0.9e6, 2.4e6, id="lora-preamble-at-the-edge"),
        pytest.param(3e6, 0.93, 0, 10e6, id="sawtooth"),
        pytest.param(4.5e6, 0.5, 1.5e6, 2.4e6, id="apex-of-triangle"),
        pytest.param(6.5e6, 0.5, 0, 10e6, id="wide-triangle"),
    ],
)
def test_chirp_at_the_line_rate_raises_no_alert(width_hz, rise_fraction, offset_hz, sample_rate):
    sweep = np.interp(np.arange(LINE_SAMPLES) / LINE_SAMPLES, (0, rise_fraction, 1), (-0.5, 0.5, -0.5))
    samples = modulate_frequency(width_hz * np.tile(sweep, 625), 10e6)
    transmitter = create_transmitter(Waveform("lora", 6e6, 0.04, 10e6, lambda _: samples), -5, 1280e6 + offset_hz)
    assert list_alerts([transmitter], sample_rate) == []


def test_noise_in_pulses_of_sync_length_raises_no_alert():
    samples = make_noise(625 * LINE_SAMPLES) * np.tile(np.arange(LINE_SAMPLES) < 47, 625)
    transmitter = create_transmitter(Waveform("noise", 10e6, 0.04, 10e6, lambda _: samples), -8, 1280e6)
    assert list_alerts([transmitter], 2.4e6) == []


def test_significance_on_noise_has_a_normal_tail():
    significances, proposal_count = measure_noise(2.4e6, epoch_count=20, seed=1)
    assert np.mean(significances > 2) == pytest.approx(scipy.stats.norm.sf(2), rel=0.25)
    assert np.mean(significances > 3) < np.exp(-(3**2) / 2) / 2
    assert proposal_count <= 2
