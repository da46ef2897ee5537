import json

import numpy as np
import pytest

from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.wifi_ofdm import (
    create_ht_frame_waveform,
    create_ofdm_frame_waveform,
    create_wifi_traffic,
    modulate_frame,
)
from recordings import DATA_DIRECTORY, read_iq
from support import needs_data


@needs_data
@pytest.mark.parametrize("rate", frame.RATES[:-1], ids=lambda rate: str(rate.mbps))
def test_modulated_frame_matches_a_real_transmission(rate):
    name = "remote_id/iq/dot11a_24mbps" if rate.mbps == 24 else f"rf/wifi/dot11a_{rate.mbps}mbps"
    files = json.loads((DATA_DIRECTORY / "remote_id/expected-iq.json").read_text())["files"]
    frames = files[name.split("/", 1)[1]]["frames"]
    expected = next(item for item in frames[1:] if item["rate_mbps"] == rate.mbps and item["length"] > 100)
    iq, _ = read_iq(DATA_DIRECTORY / f"{name}.sigmf-meta")
    iq = iq * np.exp(-2j * np.pi * expected["frequency_offset_hz"] / 20e6 * np.arange(len(iq)))
    candidates = [modulate_frame(bytes.fromhex(expected["frame"]), rate, position) for position in range(127)]
    # Each symbol's phases are compared with the previous symbol's, which cancels the channel.
    start = expected["start_sample"] - 4
    symbols = np.array([iq[start : start + len(candidates[0])], *(np.roll(samples, 4) for samples in candidates)])
    carriers = np.fft.fft(symbols[:, 320:].reshape(len(symbols), -1, 80)[..., 16:])
    phasors = np.exp(1j * np.angle(carriers[..., np.r_[-26:0, 1:27]]))
    steps = (phasors[:, 1:] * phasors[:, :-1].conj()).reshape(len(symbols), -1)
    correlation = np.abs(steps[1:] @ steps[0].conj()).max() / steps.shape[1]
    assert correlation > 0.98


def test_waveforms_have_their_declared_durations():
    rng = np.random.default_rng(0)
    waveforms = [create_ofdm_frame_waveform(bytes(147), rate.mbps) for rate in frame.RATES]
    for waveform in [*waveforms, create_ht_frame_waveform(20)]:
        assert len(waveform.generate(rng)) == round(waveform.duration_s * waveform.sample_rate)
    assert waveforms[0].duration_s == pytest.approx(228e-6, abs=1e-6)


@pytest.mark.parametrize(("size", "rate_mbps", "cause"), [(10, 11, "rate_mbps=11"), (4092, 6, "4092 bytes")])
def test_invalid_frame_is_refused(size, rate_mbps, cause):
    with pytest.raises(ValueError, match=cause):
        create_ofdm_frame_waveform(bytes(size), rate_mbps)


def test_traffic_has_the_requested_airtime():
    transmitters = create_wifi_traffic(SceneContext(np.random.default_rng(0), 2.0, 2437e6, 20e6), 15, airtime=0.3)
    assert sum(transmitter.durations_s.sum() for transmitter in transmitters) / 2.0 == pytest.approx(0.3, abs=0.04)
