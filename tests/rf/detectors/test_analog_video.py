import numpy as np
import pytest

from dronewatch.rf.detectors.fpv_channels import find_nearest_channels
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.single_carrier import create_lora_waveform
from dronewatch.sim.television import create_television_waveform
from dronewatch.sim.waveform import Waveform, modulate_frequency
from support import filter_new_alerts, replay_source


def replay_continuous_signal(waveform, *, sample_rate, offset_hz=0.0, snr_db=25):
    """Return the labels of the alerts for one frame's time of `waveform`, at 1280 MHz."""
    center_hz = np.array([1280e6 + offset_hz])
    transmitter = Transmitter("x", [waveform], np.zeros(1), center_hz, np.zeros(1, int), snr_db)
    source = SceneSource([transmitter], ReceiverModel(sample_rate), center_hz=1280e6, duration_s=0.033)
    return [alert.label for alert in filter_new_alerts(replay_source(source))]


@pytest.mark.parametrize(
    ("center_mhz", "expected"), [(5806.4, ["R5", "A4"]), (5880, ["R7", "F8"]), (5695.9, ["R2"]), (2437, [])]
)
def test_all_channels_within_tolerance_are_listed_nearest_first(center_mhz, expected):
    assert find_nearest_channels(center_mhz * 1e6) == expected


@pytest.mark.parametrize(
    ("sample_rate", "center_hz", "snr_db"),
    [
        pytest.param(2.4e6, 1280e6, 15, id="wider-than-passband"),
        pytest.param(8e6, 5800e6, 5, id="fills-passband"),
        pytest.param(20e6, 5804e6, 45, id="strong-iq-image"),
        pytest.param(56e6, 5800e6, 3, id="weak"),
    ],
)
def test_one_transmitter_raises_one_alert(sample_rate, center_hz, snr_db):
    scene = make_scene([("analog-video", snr_db)], center_hz=center_hz, sample_rate=sample_rate, duration_s=0.3, seed=4)
    assert [alert.label for alert in filter_new_alerts(replay_source(scene))] == ["analog_video"]


def test_two_transmitters_raise_two_alerts():
    transmitters = []
    for center_hz in (5658e6, 5695e6):
        scene = make_scene([("analog-video", 12)], center_hz=center_hz, sample_rate=8e6, duration_s=0.2, seed=1)
        transmitters += scene.transmitters
    source = SceneSource(transmitters, ReceiverModel(56e6), center_hz=5676e6, duration_s=0.2)
    assert sorted(alert.rf.channel for alert in filter_new_alerts(replay_source(source))) == ["R1", "R2"]


@pytest.mark.parametrize(
    ("system_name", "sample_rate", "offset_hz", "snr_db"),
    [
        pytest.param("B", 20e6, 1e6, 20, id="whole-channel"),
        pytest.param("M", 20e6, -2e6, 42, id="clipped"),
        pytest.param("L", 10e6, 0, 10, id="positive-modulation"),
    ],
)
def test_television_raises_no_alert(system_name, sample_rate, offset_hz, snr_db):
    waveform = create_television_waveform(system_name)
    assert replay_continuous_signal(waveform, sample_rate=sample_rate, offset_hz=offset_hz, snr_db=snr_db) == []


@pytest.mark.parametrize(("width_hz", "spreading_factor"), [(500e3, 5), (1e6, 6)])
def test_lora_preamble_at_the_line_rate_raises_no_alert(width_hz, spreading_factor):
    waveform = create_lora_waveform(width_hz, spreading_factor, 0.04, preamble_symbols=1000)
    assert replay_continuous_signal(waveform, sample_rate=2.4e6, offset_hz=3e5) == []


@pytest.mark.parametrize(
    ("picture_levels", "sample_rate", "offset_hz", "snr_db"),
    [
        pytest.param((0.3, 0.3), 10e6, 0, 25, id="black"),
        pytest.param((0.3, 0.3), 10e6, 1e6, 42, id="black-and-clipped"),
        pytest.param((0.8, 0.8), 2.4e6, 1e6, 25, id="slice-with-sync-pulses"),
        pytest.param((0.3, 1.0), 10e6, 0, 25, id="horizontal-ramp"),
    ],
)
def test_fm_video_that_resembles_a_carrier_or_a_chirp_raises_alert(picture_levels, sample_rate, offset_hz, snr_db):
    # One line of 64 us at 10 MS/s: sync pulse, back porch, picture and front porch.
    line = np.r_[np.zeros(47), np.full(57, 0.3), np.linspace(*picture_levels, 520), np.full(16, 0.3)]
    waveform = Waveform("fm_video", 6e6, 0.04, 10e6, lambda _: modulate_frequency(4e6 * np.tile(line - 0.4, 625), 10e6))
    labels = replay_continuous_signal(waveform, sample_rate=sample_rate, offset_hz=offset_hz, snr_db=snr_db)
    assert labels == ["analog_video"]


@pytest.mark.parametrize("signal_name", ["comb", "triangular-fm"])
def test_periodic_signal_at_the_line_rate_raises_no_alert(signal_name):
    if signal_name == "comb":
        period = np.exp(-np.arange(640) / 8) + 0.7j * np.roll(np.exp(-np.arange(640) / 8), 200)
        samples = np.tile(period, 625)
    else:
        samples = modulate_frequency(np.tile(np.interp(np.arange(640), (0, 320, 640), (-6e5, 6e5, -6e5)), 625), 10e6)
    waveform = Waveform("carrier", 2e6, 0.04, 10e6, lambda _: samples)
    assert replay_continuous_signal(waveform, sample_rate=2.4e6, offset_hz=4e5, snr_db=12) == []
