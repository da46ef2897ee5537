"""The channel schedule of a Wi-Fi adapter, and the thread that follows it. Tuning can block for a long time."""

import errno
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence

from dronewatch.errors import format_os_error
from dronewatch.protocols.ieee80211 import CHANNEL_CENTERS_HZ, REMOTE_ID_CHANNELS

# Drones do not use the channels that require radar detection, 52 to 144.
DEFAULT_CHANNELS = (*range(1, 14), *range(36, 49, 4), *range(149, 166, 4))

# Each dwell time exceeds the longest permitted interval between Remote ID beacons on that channel: 1 s and 0.2 s.
_REMOTE_ID_DWELL_S = 1.1
_OTHER_DWELL_S = 0.25
# Between two dwells on a Remote ID channel. With the default channels, 6 and 149 then have 64% of the time, and a
# cycle takes 14 s, so every channel is visited twice within an alert's hold time.
_MAX_CONSECUTIVE_OTHER_CHANNELS = 3
# The channels are probed again at these intervals: the regulatory domain, or the cause of a failure, may have changed.
_PROBE_INTERVAL_S = 600.0
_UNTUNABLE_PROBE_INTERVAL_S = 10.0

_FAILURE_CAUSES = {
    errno.EBUSY: "another interface is using its radio",
    errno.ENODEV: "it has no radio",
    errno.EPERM: "the capability CAP_NET_ADMIN is missing",
    errno.EINVAL: "it refuses every channel",
}


def plan_cycle(channels: Sequence[int]) -> list[tuple[int, float]]:
    """Return one cycle through `channels`, as pairs of a channel and its dwell time in seconds."""
    main_steps = [(channel, _REMOTE_ID_DWELL_S) for channel in channels if channel in REMOTE_ID_CHANNELS]
    other_steps = [(channel, _OTHER_DWELL_S) for channel in channels if channel not in REMOTE_ID_CHANNELS]
    if not main_steps or not other_steps:
        return main_steps or other_steps
    round_count = math.ceil(len(other_steps) / (_MAX_CONSECUTIVE_OTHER_CHANNELS * len(main_steps)))
    main_steps *= round_count
    return [step for index, main in enumerate(main_steps) for step in (main, *other_steps[index :: len(main_steps)])]


class ChannelHopper:
    """Visits the `channels` that the adapter accepts. `set_frequency` raises OSError, with EINVAL to refuse one."""

    def __init__(self, channels: Sequence[int], set_frequency: Callable[[float], None]) -> None:
        self.accepted_channels: Sequence[int] = ()
        self.failure_cause = ""  # why no channel is accepted
        self.center_hz: float | None = None  # None if the tuning is unknown
        self.retune_count = 0
        self._channels = channels
        self._set_frequency = set_frequency
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="channels", daemon=True)
        self._probe_channels()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Make the thread end after the tuning command that is in progress, if any."""
        self._stop_event.set()

    def _run(self) -> None:
        while not self._stop_event.is_set():
            if self.accepted_channels:
                self._hop_until_probe()
            else:
                self._stop_event.wait(_UNTUNABLE_PROBE_INTERVAL_S)
            self._probe_channels()

    def _hop_until_probe(self) -> None:
        """Return after a failure, after the probe interval, or on `stop`."""
        probe_time_s = time.monotonic() + _PROBE_INTERVAL_S
        for channel, dwell_s in itertools.cycle(plan_cycle(self.accepted_channels)):
            error = self._tune_channel(channel)
            if self._stop_event.wait(dwell_s) or error or time.monotonic() > probe_time_s:
                return

    def _probe_channels(self) -> None:
        accepted_channels = []
        for channel in self._channels:
            if self._stop_event.is_set():
                return
            error = self._tune_channel(channel)
            if error is None:
                accepted_channels.append(channel)
                continue
            self.failure_cause = _FAILURE_CAUSES.get(error.errno or 0, format_os_error(error))
            if error.errno != errno.EINVAL and not accepted_channels:  # the failure is not specific to the channel
                break
        self.accepted_channels = accepted_channels

    def _tune_channel(self, channel: int) -> OSError | None:
        try:
            self._set_frequency(CHANNEL_CENTERS_HZ[channel])
        except OSError as error:
            self.center_hz = None
            return error
        self.center_hz = CHANNEL_CENTERS_HZ[channel]
        self.retune_count += 1
        return None
