"""One aircraft is one alert, whatever its addresses, transports and protocols."""

from dataclasses import replace
from itertools import pairwise

import pytest

from dronewatch.config.ignore import IgnoreRule
from dronewatch.decoders import dji_droneid
from dronewatch.protocols import ble, ieee80211
from dronewatch.results import BurstSpan, Detection, EpochResult, Packet
from dronewatch.sim import remote_id_frames as frames
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.tracking.engine import AlertEngine
from dronewatch.tracking.tracker import AlertTracker
from emitter_support import HOPPER, WIDE_SIGNAL, make_link, make_rf_result, make_unknown_link
from remote_id_support import (
    ADDRESSES,
    CONTEXT,
    DJI_SERIAL,
    MODULE,
    MODULE_SERIAL,
    decode_payload,
    encode_basic_id,
    make_beacon,
    make_legacy_frame,
    make_network,
    make_pack,
    track_detections,
)

BASIC_ID, LOCATION, SYSTEM, OPERATOR_ID = frames.encode_messages(MODULE)
REGISTRATION = encode_basic_id("G-ABCD", id_type=2)
PARROT_ADDRESS = "90:3a:e6:00:00:01"
DRONEID_SIGNAL = make_link(0, WIDE_SIGNAL).signal


def make_droneid_frame(time_s, serial):
    return dji_droneid.decode_packet(
        Packet("dji_droneid", create_flight_payload(serial, 1, 100), time_s, DRONEID_SIGNAL)
    )


def list_serials(alerts):
    return [alert[-1].identity and alert[-1].identity.serial for alert in alerts]


def count_changes(alert, get_value):
    values = [get_value(message) for message in alert]
    return sum(first != second for first, second in pairwise(values))


def test_legacy_messages_merge_into_one_alert_that_starts_with_serial_number():
    messages = [LOCATION, SYSTEM, OPERATOR_ID, BASIC_ID] * 3
    (alert,) = track_detections([make_legacy_frame(0.7 * index, message) for index, message in enumerate(messages)])
    assert alert[0].offset_s == pytest.approx(2.1)
    assert alert[0].level == "confirmed"
    assert MODULE_SERIAL in alert[0].reason
    for identity in (alert[0].identity, alert[2].identity):
        assert (identity.serial, identity.manufacturer, identity.operator_id) == (MODULE_SERIAL, "BlueMark", "GBR-OP-1")
        assert (identity.latitude, identity.operator_latitude) == (51.5, pytest.approx(MODULE.operator_latitude))


def test_module_on_four_transports_is_one_alert_with_one_signal():
    pack = frames.encode_pack(frames.encode_messages(MODULE))
    detections = []
    for second in range(12):
        detections += [
            make_legacy_frame(second, [LOCATION, SYSTEM, BASIC_ID][second % 3]),
            make_pack(second + 0.2),
            decode_payload(ble.LINK_TYPE, frames.create_aux_adv_ind(pack, address=ADDRESSES[2]), second + 0.4),
            decode_payload(ieee80211.LINK_TYPE, frames.create_nan_frame(pack, address=ADDRESSES[3]), second + 0.6),
        ]
    (alert,) = track_detections(detections)
    assert count_changes(alert, lambda message: (message.label, message.reason, message.rf)) == 0
    assert count_changes(alert[:6], lambda message: message.identity) == 0


@pytest.mark.parametrize("droneid_serial", [DJI_SERIAL[4:], "1WNBH3900201N1"])
@pytest.mark.parametrize(("droneid_start_s", "label"), [(0, "dji_droneid"), (0.3, "remote_id")])
def test_droneid_and_remote_id_share_alert_with_first_label(droneid_serial, droneid_start_s, label):
    serial = DJI_SERIAL if len(droneid_serial) == 16 else f"1581F{droneid_serial}0"
    detections = [make_droneid_frame(droneid_start_s + 0.6 * index, droneid_serial) for index in range(15)]
    detections += [make_pack(0.1 + 0.2 * index, serial=serial) for index in range(45)]
    detections.append(Detection("dji_droneid", "aircraft", ("rf",), 0.9, "a burst", 5, DRONEID_SIGNAL))
    (alert,) = track_detections(detections)
    assert {message.label for message in alert} == {label}
    assert count_changes(alert, lambda message: message.reason) == 0
    assert {(message.identity.serial, message.identity.latitude) for message in alert[1:6]} == {(serial, 51.5)}


def test_droneid_position_replaces_that_of_faded_remote_id():
    detections = [
        make_pack(0, serial=DJI_SERIAL),
        *(make_droneid_frame(time_s, DJI_SERIAL[4:]) for time_s in range(1, 9)),
    ]
    (alert,) = track_detections(detections)
    first_changed = next(message for message in alert if message.identity.latitude != 51.5)
    assert first_changed.offset_s == 4
    assert first_changed.identity.protocol == "dji_droneid"


