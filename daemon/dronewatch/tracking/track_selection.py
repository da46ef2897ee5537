"""The choice of the open track that a link or a sound belongs to."""

from collections.abc import Sequence

from dronewatch.results import Detection
from dronewatch.tracking.known_aircraft import KnownAircraft
from dronewatch.tracking.track import Track, is_unknown_link


def find_link_track(detection: Detection, tracks: Sequence[Track]) -> Track | None:
    """Return the compatible track with an equal key, or else the most recently observed one. It is never known."""
    ranks = {}
    for track in tracks:
        link = track.link
        if link and not track.is_known and detection.may_be_same_transmitter(link.detection):
            ranks[track] = (link.detection.association_key == detection.association_key, link.time_s)
    return max(ranks, key=ranks.__getitem__, default=None)


def find_audio_only_track(detection: Detection, tracks: Sequence[Track], known_aircraft: KnownAircraft) -> Track | None:
    """Return the track that has only audio, if the new link in `detection` may be added to it."""
    if known_aircraft.is_attributable(detection):
        return None
    track = next((track for track in tracks if track.rf is None and not track.related_id), None)
    if track and track.primary_observation.detection.is_fused and is_unknown_link(detection):
        return None  # the fused alert is based on another emitter, and keeps its label
    return track


def find_audio_track(detection: Detection, tracks: Sequence[Track], known_aircraft: KnownAircraft) -> Track | None:
    """Return the audio's current link, or else the best-ranked link, or else the track that has only audio.

    It is associated with no link while either of them is attributable to a known aircraft, and with an unknown
    link only while there is no labelled one.
    """
    current = next((track for track in tracks if track.audio), None)
    link_tracks = [track for track in tracks if track.rf and not (track.is_test or track.is_known or track.related_id)]
    link_tracks = [track for track in link_tracks if not track.has_unknown_link] or link_tracks
    if current and current in link_tracks:
        return current
    if link_tracks and not (detection.is_fused or known_aircraft.is_attributable(detection)):
        return max(link_tracks, key=_rank_link_track)
    return current if current and current.rf is None else None


def has_single_sensor_alert(tracks: Sequence[Track]) -> bool:
    """An unknown link does not count, because fusion is the stronger evidence that it is a drone's."""
    return any(
        not (observation.detection.is_fused or is_unknown_link(observation.detection))
        for track in tracks
        if not (track.is_test or track.is_known)
        for observation in track.observations
    )


def _rank_link_track(track: Track) -> tuple[bool, float]:
    """Rank an aircraft's link above a controller's, and then by SNR."""
    detection = track.primary_observation.detection
    snr_db = detection.signal.snr_db if detection.signal else None
    return detection.kind == "aircraft", snr_db or 0.0
