"""The message that describes a track."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from dronewatch.messages import Alert, State
from dronewatch.tracking.track import Track

# Subscribers drop an alert that is not renewed within this time, so that a failed node cannot latch an alarm.
_MESSAGE_LIFETIME = timedelta(seconds=15)


class MessageHeader(NamedTuple):
    node: str
    boot_id: str
    seq: int


def create_alert(track: Track, state: State, header: MessageHeader, now_s: float, latest_s: float) -> Alert:
    """Return the message at node time `now_s`. `latest_s` is the latest time of any source."""
    observations = track.observations
    primary = observations[0]
    time = datetime.now(UTC)
    return Alert(
        state=state,
        id=track.id,
        node=header.node,
        boot_id=header.boot_id,
        seq=header.seq,
        time=time,
        expires=time if state == "end" else time + _MESSAGE_LIFETIME,
        origin=primary.context.origin,
        source=primary.context.name,
        offset_s=round(now_s - primary.context.clock_offset_s, 6),
        label=track.label,
        kind=(track.audio or primary).detection.kind,
        level=track.get_level(latest_s),
        confidence=max(primary.detection.confidence, observations[-1].detection.confidence),
        sensors=track.sensors,
        reason=track.reason,
        rf=primary.detection.signal,
        acoustic=track.audio.detection.sound if track.audio else None,
        identity=track.identity,
        known=track.is_known,
        related=track.related_ids,
    )
