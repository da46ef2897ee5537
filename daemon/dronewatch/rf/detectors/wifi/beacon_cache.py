"""A short memory of the transmitters whose frames were decoded and are not a drone's."""

import secrets
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

_TRANSMITTER_ADDRESS = slice(10, 16)
_KEY_SIZE = 8
# An access point's beacon has priority again after this long. A change of its size gives it priority at once.
_ORDINARY_TIMEOUT_S = 3.0
# A drone keeps its priority for this long, even if some of its frames name no drone.
_DRONE_TIMEOUT_S = 30.0
# In each table. A flood of addresses is forgotten oldest first.
_MAX_ENTRY_COUNT = 1024


class OrdinaryFrames(NamedTuple):
    """An immutable copy of the cache, for a worker. It holds only salted hashes."""

    salt: bytes
    keys: frozenset[bytes]

    def has_frame(self, header: bytes, payload_size: int) -> bool:
        """Return whether a frame with this type, transmitter and size without FCS recently named no drone."""
        return _compute_key(self.salt, header, payload_size) in self.keys


class BeaconCache:
    """Tells repeated beacons of access points from new transmitters and drones, which have priority over them."""

    def __init__(self) -> None:
        self._salt = secrets.token_bytes(blake2b.SALT_SIZE)
        self._decoded_expiries_s: dict[bytes, float] = {}  # both in order of expiry
        self._drone_expiries_s: dict[bytes, float] = {}

    def add_decoded_frames(self, payloads: Iterable[bytes], now_s: float) -> None:
        self._add_frames(self._decoded_expiries_s, payloads, now_s + _ORDINARY_TIMEOUT_S)

    def add_drone_frames(self, payloads: Iterable[bytes], now_s: float) -> None:
        self._add_frames(self._drone_expiries_s, payloads, now_s + _DRONE_TIMEOUT_S)

    def get_ordinary_frames(self, now_s: float) -> OrdinaryFrames:
        for expiries_s in (self._decoded_expiries_s, self._drone_expiries_s):
            while expiries_s and (len(expiries_s) > _MAX_ENTRY_COUNT or next(iter(expiries_s.values())) < now_s):
                del expiries_s[next(iter(expiries_s))]
        return OrdinaryFrames(self._salt, frozenset(self._decoded_expiries_s.keys() - self._drone_expiries_s.keys()))

    def _add_frames(self, expiries_s: dict[bytes, float], payloads: Iterable[bytes], expiry_s: float) -> None:
        for payload in payloads:
            key = _compute_key(self._salt, payload, len(payload))
            expiries_s.pop(key, None)
            expiries_s[key] = expiry_s


def _compute_key(salt: bytes, header: bytes, payload_size: int) -> bytes:
    fields = header[:1] + header[_TRANSMITTER_ADDRESS] + payload_size.to_bytes(2)
    return blake2b(fields, digest_size=_KEY_SIZE, salt=salt).digest()
