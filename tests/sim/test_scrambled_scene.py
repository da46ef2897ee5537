"""The scene for long integration, and the levels of the links that the evaluation places in it."""

from dataclasses import replace

import numpy as np
import pytest

from dronewatch.dsp.sample_formats import to_complex
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource
from dronewatch.sim.scrambled_scene import ScrambledScene
from support import needs_data
from weak_link_scenes import create_scene

RECEIVER = ReceiverModel(2.4e6, sample_format="cf32", noise_dbfs=0)


def render_iq(scene, sample_count):
    return to_complex(scene.render_samples(0, sample_count, scene.center_hz))


@pytest.mark.parametrize(("scene_class", "is_white"), [(ScrambledScene, True), (SceneSource, False)])
def test_autocorrelation_of_scrambled_noise_falls_with_duration(scene_class, is_white):
    """For white noise of unit power, the mean square of a sum of n lag products is n."""
    chunks = render_iq(scene_class([], RECEIVER, center_hz=1e9, duration_s=4), 1 << 23).reshape(128, -1)
    sums = [sum(np.vdot(chunk[:-lag], chunk[lag:]) for chunk in chunks) for lag in range(1, 25)]
    assert (np.mean(np.abs(sums) ** 2) / chunks.size == pytest.approx(1, abs=0.6)) == is_white


def test_spurs_are_steady_tones():
    iq = render_iq(ScrambledScene([], RECEIVER, center_hz=1e9, duration_s=1, spur_count=3), 3 * 65_521)
    assert np.sum(np.abs(np.fft.fft(iq, norm="ortho")) ** 2 > 50) == 3


@pytest.mark.parametrize(
    ("link_name", "width_hz"),
    [
        ("expresslrs-900-200", 500e3),
        pytest.param("real-expresslrs-250", 812.5e3, marks=needs_data),
        pytest.param("real-video-5g8", 6e6, marks=needs_data),
        pytest.param("real-ocusync-mini5pro", 18e6, marks=needs_data),
        pytest.param("real-droneid", 9e6, marks=needs_data),
    ],
)
def test_weak_link_has_stated_in_band_snr(link_name, width_hz):
    scene = create_scene(link_name, 30, seed=1, duration_s=1)
    link = scene.transmitters[0]
    burst_index = np.flatnonzero(link.starts_s > 0)[0]
    scene.receiver = replace(RECEIVER, sample_rate=scene.sample_rate, clock_ppm=scene.receiver.clock_ppm)
    first_sample, sample_count = (
        round(times_s[burst_index] * scene.sample_rate) for times_s in (link.starts_s, link.durations_s)
    )
    iq = to_complex(scene.render_samples(first_sample, sample_count, link.centers_hz[burst_index]))
    powers = np.mean(np.abs(iq[: len(iq) // 1000 * 1000].reshape(-1, 1000)) ** 2, axis=1)
    burst_power = np.median(powers[powers > 10])  # OcuSync has gaps
    assert 10 * np.log10(burst_power * scene.sample_rate / width_hz) == pytest.approx(30, abs=1)
