"""Simulated 802.11b frames and traffic."""

import numpy as np
import pytest

from dronewatch.protocols.ieee80211_dsss import PlcpHeader, encode_plcp_header, parse_plcp_header
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.wifi_dsss import create_dsss_frame_waveform, create_dsss_traffic


def test_plcp_header_has_the_published_crc():
    data = bytes.fromhex("0a00b804fa92")
    assert encode_plcp_header(PlcpHeader(1, 1208)) == data
    assert parse_plcp_header(data) == (1, 1208)
    assert parse_plcp_header(bytes.fromhex("0a00b805fa92")) is None


@pytest.mark.parametrize(
    ("rate_mbps", "is_short_preamble", "duration_us"),
    [(1, False, 1400), (2, False, 796), (2, True, 700), (5.5, False, 412), (11, True, 206)],
)
def test_frame_of_151_bytes_has_the_standard_duration(rate_mbps, is_short_preamble, duration_us):
    waveform = create_dsss_frame_waveform(bytes(147), rate_mbps=rate_mbps, is_short_preamble=is_short_preamble)
    assert waveform.duration_s == pytest.approx(1e-6 * duration_us)
    assert len(waveform.generate(np.random.default_rng(0))) / waveform.sample_rate == pytest.approx(1e-6 * duration_us)


def test_rate_of_another_phy_is_refused():
    with pytest.raises(ValueError, match="rate_mbps must be"):
        create_dsss_frame_waveform(bytes(147), rate_mbps=6)


def test_traffic_has_the_requested_airtime_and_no_collisions():
    transmitters = create_dsss_traffic(SceneContext(np.random.default_rng(0), 5.0, 2437e6, 20e6), 10, airtime=0.3)
    starts_s = np.concatenate([transmitter.starts_s for transmitter in transmitters])
    durations_s = np.concatenate([transmitter.durations_s for transmitter in transmitters])
    order = np.argsort(starts_s)
    assert durations_s.sum() / 5.0 == pytest.approx(0.3, abs=0.03)
    assert np.all(np.diff(starts_s[order]) > durations_s[order][:-1])
