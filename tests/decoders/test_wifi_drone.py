from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dronewatch.decoders.registry import decode_packet, load_decoders
from dronewatch.decoders.wifi_drone.rules import load_wifi_rules
from dronewatch.errors import ConfigError
from dronewatch.node.config import Config
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.setup import load_setup
from dronewatch.results import Packet
from dronewatch.sim import remote_id_frames
from fuzz_decoders import DECODERS, check_packet

DJI = "60:60:1f:01:02:03"
PARROT = "90:3a:e6:01:02:03"
AUTEL = "ec:5b:cd:e1:02:03"
DJI_MODULE = "8c:1e:d9:01:02:03"
OTHER = "e0:db:55:01:02:03"
ACME_RULE = '[[rule]]\nmanufacturer = "Acme"\nnames = "Acme-X?-*"\n'


def make_packet(ssid, address, **options):
    return Packet("ieee80211", remote_id_frames.create_beacon(ssid, address, **options), 0.0, None)


def decode_beacon(ssid, address, decoders=DECODERS, **options):
    return decode_packet(make_packet(ssid, address, **options), decoders, Counter())


def write_rules(directory, text):
    path = directory / "rules.toml"
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("ssid", "address", "manufacturer", "is_unambiguous"),
    [
        ("TELLO-A1B2C3", DJI, "Ryze", True),
        ("tello-a1b2c3", DJI, "Ryze", True),
        ("Mavic_AIR-1234", DJI, "DJI", True),
        ("DJI-MINI3-1A2B", DJI_MODULE, "DJI", True),
        ("RID-1581F6N8A23B2ML3Y3KR", DJI, "DJI", True),
        ("Bebop2-012345", PARROT, "Parrot", True),
        ("ardrone2_012345", PARROT, "Parrot", True),
        ("Skydio-2-abcd", "38:1d:14:01:02:03", "Skydio", True),
        ("Autel-EVO-1234", AUTEL, "Autel", True),
        ("HUBSAN_H501A_12", "98:aa:fc:71:02:03", "Hubsan", True),
        ("XBM-720P-1A2B", "e0:b9:4d:01:02:03", None, True),
        ("AnafiThermal-A004418", PARROT, "Parrot", False),
        ("Disco-123456", PARROT, "Parrot", False),
        ("Spark-1a2b3c", DJI, "DJI", False),
        ("Phantom3_1a2b3c", DJI, "DJI", False),
        ("default-ssid", AUTEL, "Autel", False),
    ],
)
def test_level_depends_on_name_and_prefix(ssid, address, manufacturer, is_unambiguous):
    detection = decode_beacon(ssid, address)
    assert (detection.label, detection.kind, detection.max_level) == ("wifi_drone", "aircraft", "confirmed")
    assert (detection.frame.identity.manufacturer, detection.frame.identity.network_name) == (manufacturer, ssid)
    assert detection.frame.address == address
    detection = decode_beacon(ssid, OTHER)
    assert (detection and detection.max_level) == ("possible" if is_unambiguous else None)


@pytest.mark.parametrize(
    "ssid",
    ["Potensic_1A2B", "FIMI-X8-12", "Syma-FPV-12", "Eachine-E58", "HolyStoneFPV_1A2B", "Holy Stone HS720", "SoloLink_1",
     "Yuneec_1234", "YD_UFO_1A2B", "WiFiUFO-1A2B", "FPV_WIFI__1A2B", "360 Flight-1A2B", "RID-9999F00000000000000A"],
)  # fmt: skip
def test_unambiguous_name_is_possible_with_prefix_of_another_manufacturer(ssid):
    assert decode_beacon(ssid, PARROT).max_level == "possible"


@pytest.mark.parametrize(
    ("ssid", "address"),
    [
        *((ssid, DJI) for ssid in ("", "Home", "OsmoPocket3-1A2B", "DJI-OSMO-1A2B", "DJI_RS3_Mini", "DJI-Mic", "RID")),
        *((ssid, PARROT) for ssid in ("Parrot MKi9200", "Parrot Zik", "Spark-1a2b3c")),
        ("FIMI-PALM-1A2B", "6c:df:fb:e1:02:03"),
        ("Mini-PC", DJI_MODULE),
        ("Anafi Villas", "92:3a:e6:01:02:03"),  # locally administered
        ("EVO-1234", "ec:5b:cd:d1:02:03"),  # another firm in the same 24-bit block
        *(
            (ssid, OTHER)
            for ssid in (
                "Tellos Pizza", "TELLO-Office", "Maverick", "Mavicola", "Symantec", "Fimiano", "HubSanDiego", "Propel",
                "Propeller Cafe", "Holy Stone Church", "Autel-MaxiCharger", "Skydio-Guest", "Skydiving", "Bebop2024",
                "Djibouti", "DJI-Store", "RID-WIFI24G", "RID-1581F6N8", "Drone", "Air-BnB", "My TELLO-A1B2C3",
            )
        ),
    ],
)  # fmt: skip
def test_other_device_raises_nothing(ssid, address):
    assert check_packet(make_packet(ssid, address)) == "ignored"


