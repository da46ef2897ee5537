"""The constants of ASTM F3411 and EN 4709-002 broadcasts. On every transport, a counter byte precedes the messages."""

MESSAGE_SIZE = 25
# The message types, in the high nibble of a message's first byte. The low nibble is the protocol version.
BASIC_ID = 0
LOCATION = 1
AUTHENTICATION = 2
SELF_ID = 3
SYSTEM = 4
OPERATOR_ID = 5
PACK = 15
MAX_PACK_MESSAGE_COUNT = 9
UNITS_PER_DEGREE = 1e7
DATE_EPOCH_UNIX_S = 1_546_300_800  # 2019-01-01 UTC

# The start of an advertising data structure, after its length: service data, UUID 0xFFFA, application code 0x0D.
BLE_SERVICE_DATA_PREFIX = bytes.fromhex("16faff0d")
# The start of the value of a beacon's vendor element: an OUI and a type.
VENDOR_ELEMENT_PREFIX = bytes.fromhex("fa0bbc0d")
# The start of the body of a NAN service discovery frame: a public action of the Wi-Fi Alliance's OUI.
NAN_ACTION_PREFIX = bytes.fromhex("0409506f9a13")
NAN_SERVICE_ID = bytes.fromhex("8869199d9209")
NAN_SERVICE_DESCRIPTOR_ATTRIBUTE = 3
NAN_HAS_SERVICE_INFO = 0x10  # a bit of the descriptor's control byte
