"""The alerts that real captures raise. The serial numbers are those that an independent decoder found."""

import pytest

import dronewatch
from recordings import DATA_DIRECTORY
from support import filter_new_alerts, needs_data

pytestmark = [needs_data, pytest.mark.filterwarnings("ignore:.*bad checksum")]

CAPTURE_DIRECTORY = DATA_DIRECTORY / "remote_id"
EXPECTED_SERIALS = {
    "aircraft/dji_air3.pcapng": ["1581F6N8A23B2ML3Y3KR"],
    "aircraft/dji_gb46750_one_element.pcap": ["1581FANLC258U029RTN6"],
    "aircraft/dji_operator_sentinel_one_beacon.pcap": ["1581F87LW25420023NVN"],
    "bench/bluemark_ble_legacy.btsnoop": ["1787F04BM24010011039", None],  # the second module sends only System
    "bench/bluemark_wifi.pcap": ["1787F04BM24010011039"],
    "bench/bt5_coded.pcapng": ["SSEVTFG93700070"],
    "bench/esp32_beacon.pcap": ["MFG1A0123456789"],
    "bench/esp32_nan_and_beacon.pcap": [None],
    "bench/holystone_ble_extended.btsnoop": ["18656A02630"],
    "bench/linux_transmitter.pcapng": ["112624150A90E3AE1EC0"],
    "bench/module_walk.pcapng": ["ARPLF352709570739565"] * 2,  # it is silent for two minutes while it restarts
    "bench/parrot_generated.pcapng": ["1588E040445AC004418"],
    "bench/relay_two_ids_part1.pcapng": ["ARPLF352709570738211"],
    "bench/relay_two_ids_part2.pcapng": ["ARPLF352709570739565"] * 2,  # one gap exceeds the hold time
    "negative/ble_sensors.btsnoop": [],
    "negative/wifi_home.pcapng": [],
}


@pytest.mark.parametrize(("name", "expected_serials"), EXPECTED_SERIALS.items(), ids=list(EXPECTED_SERIALS))
def test_capture_raises_one_confirmed_alert_for_each_aircraft(name, expected_serials):
    messages = list(dronewatch.replay(CAPTURE_DIRECTORY / name))
    alerts = filter_new_alerts(messages)
    assert [alert.identity.serial for alert in alerts] == expected_serials
    assert {(message.label, message.kind, message.level) for message in messages} <= {
        ("remote_id", "aircraft", "confirmed")
    }
    assert [message.id for message in messages if message.state == "end"] == [alert.id for alert in alerts]


def test_generated_dji_serial_numbers_alert_once_for_each_appearance():
    """The capture has 15 serial numbers in turn, and then the first five again after 29 s."""
    alerts = filter_new_alerts(dronewatch.replay(CAPTURE_DIRECTORY / "bench/dji_element_generated.pcapng"))
    serials = [alert.identity.serial for alert in alerts]
    assert {alert.label for alert in alerts} == {"remote_id"}
    assert (serials[0], len(set(serials))) == ("EPUGT0787GWS5II6", 15)
    assert serials[15:] == serials[:5]


def test_real_aircraft_is_known_throughout():
    path = CAPTURE_DIRECTORY / "aircraft/dji_air3.pcapng"
    assert {message.known for message in dronewatch.replay(path, known="1581F6N8A23B2ML3Y3KR")} == {True}