@pytest.mark.parametrize(("remote_id_start_s", "first_label"), [(0.5, "remote_id"), (3, "wifi_drone")])
def test_remote_id_supersedes_network_of_same_address(remote_id_start_s, first_label):
    detections = [make_network(0.1 * index, "Anafi-A001", PARROT_ADDRESS) for index in range(80)]
    detections += [make_pack(remote_id_start_s + second, address=PARROT_ADDRESS) for second in range(4)]
    (alert,) = track_detections(detections)
    assert alert[0].label == first_label
    assert {message.label for message in alert if message.offset_s >= remote_id_start_s} == {"remote_id"}


@pytest.mark.parametrize(("address", "level"), [("60:60:1f:a1:b2:c3", "confirmed"), (ADDRESSES[0], "possible")])
def test_network_has_level_of_its_detection(address, level):
    (alert,) = track_detections([make_network(0.1 * index, "TELLO-A1B2C3", address) for index in range(50)])
    assert {(message.label, message.level) for message in alert} == {("wifi_drone", level)}


def test_max_level_limits_detection_without_frame():
    (alert,) = track_detections([replace(make_link(0), kind="aircraft", max_level="possible")])
    assert {message.level for message in alert} == {"possible"}


def test_address_with_two_serial_numbers_is_two_aircraft():
    alerts = track_detections(
        [make_pack(index / 2, serial=f"RELAYED{index % 2}", latitude=50 + index % 2) for index in range(10)]
    )
    assert list_serials(alerts) == ["RELAYED0", "RELAYED1"]
    assert [{message.identity.latitude for message in alert} - {None} for alert in alerts] == [{50}, {51}]


def test_transmitter_without_id_alerts_after_timeout_and_keeps_alert_when_named():
    detections = [make_legacy_frame(second, LOCATION) for second in range(8)]
    (alert,) = track_detections([*detections, make_legacy_frame(6.5, BASIC_ID)])
    assert (alert[0].offset_s, alert[0].level, alert[0].identity.serial) == (3.2, "confirmed", None)
    assert next(message.offset_s for message in alert if message.identity.serial) == 6.5


def test_alert_without_id_ends_when_its_serial_number_has_another_alert():
    detections = [make_legacy_frame(0, OPERATOR_ID), make_legacy_frame(5, BASIC_ID)]
    named, unnamed = track_detections(detections + [make_beacon(second, [BASIC_ID]) for second in range(8)])
    assert unnamed[-1].offset_s == 5
    assert named[-1].identity.operator_id == "GBR-OP-1"


def test_single_frame_without_id_alerts_at_end_of_recording():
    tracker = AlertTracker("node")
    update = tracker.add_detection(make_legacy_frame(0, LOCATION), CONTEXT)
    messages = tracker.end_all_alerts(0.1)
    assert update.alerts == []
    assert [(message.state, message.id) for message in messages] == [("new", update.alert_id), ("end", update.alert_id)]


def test_registration_groups_addresses_and_joins_its_serial_number():
    detections = [make_beacon(second, [REGISTRATION, LOCATION]) for second in range(12)]
    detections += [make_legacy_frame(0.3 + second, [LOCATION, REGISTRATION][second % 2]) for second in range(12)]
    (alert,) = track_detections([*detections, make_beacon(6.5, [BASIC_ID, REGISTRATION], ADDRESSES[2])])
    assert (alert[0].offset_s, alert[0].identity.registration) == (0, "G-ABCD")
    assert alert[-1].identity.serial == MODULE_SERIAL


def test_serial_number_and_registration_in_turn_are_one_aircraft():
    messages = [REGISTRATION, LOCATION, BASIC_ID, encode_basic_id("SESSION", id_type=4)] * 4
    (alert,) = track_detections([make_legacy_frame(index / 2, message) for index, message in enumerate(messages)])
    assert {(message.identity.serial, message.identity.registration) for message in alert} == {
        (MODULE_SERIAL, "G-ABCD")
    }


def test_equal_registration_does_not_merge_two_serial_numbers():
    detections = [
        make_beacon(second, [encode_basic_id(f"SERIAL{index}", id_type=1), REGISTRATION], ADDRESSES[index])
        for second in range(3)
        for index in range(2)
    ]
    assert list_serials(track_detections(detections)) == ["SERIAL0", "SERIAL1"]


def test_positions_expire_while_serial_number_continues():
    (alert,) = track_detections([make_pack(0), *(make_beacon(second, [BASIC_ID]) for second in range(1, 15))])
    assert {message.identity.latitude for message in alert if message.offset_s < 10} == {51.5}
    expired = [message.identity for message in alert if message.offset_s >= 10]
    assert {(identity.latitude, identity.operator_latitude, identity.status) for identity in expired} == {(None,) * 3}
    assert {identity.operator_id for identity in expired} == {"GBR-OP-1"}


def test_landing_and_emergency_are_published_immediately():
    statuses = ["airborne", "emergency", "ground"]
    (alert,) = track_detections([make_pack(0.2 * index, status=status) for index, status in enumerate(statuses)])
    assert [(message.offset_s, message.identity.status) for message in alert[:3]] == list(
        zip([0, 0.2, 0.4], statuses, strict=True)
    )
    assert alert[2].identity.airborne is False
    assert "on the ground" in alert[2].reason


