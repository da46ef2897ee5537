"""A limit on the alerts that frames with forged serial numbers or addresses can keep open."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from dronewatch.tracking.aircraft import Aircraft
from dronewatch.tracking.observation import Observation

# With the one alert that the frames beyond the limit share, there are 64.
MAX_SERIAL_ALERTS = 63
SHARED_REASON = f"frames with more than {MAX_SERIAL_ALERTS} serial numbers or addresses; some may be made up"
_MAX_REJECTED_KEYS = 16_384  # several seconds of a channel that is saturated with forged frames
# A real aircraft repeats its frame within this fraction of the hold time: five DroneID periods on a fixed tuning.
_REPEAT_FRACTION = 0.3
# Copies of one frame, from several channels or sources, are closer than this. Two DroneID frames are not.
_MIN_REPEAT_SPAN_S = 0.5
_NO_SERIAL_GROUP = "no serial"


class SerialLimit:
    """At the limit, an aircraft that repeats replaces one that does not, or one of a group that holds most alerts.

    A group is all the serial numbers from one address, or all the aircraft without a serial number.
    """

    def __init__(self) -> None:
        # The first and the last time of each key's current run of rejections, least recently rejected first.
        self._rejection_times_s: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def record_rejection(self, key: Hashable, observation: Observation) -> float | None:
        """Return the start time of the run of rejections once it shows that `key` repeats. That ends the run."""
        now_s = observation.time_s
        first_s, last_s = self._rejection_times_s.pop(key, (now_s, -math.inf))
        if last_s < _compute_oldest_repeat_s(observation):
            first_s = now_s
        elif now_s - first_s >= _MIN_REPEAT_SPAN_S:
            self._rejection_times_s[key] = (now_s, now_s)
            return first_s
        self._rejection_times_s[key] = (first_s, now_s)
        if len(self._rejection_times_s) > _MAX_REJECTED_KEYS:
            self._rejection_times_s.popitem(last=False)
        return None


def select_evicted_aircraft(
    observation: Observation, open_aircraft: Sequence[Aircraft], *, has_serial: bool
) -> Aircraft | None:
    """Return the aircraft whose alert is to end in favour of the repeating transmitter of `observation`."""
    oldest_s = _compute_oldest_repeat_s(observation)
    candidates = [
        aircraft
        for aircraft in open_aircraft
        if aircraft.last_frame_s < oldest_s or aircraft.last_frame_s - aircraft.first_s < _MIN_REPEAT_SPAN_S
    ]
    if not candidates:
        groups = [aircraft.address if aircraft.serial else _NO_SERIAL_GROUP for aircraft in open_aircraft]
        ((largest_group, size),) = Counter(groups).most_common(1)
        frame = observation.detection.frame
        own_group = frame.address if frame and has_serial else _NO_SERIAL_GROUP
        if own_group != largest_group and 2 * size > MAX_SERIAL_ALERTS + 1:
            candidates = [
                aircraft for aircraft, group in zip(open_aircraft, groups, strict=True) if group == largest_group
            ]
    return min(candidates, key=lambda aircraft: aircraft.last_frame_s, default=None)


def _compute_oldest_repeat_s(observation: Observation) -> float:
    return observation.time_s - _REPEAT_FRACTION * observation.context.hold_time_s
