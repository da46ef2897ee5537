"""A receive-only packet socket that delivers the management frames of a radiotap interface."""

import ctypes
import socket
import struct
from contextlib import suppress

_ETH_P_ALL = 3
_SOL_PACKET = 263
_PACKET_STATISTICS = 6
_SO_ATTACH_FILTER = 26
_SO_RCVBUFFORCE = 33
_STATISTICS = struct.Struct("II")  # frames accepted by the filter, and those of them that were dropped
_FILTER_INSTRUCTION = struct.Struct("HBBI")  # opcode, jump if true, jump if false, operand
_RECEIVE_BUFFER_BYTES = 2**21  # about 2,000 frames
_MAX_FRAME_BYTES = 4096  # a management frame's body has at most 2,304 bytes
_MAX_FRAMES_PER_READ = 4096

# Classic BPF. Data and control frames stay in the kernel. A frame that ends within its radiotap header is accepted,
# so that it is counted as malformed.
_MANAGEMENT_FRAME_FILTER = (
    (0x30, 0, 0, 3),  # A = frame[3]
    (0x64, 0, 0, 8),  # A <<= 8
    (0x07, 0, 0, 0),  # X = A
    (0x30, 0, 0, 2),  # A = frame[2]
    (0x4C, 0, 0, 0),  # A |= X
    (0x07, 0, 0, 0),  # X = A, the little-endian length of the radiotap header
    (0x80, 0, 0, 0),  # A = len(frame)
    (0x2D, 0, 2, 0),  # if not A > X: accept
    (0x50, 0, 0, 0),  # A = frame[X], the first byte of the frame control field
    (0x45, 1, 0, 0x0C),  # if A & 0x0C, the frame type: reject
    (0x06, 0, 0, _MAX_FRAME_BYTES),  # accept
    (0x06, 0, 0, 0),  # reject
)


class MonitorSocket:
    """Creating it needs CAP_NET_RAW. It receives nothing until `bind_interface`. Failures raise OSError."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)

    def bind_interface(self, name: str) -> None:
        instructions = b"".join(_FILTER_INSTRUCTION.pack(*instruction) for instruction in _MANAGEMENT_FRAME_FILTER)
        program = ctypes.create_string_buffer(instructions)
        program_header = struct.pack("HP", len(_MANAGEMENT_FRAME_FILTER), ctypes.addressof(program))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program_header)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        with suppress(PermissionError):  # only with CAP_NET_ADMIN can the size exceed net.core.rmem_max
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _RECEIVE_BUFFER_BYTES)
        self._socket.bind((name, _ETH_P_ALL))

    def read_frames(self) -> list[bytes]:
        """Return the queued frames, each with its radiotap header. The errno is ENETDOWN if the interface is lost."""
        frames: list[bytes] = []
        with suppress(BlockingIOError):
            while len(frames) < _MAX_FRAMES_PER_READ:
                frames.append(self._socket.recv(_MAX_FRAME_BYTES))
        return frames

    def read_drop_count(self) -> int:
        """Return the number of frames that the kernel has dropped from the full queue since the previous call."""
        statistics = self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, _STATISTICS.size)
        return int(_STATISTICS.unpack(statistics)[1])

    def close(self) -> None:
        self._socket.close()
