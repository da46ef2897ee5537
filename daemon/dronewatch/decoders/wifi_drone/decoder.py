"""The `wifi_drone` decoder. A probe request is never evidence: it comes from a phone that once joined the network."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from dronewatch.decoders.base import PacketDecoder
from dronewatch.decoders.fields import decode_text
from dronewatch.decoders.reports import CACHE_SIZE, Report, create_detection, format_product, format_transmitter_id
from dronewatch.decoders.serial_numbers import find_product, is_valid_serial
from dronewatch.decoders.wifi_drone.rules import WifiRule, WifiRuleFile, list_related_rules
from dronewatch.decoders.wifi_frames import (
    BEACON_FRAME_TYPES,
    BEACON_TRANSPORT,
    ELEMENTS_OFFSET,
    TRANSMITTER_FIELD,
    find_ssid,
    remove_destination,
)
from dronewatch.messages import Identity, Level
from dronewatch.protocols import ieee80211
from dronewatch.results import DecodedFrame, Detection, Packet

LABEL = "wifi_drone"
PROTOCOL = "wifi_network"

_CONFIDENCES = {"confirmed": 0.95, "possible": 0.6}
_SERIAL_NAME_PREFIX = "rid-"  # a Remote ID transmitter's network is often named after its serial number
# Shorter words can have the form of a serial number by chance, as WIFI24G has. A listed manufacturer's code cannot.
_MIN_UNLISTED_SERIAL_LENGTH = 13


class _Match(NamedTuple):
    rule: WifiRule
    level: Level
    serial: str | None = None


class _WifiDroneDecoder:
    def __init__(self, files: Sequence[WifiRuleFile]) -> None:
        self._files = files
        patterns = [f"{_SERIAL_NAME_PREFIX}*", *(pattern for file in files for pattern in file.patterns)]
        self._match_any_pattern = re.compile("|".join(map(fnmatch.translate, dict.fromkeys(patterns)))).match
        self._create_cached_report = lru_cache(CACHE_SIZE)(self._create_report)

    def decode_packet(self, packet: Packet) -> Detection | None:
        frame = packet.payload
        if not frame.startswith(BEACON_FRAME_TYPES):
            return None
        ssid = find_ssid(frame[ELEMENTS_OFFSET:])
        name = ssid.decode("utf-8", "replace").rstrip("\0").lower()
        if not self._match_any_pattern(name):
            return None
        report = self._create_cached_report(ssid, name, frame[TRANSMITTER_FIELD])
        return create_detection(report, remove_destination(packet)) if report else None

    def _create_report(self, ssid: bytes, name: str, raw_address: bytes) -> Report | None:
        match = self._find_match(name, raw_address.hex())
        if match is None:
            return None
        rule, level, serial = match
        network_name = decode_text(ssid)
        fields = {"serial": serial, "manufacturer": rule.manufacturer, "model": rule.model}
        fields |= {"protocol": PROTOCOL, "network_name": network_name}
        identity = Identity.model_validate({key: value for key, value in fields.items() if value})
        address = raw_address.hex(":")
        frame = DecodedFrame("serial" if serial else "unknown", identity, ssid, PROTOCOL, BEACON_TRANSPORT, address)
        noun = "controller" if rule.kind == "controller" else "" if rule.model else "drone"
        product = format_product(rule.manufacturer, rule.model, noun)
        evidence = "the name and address prefix" if level == "confirmed" else "the name, but not the address prefix,"
        reason = f"the Wi-Fi network '{network_name}' has {evidence} of {product}"
        transmitter_id = format_transmitter_id(serial, address)
        return Report(LABEL, frame, reason, transmitter_id, _CONFIDENCES[level], rule.kind, level)

    def _find_match(self, name: str, address_digits: str) -> _Match | None:
        for file in self._files:
            if _matches_name(name, file.ignored_names):
                return None
            for rule in file.rule:
                if _matches_name(name, rule.names):
                    return _Match(rule, self._get_level(rule, address_digits))
                if _matches_name(name, rule.weak_names) and self._is_own_address(rule, address_digits):
                    return _Match(rule, "confirmed")
        return self._match_serial_name(name, address_digits)

    def _match_serial_name(self, name: str, address_digits: str) -> _Match | None:
        serial = name.removeprefix(_SERIAL_NAME_PREFIX).upper()
        if not (name.startswith(_SERIAL_NAME_PREFIX) and is_valid_serial(serial)):
            return None
        product = find_product(serial)
        if product is None:
            is_unambiguous = len(serial) >= _MIN_UNLISTED_SERIAL_LENGTH
            return _Match(WifiRule.model_construct(), "possible", serial) if is_unambiguous else None
        rule = WifiRule.model_construct(manufacturer=product.manufacturer, model=product.model)
        return _Match(rule, self._get_level(rule, address_digits), serial)

    def _is_own_address(self, rule: WifiRule, address_digits: str) -> bool:
        return any(address_digits.startswith(item.address_prefixes) for item in list_related_rules(self._files, rule))

    def _get_level(self, rule: WifiRule, address_digits: str) -> Level:
        """Return the level of an unambiguous name."""
        prefixes = (item.address_prefixes + item.module_prefixes for item in list_related_rules(self._files, rule))
        return "confirmed" if any(map(address_digits.startswith, prefixes)) else "possible"


def _matches_name(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def create_wifi_drone_decoder(files: Sequence[WifiRuleFile]) -> PacketDecoder:
    """Return the decoder for the result of `load_wifi_rules`."""
    return PacketDecoder((ieee80211.LINK_TYPE,), (LABEL,), _WifiDroneDecoder(files).decode_packet)
