"""The messages that dronewatch publishes. Class names, field names and docstrings are part of the JSON schema."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

HEALTH_INTERVAL_S = 2.0  # between a node's health messages

Kind = Literal["aircraft", "controller"]
Level = Literal["possible", "confirmed"]
Sensor = Literal["rf", "acoustic"]
Origin = Literal["live", "replay", "simulated", "test"]
SourceState = Literal["starting", "running", "silent", "clipping", "overloaded", "absent", "ended", "failed"]
FrameKind = Literal["flight", "serial", "encrypted", "unknown"]
State = Literal["new", "update", "end"]
Timestamp = Annotated[
    datetime,
    PlainSerializer(lambda time: time.isoformat(timespec="milliseconds").replace("+00:00", "Z"), str, when_used="json"),
]


class _Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, serialize_by_alias=True, validate_by_name=True, json_schema_serialization_defaults_required=True
    )


class _Message(_Model):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    type: str

    @property
    def topic(self) -> str:
        return self.type


class RadioSignal(_Model):
    """A signal's frequency, bandwidth and SNR. `center_hz` is a baseband offset if the tuning is unknown."""

    center_hz: float
    bandwidth_hz: float
    snr_db: float | None  # null for a raw-slice classifier or a packet source, which measure no SNR
    channel: str | None = None
    rssi_dbm: float | None = None  # as an adapter or a capture file reports it


class Sound(_Model):
    """The classification and level of an audio signal."""

    label: str
    drone_score: float
    level_dbfs: float


class Identity(_Model):
    """The unauthenticated data that an aircraft broadcasts. A field that is not broadcast is null."""

    serial: str | None = None
    model: str | None = None
    device_type: int | None = None
    sequence: int | None = None
    latitude: float | None = None
    longitude: float | None = None
    altitude_m: float | None = None
    height_m: float | None = None
    speed_north_m_s: float | None = None
    speed_east_m_s: float | None = None
    speed_up_m_s: float | None = None
    yaw_deg: float | None = None
    motors_on: bool | None = None
    airborne: bool | None = None
    operator_latitude: float | None = None
    operator_longitude: float | None = None
    home_latitude: float | None = None
    home_longitude: float | None = None
    phone_time: Timestamp | None = None
    user_id: str | None = None
    protocol: str | None = None
    manufacturer: str | None = None
    operator_id: str | None = None
    registration: str | None = None  # an id that is not a serial number: a registration, a UUID or a session id
    description: str | None = None  # the operator's free text
    network_name: str | None = None  # the SSID
    aircraft_type: str | None = None
    category: str | None = None  # the regulatory category and class
    status: str | None = None  # "ground", "airborne", "emergency" or "failure"
    pressure_altitude_m: float | None = None
    height_reference: str | None = None  # "takeoff" or "ground"
    speed_m_s: float | None = None  # horizontal
    direction_deg: float | None = None  # of travel, clockwise from true north
    position_accuracy_m: float | None = None
    position_time_s: float | None = None  # after the start of the UTC hour
    operator_altitude_m: float | None = None


class Alert(_Message):
    """The start, an update or the end of an alert."""

    type: Literal["alert"] = "alert"
    state: State
    id: str
    node: str
    boot_id: str
    seq: int
    time: Timestamp
    expires: Timestamp
    origin: Origin
    source: str
    offset_s: float
    label: str
    kind: Kind
    level: Level
    confidence: float
    sensors: list[Sensor]
    reason: str
    rf: RadioSignal | None
    acoustic: Sound | None
    identity: Identity | None = None
    known: bool = False
    related: list[str] = []  # ids of a known aircraft's alert that could explain it, and of its other OcuSync link

    @property
    def topic(self) -> str:
        return f"alert.{self.state}"


class Burst(_Message):
    """One burst, or one fragment of a continuous signal. `offset_s` is its start time."""

    type: Literal["burst"] = "burst"
    source: str
    offset_s: float
    center_hz: float
    bandwidth_hz: float
    duration_s: float
    snr_db: float
    family: str


class Window(_Message):
    """One window of 1 s of audio. `offset_s` is its start time."""

    type: Literal["window"] = "window"
    source: str
    offset_s: float
    drone_score: float


class Frame(_Message):
    """One frame of a drone, with a valid checksum. `offset_s` is the start time of its burst."""

    type: Literal["frame"] = "frame"
    source: str
    offset_s: float
    center_hz: float
    snr_db: float | None
    kind: FrameKind
    identity: Identity | None
    block_hex: str
    protocol: str = "dji_droneid"
    transport: str | None = None  # "ble_legacy", "ble_extended", "wifi_beacon" or "wifi_nan"
    address: str | None = None  # of the transmitter


class Classified(_Message):
    """The classification of one slice of raw samples. `offset_s` is its start time."""

    type: Literal["slice"] = "slice"
    source: str
    offset_s: float
    label: str
    confidence: float


class SourceHealth(_Model):
    """One source's state, and its counts since the node started."""

    source: str
    sensor: Sensor
    state: SourceState
    error: str | None
    sample_rate: float | None
    offset_s: float | None
    samples_lost: int
    work_shed: int
    clipped_share: float
    noise_floor_dbfs: float | None
    buffer_fill: float
    counts: dict[str, int]


class OutputHealth(_Model):
    """One output's state. `error` is null while the output is operational."""

    output: str
    error: str | None
    queued: int
    counts: dict[str, int]


class Ignored(_Model):
    """The detections that one ignore rule has suppressed since the node started. `findings` is their count."""

    rule: str
    findings: int = 0
    active: bool = False
    last_label: str | None = None
    last_time: Timestamp | None = None


class Health(_Message):
    """The node's periodic status report."""

    type: Literal["health"] = "health"
    node: str
    boot_id: str
    seq: int
    time: Timestamp
    status: Literal["ok", "degraded"]
    latitude: float | None
    longitude: float | None
    sources: list[SourceHealth]
    outputs: list[OutputHealth]
    queued_steps: int
    counts: dict[str, int]
    active_alerts: list[str]
    ignored: list[Ignored]
    warnings: list[str] = []  # problems that belong to no source or output


Detail = Burst | Window | Frame | Classified
Message = Alert | Detail | Health
