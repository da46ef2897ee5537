"""Rejection of advertisements without Remote ID, from as few of their bytes as possible."""

from collections.abc import Callable

from dronewatch.protocols import ble, remote_id
from dronewatch.protocols.ble_phy import PDU_HEADER_SIZE

_PREFIX_SIZE = 1 + len(remote_id.BLE_SERVICE_DATA_PREFIX)  # with the structure's length
# With the counter, one message fills a legacy advertisement. An extended one may have a pack of none.
_LEGACY_PAYLOAD_SIZE = ble.ADDRESS_SIZE + _PREFIX_SIZE + 1 + remote_id.MESSAGE_SIZE
_MIN_STRUCTURE_SIZE = _PREFIX_SIZE + 1 + 3


def has_remote_id(read_prefix: Callable[[int], bytes]) -> bool:
    """Return whether a PDU has Remote ID service data. `read_prefix` demodulates its first bytes, given their count."""
    flags, payload_size = read_prefix(PDU_HEADER_SIZE)
    if flags & 0x0F in ble.LEGACY_PDU_TYPES and payload_size == _LEGACY_PAYLOAD_SIZE:
        offset = PDU_HEADER_SIZE + ble.ADDRESS_SIZE
        last_offset = offset
    elif flags & 0x0F == ble.EXTENDED_PDU_TYPE and payload_size > _MIN_STRUCTURE_SIZE:
        offset = PDU_HEADER_SIZE + 1 + (read_prefix(PDU_HEADER_SIZE + 1)[-1] & 0x3F)
        last_offset = PDU_HEADER_SIZE + payload_size - _MIN_STRUCTURE_SIZE
    else:
        return False
    while offset <= last_offset:
        structure = read_prefix(offset + _PREFIX_SIZE)[offset:]
        if structure[0] == 0:  # padding
            return False
        if structure[1:] == remote_id.BLE_SERVICE_DATA_PREFIX:
            return True
        offset += 1 + structure[0]
    return False
