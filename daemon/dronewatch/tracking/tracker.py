"""The life cycle of alerts: each keeps one id through `new`, `update` and `end`."""

import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dronewatch.messages import Alert, State
from dronewatch.results import DecodedFrame, Detection, EmitterMeasurement, SourceContext
from dronewatch.tracking.aircraft import Aircraft
from dronewatch.tracking.alert_messages import MessageHeader, create_alert
from dronewatch.tracking.frame_association import AlertCallbacks, FrameAssociation
from dronewatch.tracking.known_aircraft import KnownAircraft
from dronewatch.tracking.link_pairs import update_pairs
from dronewatch.tracking.observation import Observation
from dronewatch.tracking.repeated_frames import RepeatedFrames
from dronewatch.tracking.track import Track, is_unknown_link
from dronewatch.tracking.track_selection import (
    find_audio_only_track,
    find_audio_track,
    find_link_track,
    has_single_sensor_alert,
)
from dronewatch.tracking.unknown_links import DuplicateLinks


class TrackerUpdate(NamedTuple):
    alerts: list[Alert]  # those that have changed
    alert_id: str | None  # of the detection's alert, which may not be raised yet; None if it was discarded


class AlertTracker:
    """Associates detections with alerts. Times are node time, and one thread owns the tracker."""

    def __init__(self, node_name: str, known_serials: Iterable[str] = (), *, boot_id: str | None = None) -> None:
        self.node_name = node_name
        self.boot_id = boot_id or uuid.uuid4().hex
        self.counts: Counter[str] = Counter()
        self.known_aircraft = KnownAircraft(known_serials)
        self._frames = self._create_frame_association()
        self._repeated_frames = RepeatedFrames()
        self._duplicate_links = DuplicateLinks()
        self._seq = 0
        self._now_s = -math.inf
        self._due_s = -math.inf  # not later than the earliest `due_s` of the tracks
        self._have_tracks_changed = False  # since all tracks were last examined
        self._tracks: list[Track] = []
        self._tracks_by_aircraft: dict[Aircraft, Track] = {}
        self._pending_end_alerts: list[Alert] = []

    @property
    def active_ids(self) -> list[str]:
        return [track.id for track in self._tracks]

    def allocate_seq(self) -> int:
        """Return the sequence number of the node's next message."""
        self._seq += 1
        return self._seq

    def add_detection(self, detection: Detection, context: SourceContext) -> TrackerUpdate:
        """Renew the alert that `detection` belongs to, or raise a new one."""
        frame = detection.frame
        if frame and (frame.address or frame.identity):
            if alert_id := self._repeated_frames.renew_alert(detection, frame, context):
                return TrackerUpdate([], alert_id)
            return self._add_frame(Observation(detection, context), frame)
        observation = Observation(detection, context)
        if detection.is_fused and has_single_sensor_alert(self._tracks):
            return TrackerUpdate([], None)  # fusion alerts only where neither sensor does alone
        self._update_known_aircraft(observation.time_s)
        if is_unknown_link(detection):
            if self._is_duplicate_link(observation):
                self.counts["unknown_links_under_another_label"] += 1
                return TrackerUpdate([], None)
        else:
            self._end_duplicate_links(observation)
        if context.origin == "test":
            track = next((track for track in self._tracks if track.is_test), None) or self._create_track()
            track.add_rf_observation(observation)
        else:
            is_new_link = False
            if "acoustic" in detection.sensors:
                track = self._add_audio_observation(observation)
            else:
                track, is_new_link = self._add_rf_observation(observation)
            self._update_known_aircraft(observation.time_s)
            self.known_aircraft.update_track(track, is_new_link=is_new_link)
        return TrackerUpdate(self._collect_alerts(observation.time_s), track.id)

    def end_labelled_emitters(self, emitters: Sequence[EmitterMeasurement], now_s: float) -> None:
        """End the unknown links whose emitter is among `emitters` with the label of an open alert.

        A detector can attribute bursts to a link that differ from the link's own, such as its replies.
        """
        if not any(track.has_unknown_link for track in self._tracks):
            return
        observations = {labelled.detection.label: labelled for labelled in self._list_labelled_observations(now_s)}
        for emitter in emitters:
            if emitter.label in observations:
                self._duplicate_links.add_duplicate(emitter, observations[emitter.label])
        self.end_unknown_links(self._duplicate_links.is_duplicate, now_s)

    def end_unknown_links(self, should_end: Callable[[Observation], bool], now_s: float) -> None:
        """End the unknown links whose latest observation satisfies `should_end`. Their audio keeps its alert.

        The messages are returned by the next call that returns any.
        """
        for track in list(self._tracks):
            if track.rf and track.has_unknown_link and should_end(track.rf):
                if track.audio:
                    track.remove_rf_observation()
                    self._mark_tracks_changed()
                else:
                    self._end_track(track, now_s)

    def advance_time(self, now_s: float) -> list[Alert]:
        """Return the `update` and `end` messages that are due at `now_s`."""
        if now_s < self._due_s and now_s < self._frames.next_deadline_s and not self.known_aircraft.needs_update:
            return []
        self._frames.release_pending(now_s)
        due_tracks = [track for track in self._tracks if track.due_s <= now_s]
        for track in due_tracks:
            self._remove_expired_observations(track, now_s)
        # Tracks of broadcasts alone do not affect each other, so those that are not due are skipped.
        has_other_tracks = any(track.due_s == -math.inf for track in due_tracks)
        if has_other_tracks or self._have_tracks_changed or self.known_aircraft.needs_update:
            self._update_known_aircraft(now_s)
            return self._collect_alerts(now_s, is_repeating=True)
        self._now_s = max(self._now_s, now_s)
        alerts = self._publish_tracks(due_tracks, now_s, is_repeating=True)
        self._due_s = min([track.due_s for track in self._tracks], default=math.inf)
        return alerts

    def end_all_alerts(self, now_s: float) -> list[Alert]:
        """Return the `end` message of every alert, and reset the time so that another recording can follow.

        An aircraft that is waiting for its serial number gets its `new` message first.
        """
        self._frames.release_pending(math.inf)
        alerts = self._collect_alerts(now_s) if self._have_tracks_changed else []
        for track in list(self._tracks):
            track.deferred_until_s = -math.inf
            self._end_track(track, now_s)
        self.known_aircraft.clear()
        self._now_s = -math.inf
        self._frames = self._create_frame_association()
        self._duplicate_links = DuplicateLinks()
        return alerts + self._collect_alerts(now_s)

    def _create_frame_association(self) -> FrameAssociation:
        callbacks = AlertCallbacks(self._open_aircraft_track, self._mark_tracks_changed, self._end_aircraft_track)
        return FrameAssociation(callbacks, self.known_aircraft, self.counts)

    def _add_frame(self, observation: Observation, frame: DecodedFrame) -> TrackerUpdate:
        """A broadcast that opens, ends and relates no alert takes the same time however many alerts are open."""
        time_s = observation.context.clock_offset_s + observation.detection.offset_s
        if time_s > self._now_s:
            self._now_s = time_s
        if frame.address is None and not self.known_aircraft.is_listed(observation.detection):
            self._end_duplicate_links(observation)
        aircraft = self._frames.add_frame(observation, frame, time_s)
        track = self._tracks_by_aircraft.get(aircraft)
        if track and frame.address and not (track.related_id or aircraft.is_shared):
            self._repeated_frames.add_frame(observation, frame, aircraft, track.id)
        else:
            self._repeated_frames.remove_address(frame.address)
        if track is None:
            return TrackerUpdate(self._collect_alerts(time_s) if self._have_tracks_changed else [], aircraft.id)
        track.rf = aircraft.reference
        if self._have_tracks_changed or track.related_id or frame.address is None:
            self._update_known_aircraft(time_s)
            self.known_aircraft.update_track(track, is_new_link=False)
            return TrackerUpdate(self._collect_alerts(time_s), track.id)
        if not aircraft.has_changed:
            return TrackerUpdate([], track.id)
        alerts = self._publish_tracks([track], time_s) if self._now_s >= track.next_change_s else []
        if aircraft.has_changed:
            track.due_s = min(track.due_s, track.next_change_s)
        self._due_s = min(self._due_s, track.due_s)
        return TrackerUpdate(alerts, track.id)

    def _open_aircraft_track(self, aircraft: Aircraft, observation: Observation) -> None:
        """An aircraft that is not known takes over the alert of its undecoded bursts, or one that has only audio."""
        detection = observation.detection
        track = None
        if not self.known_aircraft.is_listed(detection):
            track = find_link_track(detection, [track for track in self._tracks if track.aircraft is None])
            track = track or find_audio_only_track(detection, self._tracks, self.known_aircraft)
        track = self._tracks_by_aircraft[aircraft] = track or self._create_track(aircraft.id)
        track.aircraft, track.rf, track.deferred_until_s = aircraft, aircraft.reference, -math.inf
        self._mark_tracks_changed()
        self.known_aircraft.update_track(track, is_new_link=True)

    def _end_aircraft_track(self, aircraft: Aircraft, now_s: float) -> None:
        self._end_track(self._tracks_by_aircraft[aircraft], now_s)

    def _mark_tracks_changed(self) -> None:
        self._have_tracks_changed = True
        self._repeated_frames.clear()
        self._due_s = -math.inf

    def _create_track(self, track_id: str | None = None) -> Track:
        track = Track(id=track_id) if track_id else Track()
        self._tracks.append(track)
        self._mark_tracks_changed()
        return track

    def _end_track(self, track: Track, now_s: float) -> None:
        self._tracks.remove(track)
        if not track.is_published:
            self._pending_end_alerts.append(self._create_alert(track, "new", now_s))
        self._pending_end_alerts.append(self._create_alert(track, "end", now_s))
        self._release_aircraft(track)

    def _release_aircraft(self, track: Track) -> None:
        self._mark_tracks_changed()
        if track.aircraft:
            del self._tracks_by_aircraft[track.aircraft]
            self._frames.remove_aircraft(track.aircraft)

    def _remove_expired_observations(self, track: Track, now_s: float) -> None:
        has_audio = track.audio is not None and not track.audio.has_expired(now_s)
        if track.has_rf(now_s):
            track.audio = track.audio if has_audio else None
        elif not has_audio:
            self._end_track(track, now_s)
        elif track.rf:
            self._release_aircraft(track)
            track.remove_rf_observation()

    def _update_known_aircraft(self, now_s: float) -> None:
        self._now_s = max(self._now_s, now_s)  # sources lag by different amounts
        self.known_aircraft.update_aircraft(self._tracks, self._now_s)
        for track in list(self._tracks):
            if track.is_known and track.audio:  # its serial number was listed after the audio was associated
                self._create_track().audio = track.audio
                track.audio = None

    def _list_labelled_observations(self, now_s: float) -> list[Observation]:
        """Return the observations that can account for an unknown link. A known aircraft's cannot."""
        return [
            observation
            for track in self._tracks
            if not (track.is_known or track.has_unknown_link)
            for observation in (track.link, track.audio)
            if observation and not observation.has_expired(now_s)
        ]

    def _is_duplicate_link(self, unknown: Observation) -> bool:
        for labelled in self._list_labelled_observations(unknown.time_s):
            self._duplicate_links.add_if_duplicate(unknown, labelled)
        return self._duplicate_links.is_duplicate(unknown)

    def _end_duplicate_links(self, labelled: Observation) -> None:
        """End the unknown links that `labelled` accounts for."""
        self._duplicate_links.renew_duplicates(labelled)
        for track in self._tracks:
            if track.rf and track.has_unknown_link:
                self._duplicate_links.add_if_duplicate(track.rf, labelled)
        self.end_unknown_links(self._duplicate_links.is_duplicate, labelled.time_s)

    def _add_audio_observation(self, observation: Observation) -> Track:
        current = next((track for track in self._tracks if track.audio), None)
        target = find_audio_track(observation.detection, self._tracks, self.known_aircraft) or self._create_track()
        if current and current is not target:
            if current.rf:
                current.audio = None
            else:
                self._end_track(current, observation.time_s)
        target.audio = observation
        return target

    def _add_rf_observation(self, observation: Observation) -> tuple[Track, bool]:
        """Return the track to which `observation` was added, and whether its link is new."""
        detection = observation.detection
        track = find_link_track(detection, self._tracks)
        if track is None and detection.may_change_channel:
            track = self._change_channel(observation)
        is_new_link = track is None
        track = track or find_audio_only_track(detection, self._tracks, self.known_aircraft) or self._create_track()
        track.add_rf_observation(observation)
        if track.partner_id and track.partner_id not in self.active_ids:
            track.partner_id = None
        return track, is_new_link

    def _change_channel(self, observation: Observation) -> Track | None:
        """Return the track that moves to the channel of `observation`, if its link has a track.

        A return to a channel that the track has left indicates two transmitters, so the second gets a new track.
        """
        detection = observation.detection
        latest_observations = {
            track: track.rf
            for track in self._tracks
            if track.rf
            and track.rf.detection.label == detection.label
            and track.rf.detection.association_key == detection.association_key
        }
        for track, latest in latest_observations.items():
            channels = [earlier for earlier in track.earlier_channels if not earlier.has_expired(observation.time_s)]
            track.earlier_channels = channels
            for index, earlier in enumerate(channels):
                if detection.may_be_same_transmitter(earlier.detection):
                    second_track = self._create_track()
                    second_track.rf = latest
                    second_track.earlier_channels = channels[index + 1 :]
                    track.earlier_channels = channels[:index]
                    self.known_aircraft.update_track(second_track, is_new_link=True)
                    return track
        moved_track = min(latest_observations, key=lambda track: latest_observations[track].time_s, default=None)
        if moved_track:
            moved_track.earlier_channels.append(latest_observations[moved_track])
        return moved_track

    def _collect_alerts(self, now_s: float, *, is_repeating: bool = False) -> list[Alert]:
        """Return the messages of the tracks that have ended or changed. `is_repeating` adds the periodic updates."""
        alerts = self._pending_end_alerts
        self._pending_end_alerts = []
        if len(self._tracks) > 1:
            update_pairs(self._tracks, max(now_s, self._now_s))
        alerts += self._publish_tracks(self._tracks, now_s, is_repeating=is_repeating)
        self._have_tracks_changed = False
        self._due_s = min([track.due_s for track in self._tracks], default=math.inf)
        return alerts

    def _publish_tracks(self, tracks: Sequence[Track], now_s: float, *, is_repeating: bool = False) -> list[Alert]:
        alerts = []
        for track in tracks:
            state: State = "update" if track.is_published else "new"
            if track.prepare_publication(now_s, max(now_s, self._now_s), is_repeating=is_repeating):
                alerts.append(self._create_alert(track, state, now_s))
        return alerts

    def _create_alert(self, track: Track, state: State, now_s: float) -> Alert:
        header = MessageHeader(self.node_name, self.boot_id, self.allocate_seq())
        return create_alert(track, state, header, now_s, max(now_s, self._now_s))
