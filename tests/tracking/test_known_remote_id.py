"""A listed Remote ID serial number makes only its own frames known, and explains only what its aircraft can emit."""

import random
from dataclasses import replace

import pytest

from dronewatch.messages import RadioSignal, Sound
from dronewatch.results import DecodedFrame, Detection
from dronewatch.sim import remote_id_frames as frames
from dronewatch.tracking import frame_association
from remote_id_support import (
    ADDRESSES,
    DJI_SERIAL,
    MODULE,
    MODULE_SERIAL,
    encode_basic_id,
    make_beacon,
    make_legacy_frame,
    make_network,
    make_pack,
    track_detections,
)

BASIC_ID, LOCATION, *_ = frames.encode_messages(MODULE)
REGISTRATION = encode_basic_id("G-ABCD", id_type=2)
PARROT_SERIAL = "1588E040445AC000001"
AEROPLANE, MULTIROTOR = 1, 2


def make_link(label, kind="aircraft", center_hz=2440e6, **fields):
    signal = RadioSignal(center_hz=center_hz, bandwidth_hz=9e6, snr_db=10)
    return Detection(label, kind, ("rf",), 0.9, "", 0, signal, association_tolerance_hz=10e6, **fields)


def make_sound(label):
    return Detection(
        label, "aircraft", ("acoustic",), 0.9, "", 0, sound=Sound(label=label, drone_score=1, level_dbfs=-30)
    )


EMISSIONS = {
    "ocusync": make_link("dji_ocusync"),
    "encrypted": make_link("dji_droneid", transmitter_id="encrypted", frame=DecodedFrame("encrypted", None, b"")),
    "video": make_link("analog_video"),
    "control": make_link("expresslrs", "controller"),
    "rotors": make_sound("multirotor"),
    "wings": make_sound("fixed_wing"),
    "anafi": make_network(0, "Anafi-A001", "90:3a:e6:00:00:01"),
    "tello": make_network(0, "TELLO-A1B2C3", "60:60:1f:a1:b2:c3"),
}


def repeat_detection(detection, times_s):
    return [replace(detection, offset_s=time_s) for time_s in times_s]


@pytest.mark.parametrize(
    ("serial", "aircraft_type", "expected_names"),
    [
        (DJI_SERIAL, MULTIROTOR, {"ocusync", "encrypted", "rotors"}),
        (MODULE_SERIAL, MULTIROTOR, {"video", "control", "rotors"}),
        (MODULE_SERIAL, AEROPLANE, {"video", "control", "wings"}),
        (PARROT_SERIAL, MULTIROTOR, {"video", "control", "rotors", "anafi"}),
    ],
)
def test_attribution_depends_on_manufacturer_and_type(serial, aircraft_type, expected_names):
    own_frames = repeat_detection(make_beacon(0, [encode_basic_id(serial, 1, aircraft_type)]), range(6))
    attributed_names = set()
    for name, emission in EMISSIONS.items():
        own, other = track_detections(own_frames + repeat_detection(emission, range(1, 6)), [serial.lower()])
        assert {message.known for message in own} == {True}
        assert {message.known for message in other} == {False}
        if other[0].related:
            assert {(message.level, *message.related) for message in other} == {("possible", own[0].id)}
            attributed_names.add(name)
    assert attributed_names == expected_names


def test_second_video_link_and_one_that_outlasts_module_are_confirmed():
    detections = repeat_detection(make_pack(0), range(5)) + repeat_detection(EMISSIONS["video"], range(1, 20))
    second_link = repeat_detection(make_link("dji_lightbridge", center_hz=5800e6), range(2, 5))
    _, first, second = track_detections(detections + second_link, [MODULE_SERIAL])
    assert second[0].level == "confirmed"
    assert next(message.offset_s for message in first if message.level == "confirmed") == 4 + 10


@pytest.mark.parametrize(("serial", "name"), [(MODULE_SERIAL, "video"), (DJI_SERIAL, "encrypted")])
def test_link_that_precedes_first_frame_is_confirmed_only_without_that_frame(serial, name):
    link = repeat_detection(EMISSIONS[name], range(6))
    other, _ = track_detections(link + repeat_detection(make_pack(0, serial=serial), range(1, 6)), [serial])
    assert {message.level for message in other} == {"possible"}
    (alone,) = track_detections(link, [serial])
    assert next(message.offset_s for message in alone if message.level == "confirmed") <= 3.2


