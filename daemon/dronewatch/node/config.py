"""The root of the daemon's configuration file."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from dronewatch.config.ignore import IgnoreRule
from dronewatch.config.inputs import AudioConfig, PacketsConfig, RfConfig, SourceConfig
from dronewatch.config.outputs import ZmqConfig
from dronewatch.outputs.config import OutputsConfig
from dronewatch.sources.base import SourceKind
from dronewatch.sources.registry import get_driver, validate_source_config

_MAX_RECEIVERS = 64

_SourceConfig = TypeVar("_SourceConfig", RfConfig, AudioConfig, PacketsConfig)


def _validate_source_table(kind: SourceKind, config: _SourceConfig) -> _SourceConfig:
    validate_source_config(config, kind)
    return config


_RfTable = Annotated[RfConfig, AfterValidator(partial(_validate_source_table, "rf"))]
_AudioTable = Annotated[AudioConfig, AfterValidator(partial(_validate_source_table, "acoustic"))]
_PacketsTable = Annotated[PacketsConfig, AfterValidator(partial(_validate_source_table, "packets"))]


class ReplayConfig(OutputsConfig):
    """Every table of a node, of which none is required."""

    rf: list[_RfTable] = Field(default_factory=list, max_length=_MAX_RECEIVERS)
    audio: _AudioTable | None = None
    packets: list[_PacketsTable] = Field(default_factory=list, max_length=_MAX_RECEIVERS)
    zmq: ZmqConfig = ZmqConfig()
    ignore: list[IgnoreRule] = Field(default_factory=list)


class Config(ReplayConfig):
    @property
    def source_configs(self) -> list[SourceConfig]:
        """Every `[[rf]]` table, then the `[audio]` table, and then every `[[packets]]` table."""
        return [*self.rf, *([self.audio] if self.audio else []), *self.packets]

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if not self.source_configs:
            raise ValueError("there is no source; add an [[rf]], an [audio] or a [[packets]] table")
        if device := _find_repeated_device(self.rf):
            raise ValueError(
                f"two [[rf]] tables name one device, '{device}'; list several bands in one table, "
                "or distinguish two devices by serial="
            )
        if device := _find_repeated_device(self.packets):
            raise ValueError(f"two [[packets]] tables name one device, '{device}'; remove one of them")
        return self


def _find_repeated_device(configs: Sequence[SourceConfig]) -> str | None:
    devices = [config.source for config in configs if get_driver(config.scheme).is_exclusive]
    return next((device for device in devices if devices.count(device) > 1), None)
