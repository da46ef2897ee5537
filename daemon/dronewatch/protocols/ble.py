"""The Bluetooth LE advertising link layer: channels, the access address and the CRC."""

from dronewatch.messages import RadioSignal

# The payload of a packet with this link type is a dewhitened advertising PDU, without the access address or the CRC.
LINK_TYPE = "ble"
ADVERTISING_ACCESS_ADDRESS = 0x8E89BED6
CRC_SIZE = 3
ADDRESS_SIZE = 6
# The PDU types that have advertising data. The legacy ones are ADV_IND, ADV_NONCONN_IND, SCAN_RSP and ADV_SCAN_IND.
LEGACY_PDU_TYPES = (0, 2, 4, 6)
EXTENDED_PDU_TYPE = 7
CHANNEL_WIDTH_HZ = 1e6
# The centre frequencies by channel index. Indices 37 to 39 are the primary advertising channels.
CHANNEL_CENTERS_HZ = (
    *((2404 + 2 * index) * 1e6 for index in range(11)),
    *((2406 + 2 * index) * 1e6 for index in range(11, 37)),
    2402e6,
    2426e6,
    2480e6,
)

_CRC_PRESET = 0xAAAAAA
_REFLECTED_CRC_POLYNOMIAL = 0xDA6000


def _compute_crc_table_entry(register: int) -> int:
    for _ in range(8):
        register = (register >> 1) ^ (_REFLECTED_CRC_POLYNOMIAL if register & 1 else 0)
    return register


_CRC_TABLE = tuple(_compute_crc_table_entry(value) for value in range(256))


def compute_crc(pdu: bytes) -> bytes:
    """Return the CRC-24 of an advertising PDU, in the order of transmission."""
    register = _CRC_PRESET
    for value in pdu:
        register = (register >> 8) ^ _CRC_TABLE[(register ^ value) & 0xFF]
    return register.to_bytes(CRC_SIZE, "little")


def create_signal(
    channel_index: int | None, *, snr_db: float | None = None, rssi_dbm: float | None = None
) -> RadioSignal:
    """Return the signal of a packet. An adapter reports no channel, so its signal spans all of them."""
    if channel_index is None:
        low_hz, high_hz = min(CHANNEL_CENTERS_HZ), max(CHANNEL_CENTERS_HZ)
        width_hz = high_hz - low_hz + CHANNEL_WIDTH_HZ
        return RadioSignal(center_hz=(low_hz + high_hz) / 2, bandwidth_hz=width_hz, snr_db=snr_db, rssi_dbm=rssi_dbm)
    return RadioSignal(
        center_hz=CHANNEL_CENTERS_HZ[channel_index],
        bandwidth_hz=CHANNEL_WIDTH_HZ,
        snr_db=snr_db,
        rssi_dbm=rssi_dbm,
        channel=f"BLE {channel_index}",
    )