@pytest.mark.parametrize(
    ("ssid", "address"), [("Spark-RC-1a2b3c", DJI), ("DJI-RC-1A2B", DJI), ("SkyController_1234", PARROT)]
)
def test_controller_is_not_aircraft(ssid, address):
    assert decode_beacon(ssid, address).kind == "controller"


def test_reason_and_id_state_evidence():
    detection = decode_beacon("TELLO-A1B2C3", DJI)
    assert detection.reason == "the Wi-Fi network 'TELLO-A1B2C3' has the name and address prefix of a Ryze Tello"
    assert detection.transmitter_id == f"address {DJI}"
    detection = decode_beacon("RID-1581F6N8A23B2ML3Y3KR", OTHER)
    assert detection.reason.endswith("has the name, but not the address prefix, of a DJI Air 3")
    assert detection.transmitter_id == "serial 1581F6N8A23B2ML3Y3KR"


def test_only_beacons_and_probe_responses_count():
    body = make_packet("TELLO-A1B2C3", DJI).payload[1:]
    outcomes = [check_packet(Packet("ieee80211", bytes([value]) + body, 0.0, None)) for value in range(256)]
    assert [value for value, outcome in enumerate(outcomes) if outcome != "ignored"] == [0x50, 0x80]


def test_remote_id_takes_precedence():
    element = remote_id_frames.create_remote_id_element(remote_id_frames.encode_pack([]))
    assert decode_beacon("AnafiThermal-A004418", PARROT, elements=element).label == "remote_id"


@given(st.binary(max_size=26))
def test_any_name_of_drone_is_reported_as_printable_text(suffix):
    assert check_packet(make_packet(b"Mavic-" + suffix, DJI)) == "wifi_drone"


def test_custom_rules_extend_and_override_shipped_rules(tmp_path):
    write_rules(
        tmp_path,
        f'ignored_names = "Mavic-Cycling"\n{ACME_RULE}address_prefixes = "00-11-22-3"\n'
        '[[rule]]\nmanufacturer = "dji"\nweak_names = "Überflug*"\naddress_prefixes = "004455"',
    )
    decoders = load_decoders(load_wifi_rules([tmp_path]))
    assert decode_beacon("ACME-X1-7", "00:11:22:3f:00:00", decoders).max_level == "confirmed"
    assert decode_beacon("ACME-X1-7", "00:11:22:4f:00:00", decoders).max_level == "possible"
    assert decode_beacon("ÜBERFLUG 1", DJI, decoders).max_level == "confirmed"
    assert decode_beacon("Spark-1a2b3c", "00:44:55:00:00:00", decoders).max_level == "confirmed"
    assert decode_beacon("Mavic-Cycling", OTHER, decoders) is None
    assert decode_beacon("Mavic-1a2b3c", OTHER, decoders).max_level == "possible"


def test_pattern_with_many_wildcards_terminates(tmp_path):
    path = write_rules(tmp_path, f'[[rule]]\nnames = "{"*?" * 8}{"*a" * 16}*b"')
    decoders = load_decoders(load_wifi_rules([path]))
    assert decode_beacon("a" * 32, OTHER, decoders) is None
    assert decode_beacon("a" * 31 + "b", OTHER, decoders).max_level == "possible"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"no \[\[rule\]\] table"),
        ('[[rule]]\nname = "Acme*"', "did you mean 'names'"),
        ('[[rule]]\nnames = "^(a+)+$"', "looks like a regular expression"),
        ('[[rule]]\nnames = "A*"', "would match ordinary networks"),
        ('[[rule]]\naddress_prefixes = "00:11:22"', "an address prefix alone raises no alert"),
        ('[[rule]]\nweak_names = "Acme*"', r"rule\[1\]: weak_names never match without address_prefixes"),
        (f'{ACME_RULE}address_prefixes = "00:11"', "6 to 12 hexadecimal digits"),
        (f'{ACME_RULE}address_prefixes = "02:11:22"', "locally administered"),
        (f'{ACME_RULE}model = "\\u001b[2J"', "expected printable text"),
    ],
)
def test_invalid_rules_name_file_and_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"rules.toml: .*{message}"):
        load_wifi_rules([write_rules(tmp_path, text)])


def test_pattern_count_is_limited(tmp_path):
    with pytest.raises(ConfigError, match="the limit is 1000"):
        load_wifi_rules([write_rules(tmp_path, ACME_RULE * 1000)])


def test_node_key_loads_rules_and_changes_fingerprint(tmp_path):
    path = write_rules(tmp_path, ACME_RULE)
    config = Config.model_validate(
        {"node": {"wifi_rules": path}, "rf": [{"source": "rtlsdr:0", "center_freq": "915M"}]}
    )
    models = load_setup(config, tmp_path / "node.toml").models
    assert decode_beacon("Acme-X1-7", OTHER, models.decoders).label == "wifi_drone"
    assert models.fingerprint == ModelRegistry(wifi_rule_paths=[path]).fingerprint
    write_rules(tmp_path, ACME_RULE.replace("X?", "Y?"))
    assert models.fingerprint != ModelRegistry(wifi_rule_paths=[path]).fingerprint