@pytest.mark.parametrize("basic_id_s", [2.9, 8.9])
def test_known_aircraft_is_not_confirmed_before_its_basic_id(basic_id_s):
    detections = [*repeat_detection(make_legacy_frame(0, LOCATION), range(12)), make_legacy_frame(basic_id_s, BASIC_ID)]
    (alert,) = track_detections(detections, [MODULE_SERIAL])
    assert {(message.level, message.known) for message in alert if message.offset_s < basic_id_s} <= {
        ("possible", False)
    }
    assert {message.known for message in alert if message.offset_s >= basic_id_s} == {True}


def test_transmitter_without_id_is_confirmed_after_hold_time_if_aircraft_are_listed():
    (alert,) = track_detections(repeat_detection(make_legacy_frame(0, LOCATION), range(15)), [MODULE_SERIAL])
    assert next(message.offset_s for message in alert if message.level == "confirmed") == 10


def test_frames_without_serial_number_do_not_keep_alert_known():
    detections = [make_legacy_frame(0, BASIC_ID), *repeat_detection(make_legacy_frame(0, LOCATION), range(1, 20))]
    own, other = track_detections(detections, [MODULE_SERIAL])
    assert own[-1].offset_s == 10
    assert (other[0].offset_s, other[0].level) == (10, "confirmed")
    assert {message.known for message in other} == {False}


@pytest.mark.parametrize("other_id", [encode_basic_id("INTRUDER", id_type=1), REGISTRATION])
@pytest.mark.parametrize("start_s", [0, 0.6])
def test_other_id_on_address_of_known_aircraft_is_not_known(other_id, start_s):
    detections = [make_beacon(second + 0.3, [BASIC_ID]) for second in range(6)]
    detections += [make_beacon(second + start_s, [other_id, LOCATION]) for second in range(6)]
    other, own = sorted(track_detections(detections, [MODULE_SERIAL]), key=lambda alert: alert[0].known)
    assert {(message.known, message.level) for message in other} == {(False, "confirmed")}
    assert {message.identity.latitude for message in own} == {None}


def test_registration_of_known_aircraft_does_not_make_other_address_known():
    detections = [make_beacon(second, [BASIC_ID, REGISTRATION]) for second in range(6)]
    detections += [make_beacon(second + 0.5, [REGISTRATION, LOCATION], ADDRESSES[2]) for second in range(6)]
    assert [{message.known for message in alert} for alert in track_detections(detections, [MODULE_SERIAL])] == [
        {True},
        {False},
    ]


def test_serial_number_is_listed_in_either_form():
    (alert,) = track_detections([make_pack(0, serial=DJI_SERIAL)], [DJI_SERIAL[4:]])
    assert alert[0].known


def draw_detection(rng, time_s):
    """Return any frame from any of a few addresses, or else a link or a sound."""
    if rng.random() < 0.15:
        return replace(rng.choice(list(EMISSIONS.values())), offset_s=time_s)
    serial_ids = [BASIC_ID, *(encode_basic_id(f"OTHER{index}", id_type=1) for index in range(3))]
    choices = [serial_ids, [REGISTRATION, encode_basic_id("SESSION", id_type=4)], [LOCATION]]
    messages = [rng.choice(group) for group in choices if rng.random() < 0.35]
    return make_beacon(time_s, messages, rng.choice(ADDRESSES))


@pytest.mark.parametrize("max_alert_count", [2, 63])
def test_random_frames_make_only_recently_decoded_listed_serial_number_known(max_alert_count, monkeypatch):
    monkeypatch.setattr(frame_association, "MAX_SERIAL_ALERTS", max_alert_count)
    for seed in range(25):
        rng = random.Random(seed)
        detections = [draw_detection(rng, rng.uniform(0, 40)) for _ in range(rng.choice([15, 80]))]
        listed_times_s = [detection.offset_s for detection in detections if detection.serial == MODULE_SERIAL]
        for alert in track_detections(detections, [MODULE_SERIAL]):
            for message in alert:
                assert message.known == (message.identity is not None and message.identity.serial == MODULE_SERIAL)
                if message.known:
                    assert any(0 <= message.offset_s - time_s + 1e-6 <= 10.11 for time_s in listed_times_s)
