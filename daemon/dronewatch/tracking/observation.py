"""A detection together with its source."""

from typing import NamedTuple

from dronewatch.results import Detection, SourceContext


class Observation(NamedTuple):
    """A detection and its source."""

    detection: Detection
    context: SourceContext

    @property
    def time_s(self) -> float:
        """The node time of the detection."""
        return self.context.clock_offset_s + self.detection.offset_s

    @property
    def hold_time_s(self) -> float:
        return self.context.hold_time_s * self.detection.hold_time_factor

    def has_expired(self, now_s: float) -> bool:
        return now_s - self.time_s >= self.hold_time_s
