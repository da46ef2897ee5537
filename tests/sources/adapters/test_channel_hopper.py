import errno
from collections import Counter

import pytest

from dronewatch.sources.adapters import channel_hopper
from dronewatch.sources.adapters.channel_hopper import DEFAULT_CHANNELS, ChannelHopper, plan_cycle
from dronewatch.sources.sweep import SWEEP_HOLD_TIME_S
from support import wait_until


@pytest.mark.parametrize("channels", [DEFAULT_CHANNELS, range(1, 14), [6], [1, 11], [149, 6], [6, 149, 1]])
def test_every_dwell_time_exceeds_beacon_interval(channels):
    cycle = plan_cycle(channels)
    assert {channel for channel, _ in cycle} == set(channels)
    assert all(dwell_s > (1.0 if channel in (6, 149) else 0.2) for channel, dwell_s in cycle)


@pytest.mark.parametrize("channels", [DEFAULT_CHANNELS, range(1, 14)])
def test_cycle_is_mostly_on_remote_id_channels_and_repeats_within_hold_time(channels):
    totals_s = Counter()
    for channel, dwell_s in plan_cycle(channels):
        totals_s[channel] += dwell_s
    assert totals_s[6] + totals_s[149] > totals_s.total() / 2
    assert 2 * totals_s.total() < SWEEP_HOLD_TIME_S


def test_hopping_resumes_after_radio_was_busy(monkeypatch):
    monkeypatch.setattr(channel_hopper, "_OTHER_DWELL_S", 0.001)
    monkeypatch.setattr(channel_hopper, "_UNTUNABLE_PROBE_INTERVAL_S", 0.001)
    is_busy = False

    def set_frequency(center_hz):
        if is_busy or center_hz > 5e9:
            raise OSError(errno.EBUSY if is_busy else errno.EINVAL, "refused")

    hopper = ChannelHopper([36, 1, 11], set_frequency)
    assert hopper.accepted_channels == [1, 11]
    hopper.start()
    try:
        is_busy = True
        wait_until(lambda: not hopper.accepted_channels)
        assert (hopper.center_hz, hopper.failure_cause) == (None, "another interface is using its radio")
        is_busy = False
        wait_until(lambda: hopper.accepted_channels == [1, 11] and hopper.retune_count > 10)
    finally:
        hopper.stop()
