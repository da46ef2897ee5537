"""What the text output, the history and the sinks show of a Remote ID alert."""

import csv
import io
import json
from contextlib import closing
from xml.etree import ElementTree

import jinja2
import pytest

from dronewatch.cli.history import print_history
from dronewatch.messages import Identity
from dronewatch.outputs.alert_database import AlertDatabase, AlertQuery, read_history
from dronewatch.outputs.formatting import ChangeFilter, format_message
from dronewatch.outputs.replay_report import ReportSection
from dronewatch.outputs.sinks import home_assistant
from dronewatch.outputs.sinks.base import NodeState
from dronewatch.outputs.sinks.cot_events import encode_events
from dronewatch.protocols import ble
from remote_id_support import DJI_SERIAL, MODULE, MODULE_SERIAL, make_remote_id_alert
from support import make_alert

MARKUP = "=<b a='1'>&{{x}}\""  # it fits Remote ID's 20 characters


def parse_events(alert):
    return [ElementTree.fromstring(event) for event in encode_events(alert, (51.0, 0.0), 1000)]


def test_text_has_manufacturer_level_state_and_operator():
    text = format_message(make_remote_id_alert(serial=DJI_SERIAL, status="ground", height_m=-0.5))
    for expected in ("2437 MHz, -60 dBm", "DJI Air 3", "at 51.50000, 0.10000; 0 m up", "operator ID GBR-OP-1"):
        assert expected in text
    assert text.count("on the ground") == 1


def test_text_has_ground_state_of_droneid_takeoff_point_and_no_control_characters():
    identity = Identity(airborne=False, home_latitude=1, home_longitude=2, description="\x1b[2J\n")
    assert format_message(make_alert(identity=identity, rf=ble.create_signal(None))) == (
        "NEW    dji_droneid (aircraft, confirmed) at 2.4 GHz (Bluetooth): why; on the ground; "
        "took off at 1.00000, 2.00000; description '\\x1b[2J\\n'"
    )


@pytest.mark.parametrize("changes", [{"status": "emergency"}, {"status": "ground"}, {"operator_id": "OTHER"}])
def test_change_of_state_or_operator_is_shown(changes):
    change_filter = ChangeFilter()
    alerts = [make_remote_id_alert(), make_remote_id_alert(), make_remote_id_alert(**changes)]
    assert [change_filter.accept_message(alert.model_copy(update={"id": "a"})) for alert in alerts] == [
        True,
        False,
        True,
    ]


def test_history_keeps_last_position_and_later_fields(tmp_path):
    identities = [
        Identity(latitude=1, longitude=2),
        Identity(serial="A", latitude=3, longitude=4),
        Identity(serial="A", operator_id="OP"),
    ]
    with closing(AlertDatabase(tmp_path)) as database:
        for identity in identities:
            database.record_alert(make_alert(identity=identity))
    (alert,) = read_history(tmp_path, AlertQuery(serial="A"))
    assert alert.identity.model_dump(exclude_none=True) == {
        "serial": "A",
        "latitude": 3,
        "longitude": 4,
        "operator_id": "OP",
    }


def test_history_is_searched_by_operator_and_registration_and_csv_stays_text(tmp_path, capsys):
    with closing(AlertDatabase(tmp_path)) as database:
        database.record_alert(make_remote_id_alert(status="ground", operator_id=MARKUP, description=MARKUP))
        database.record_alert(make_alert(identity=Identity(registration="G-ABCD", operator_id="OTHER")))
    assert [alert.id for alert in read_history(tmp_path, AlertQuery(serial="g-abcd"))] == ["a"]
    print_history(state_directory=tmp_path, operator_id=MARKUP.upper(), as_csv=True)
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["identity.serial"], row["identity.manufacturer"]) == (MODULE_SERIAL, "BlueMark")
    assert (row["identity.status"], row["rf.rssi_dbm"]) == ("ground", "-60.0")
    assert row["identity.operator_id"] == row["identity.description"] == f"'{MARKUP}"


def test_cot_has_altitude_course_and_operator():
    alert = make_remote_id_alert(
        serial=DJI_SERIAL, altitude_m=130.5, speed_m_s=7.25, direction_deg=215, operator_altitude_m=70
    )
    aircraft, operator = parse_events(alert)
    assert [event.get("uid") for event in (aircraft, operator)] == [
        f"dronewatch-{alert.id}",
        f"dronewatch-{alert.id}-operator",
    ]
    assert [float(event.find("point").get("hae")) for event in (aircraft, operator)] == [130.5, 70]
    assert float(operator.find("point").get("lat")) == pytest.approx(MODULE.operator_latitude)
    assert aircraft.find("detail/track").attrib == {"speed": "7.25", "course": "215.0"}
    assert aircraft.find("detail/contact").get("callsign") == f"Air 3 {DJI_SERIAL}"


def test_cot_shows_ground_state_and_keeps_text():
    aircraft, _ = parse_events(make_remote_id_alert(serial=MARKUP, operator_id=MARKUP, status="ground"))
    assert aircraft.find("detail/contact").get("callsign") == f"{MARKUP} (on the ground)"
    assert f"operator ID {MARKUP}" in aircraft.findtext("detail/remarks")


def test_home_assistant_attributes_are_those_of_aircraft_that_is_not_known():
    known = make_remote_id_alert(serial=DJI_SERIAL).model_copy(update={"known": True})
    state = json.loads(home_assistant.encode_state(NodeState([make_remote_id_alert(operator_id=MARKUP), known], False)))
    entity = json.loads(home_assistant.encode_discovery("roof", "dronewatch/roof")[1])["cmps"]["aircraft"]
    attributes = json.loads(jinja2.Template(entity["json_attributes_template"]).render(value_json=state))
    assert entity["json_attributes_topic"] == "dronewatch/roof/state"
    expected = {"serial": MODULE_SERIAL, "operator_id": MARKUP, "latitude": 51.5, "status": "airborne"}
    assert attributes.items() >= expected.items()


def test_report_lists_alert_of_capture_without_frequency():
    section = ReportSection("capture.pcap")
    section.add_message(make_remote_id_alert(serial=MARKUP).model_copy(update={"rf": None}))
    html = section.render_html()
    assert "not reported" in html
    assert "=&lt;b a=" in html


def test_report_has_last_position_at_time_of_first_message():
    first = make_remote_id_alert(latitude=10.0)
    changes = {"id": first.id, "state": "end", "offset_s": 77}
    section = ReportSection("capture.pcap")
    section.add_message(first)
    section.add_message(make_remote_id_alert(latitude=20.0).model_copy(update=changes))
    html = section.render_html()
    assert html.count(MODULE_SERIAL) == 1
    assert "at 20.00000, 0.10000" in html
    assert "<td>0 s</td>" in html


def test_text_of_end_names_the_aircraft():
    assert MODULE_SERIAL in format_message(make_remote_id_alert().model_copy(update={"state": "end"}))