def test_fast_changes_are_published_once_a_second_and_last_one_is_not_lost():
    (alert,) = track_detections([make_pack(index / 10, height_m=index) for index in range(200)])
    assert 20 <= sum(message.offset_s < 20 for message in alert) <= 25
    assert next(message.offset_s for message in alert if message.identity.height_m == 199) <= 21


def test_older_position_from_slower_transport_is_ignored():
    detections = []
    for second in range(1, 9):
        for delay_s, address in enumerate(ADDRESSES[:2]):
            fix = {"height_m": second - delay_s, "unix_time_s": 3595 + second - delay_s + 3600 * 500_000}
            detections.append(make_pack(second + delay_s / 2, address=address, **fix))
    (alert,) = track_detections(detections)
    heights_m = [message.identity.height_m for message in alert if message.offset_s < 10]
    assert heights_m == sorted(heights_m)
    assert set(heights_m) == set(range(1, 9))


def make_flood(make_detection, count=3000, duration_s=12):
    return [make_detection(duration_s * index / count, index) for index in range(count)]


def format_address(index):
    return f"02:00:00:00:{index >> 8:02x}:{index & 255:02x}"


FLOODS = {
    "serials": lambda time_s, index: make_beacon(time_s, [encode_basic_id(f"F{index}", 1)], format_address(index)),
    "copies": lambda time_s, index: make_beacon(time_s, [encode_basic_id(f"F{index // 3}", 1)], format_address(index)),
    "steady serials": lambda time_s, index: make_beacon(time_s, [encode_basic_id(f"F{index % 100}", 1)], ADDRESSES[3]),
    "addresses": lambda time_s, index: make_legacy_frame(time_s, LOCATION, format_address(index)),
    "steady networks": lambda time_s, index: make_network(time_s, "TELLO-A1B2C3", format_address(index % 100)),
}


@pytest.mark.parametrize("flood_name", FLOODS)
def test_flood_is_bounded_and_counted_and_real_aircraft_gets_own_alert(flood_name):
    tracker = AlertTracker("node")
    real = [make_legacy_frame(5 + index / 2, [BASIC_ID, LOCATION][index % 2]) for index in range(12)]
    alerts = track_detections(make_flood(FLOODS[flood_name], count=1500) + real, tracker=tracker)
    open_count = 0
    for message in sorted((message for alert in alerts for message in alert), key=lambda message: message.seq):
        open_count += {"new": 1, "update": 0, "end": -1}[message.state]
        assert open_count <= 64
    assert len(alerts) <= 2 * 64 + 2
    assert tracker.counts["frames_beyond_the_limit_of_alerts"] > 400
    (own,) = [alert for alert in alerts if MODULE_SERIAL in alert[0].reason]
    assert (own[0].offset_s, own[0].level) == (5.5, "confirmed")
    assert own[-1].offset_s > 20


def test_address_flood_does_not_grow_tracker_state():
    tracker = AlertTracker("node")
    template = make_legacy_frame(0, LOCATION)
    for index in range(2500):
        tracker.add_detection(replace(template, frame=template.frame._replace(address=str(index))), CONTEXT)
    assert len(tracker.active_ids) == 64
    assert (len(tracker._frames._pending), len(tracker._frames._transmitters)) == (256, 2048)


@pytest.mark.parametrize("emitter", [HOPPER, WIDE_SIGNAL])
def test_remote_id_does_not_account_for_similar_unknown_link(emitter):
    tracker = AlertTracker("node")
    engine = AlertEngine(tracker)
    signal = make_link(1, emitter).signal
    span = BurstSpan(1, emitter.duration_s, signal.center_hz, emitter.width_hz)
    frame = make_beacon(1, [BASIC_ID], signal=signal, span=span)
    alerts = engine.process_result(make_rf_result(1, [make_unknown_link(1, emitter), frame]), CONTEXT).alerts
    result = make_rf_result(2, [make_unknown_link(2, emitter)], emitters=[emitter._replace(label="remote_id")])
    alerts += engine.process_result(result, CONTEXT).alerts + tracker.advance_time(2)
    assert [(alert.state, alert.label) for alert in alerts] == [("new", "unknown_link"), ("new", "remote_id")]


def test_ignored_network_is_stored_and_does_not_hide_remote_id():
    engine = AlertEngine(AlertTracker("node"), rules=[IgnoreRule(label="wifi_drone")])
    result = EpochResult(1, [make_network(1, "Anafi-A001", PARROT_ADDRESS), make_pack(1, address=PARROT_ADDRESS)])
    assert [alert.label for alert in engine.process_result(result, CONTEXT).alerts] == ["remote_id"]
    assert [ignored.alert.label for ignored in engine.ignore_list.collect_alerts(3)] == ["wifi_drone"]
    assert engine.ignore_list.get_recent_detections(3) == []
