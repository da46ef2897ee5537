"""The early tests of a frame's size and MAC header, by which both receivers skip traffic that cannot name a drone."""

from dronewatch.dsp.arrays import Array, jit_without_refcounts
from dronewatch.protocols.ieee80211 import ACTION, BEACON, PROBE_RESPONSE

# The frame control field, the duration and the destination address.
HEADER_PREFIX_SIZE = 10
# Sizes include the FCS. The shortest beacon has a header, its fixed fields and an empty SSID; every control frame of
# everyday traffic is shorter. A drone's beacon with a full pack of nine messages is about half of the maximum.
MIN_FRAME_SIZE = 42
MAX_FRAME_SIZE = 1024

_VERSION_AND_TYPE_MASK = 0x0F
_DESTINATION_OFFSET = 4
# The start of the NAN network's address, 51:6F:9A:01:00:00, and of a NAN cluster's, apart from the group bit.
_NAN_ADDRESS_PREFIX = (0x51, 0x6F, 0x9A, 0x01)


@jit_without_refcounts
def is_relevant_size(frame_size: int) -> bool:
    """Return whether a frame of `frame_size` bytes, with its FCS, may be a drone's management frame."""
    return MIN_FRAME_SIZE <= frame_size <= MAX_FRAME_SIZE


@jit_without_refcounts
def is_management_frame(frame: Array) -> bool:
    """Return whether the first byte of `frame`, in uint8 values, leaves it possible that its header is relevant."""
    return bool(frame[0] & _VERSION_AND_TYPE_MASK == 0)


@jit_without_refcounts
def is_relevant_header(frame: Array) -> bool:
    """Return whether `frame`, at least HEADER_PREFIX_SIZE uint8 values, is a beacon, probe response or NAN action."""
    if frame[0] == ACTION:
        return bool(
            frame[_DESTINATION_OFFSET] | 1 == _NAN_ADDRESS_PREFIX[0]
            and frame[_DESTINATION_OFFSET + 1] == _NAN_ADDRESS_PREFIX[1]
            and frame[_DESTINATION_OFFSET + 2] == _NAN_ADDRESS_PREFIX[2]
            and frame[_DESTINATION_OFFSET + 3] == _NAN_ADDRESS_PREFIX[3]
        )
    return bool(frame[0] == BEACON or frame[0] == PROBE_RESPONSE)
