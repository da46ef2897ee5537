"""The interfaces of a source and of its driver."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from dronewatch.messages import Origin, Sensor
from dronewatch.results import Packet

MIN_SAMPLE_RATE = 8e3
MAX_SAMPLE_RATE = 250e6
BATCH_INTERVAL_S = 0.1  # the longest time between two batches of a live packet source

# What a source delivers: the samples of a sensor, or packets. The public `sensor` of packets is "rf".
SourceKind = Literal["rf", "acoustic", "packets"]


@dataclass(frozen=True, eq=False)
class CaptureSegment:
    """A run of contiguous samples at one tuning. A gap or a retune starts a new segment."""

    start_s: float  # source time of the first sample
    center_hz: float | None  # None if a recording does not state it


class SampleBlock(NamedTuple):
    """Samples, shape (n, channels), that continue the previous block if both have the same `segment` object."""

    samples: np.ndarray
    segment: CaptureSegment


class Source(Protocol):
    """A stream of sample blocks: IQ in one of the `dsp.sample_formats.FORMATS`, or audio as float32."""

    name: str
    sensor: Sensor
    channel_count: int  # 2 for IQ
    sample_rate: float
    dtype: np.dtype
    tunings_hz: Sequence[float]  # every centre frequency that it is known to use
    counts: Counter[str]  # its keys in the health counts

    def read_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        """Yield blocks of about `block_size` samples, each valid until the next is requested.

        Closing the iterator closes the device.
        """
        ...

    def close(self) -> None:
        """Release the device. It is idempotent, and valid before the first read."""
        ...


class PacketBatch(NamedTuple):
    """The packets that were received after the previous batch, in order. There may be none."""

    packets: Sequence[Packet]
    end_s: float  # source time, from 0; it never decreases, and no packet's `offset_s` exceeds it
    is_silent: bool = False  # the source has concluded that it cannot receive, so its health state is `silent`


class PacketSource(ABC):
    """A stream of frames that an adapter has demodulated, or that a capture file holds."""

    sensor: Sensor = "rf"

    def __init__(self, name: str, link_types: Collection[str], tunings_hz: Sequence[float] = ()) -> None:
        self.name = name
        self.link_types = link_types  # of its packets
        self.tunings_hz = tunings_hz  # the centre of every Wi-Fi channel that it is known to use
        self.counts: Counter[str] = Counter()  # its keys in the health counts
        self.warnings: Sequence[str] = ()  # its current limitations, for health and the log; replace the list whole

    @abstractmethod
    def read_batches(self) -> Iterator[PacketBatch]:
        """Yield a batch, empty if necessary, at least every `BATCH_INTERVAL_S` of real time."""

    @abstractmethod
    def close(self) -> None:
        """Release the device. It is idempotent, and valid before the first read."""


@dataclass(frozen=True)
class SourceSpec:
    """What is known about a configured source before it is opened."""

    name: str
    sensor: Sensor
    origin: Origin
    sample_rate: float  # the expected rate; a device may choose another. It is 0 for packets
    open_source: Callable[[], Source | PacketSource]
    is_device: bool = False  # a device is reopened whenever it fails; any other source is read once, in real time
    dtype: np.dtype | None = None  # of IQ, if it is known
    config: object = None  # its configuration table, which a reload compares
    error: str | None = None  # why it cannot be opened, if that is already known
    description: str = ""  # the format that was inferred from a file's name and header
    warnings: Sequence[str] = ()
    is_packet_source: bool = False

    @property
    def kind(self) -> SourceKind:
        return "packets" if self.is_packet_source else self.sensor


class DwellRequirement(NamedTuple):
    """The shortest time that a sweep must spend at each tuning whose part of the swept band overlaps `band`."""

    band: tuple[float, float]  # in Hz
    min_dwell_s: float
    # If set, `band` is a channel, and the requirement applies to one tuning that holds all of it. A sweep that includes
    # the channel and has no such tuning gets another step, if its sample rate is sufficient.
    needs_whole_band: bool = False


class DriverContext(NamedTuple):
    config_directory: Path  # the base of relative paths
    dwell_requirements: Sequence[DwellRequirement] = ()
    keeps_real_samples: bool = False  # real-valued recordings are read as stored, not converted to IQ


class DeviceInfo(NamedTuple):
    source: str  # the value of `source` that selects the device
    description: str


@dataclass(frozen=True)
class SourceDriver:
    """The declarations of one URI scheme. A driver is one module that exports `DRIVER`, and one line in `registry.py`.

    The callables take an `RfConfig`, an `AudioConfig` or a `PacketsConfig`, according to `sensors`.
    """

    sensors: Collection[SourceKind]
    usage: str  # example values of `source`, for error messages
    create_spec: Callable[[Any, DriverContext], SourceSpec]  # opens no device
    config_keys: Collection[str] = ()  # the keys that apply, besides `source`, `sample_rate` and `center_freq`
    validate_config: Callable[[Any], None] | None = None  # raises ValueError; does no I/O
    is_exclusive: bool = False  # two tables must not name the same source
    device_name: str = ""  # the kind of device that `list_devices` finds
    list_devices: Callable[[], Sequence[DeviceInfo]] | None = None
    required_packages: Collection[str] = ()  # imported by `create_spec`, so `dronewatch run` must not block them


def get_source_kind(source: Source | PacketSource) -> SourceKind:
    return "packets" if isinstance(source, PacketSource) else source.sensor
