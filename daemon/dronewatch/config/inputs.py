"""The `[[rf]]`, `[audio]` and `[[packets]]` tables. The rules that depend on the scheme are in the source drivers."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt, model_validator

from dronewatch.config.fields import Band, ConfigModel, Hertz, ensure_list
from dronewatch.protocols import ieee80211

SampleFormat = Literal["cu8", "cs8", "cs16", "cf32"]


def _parse_gain(value: object) -> object:
    """Return a total gain in dB, "auto", or a gain in dB for each named stage."""
    if isinstance(value, dict):
        return {stage: _parse_decibels(stage_gain) for stage, stage_gain in value.items()}
    return "auto" if str(value).lower() == "auto" else _parse_decibels(value)


def _parse_decibels(value: object) -> float:
    text = str(value).lower().removesuffix("db").strip()
    if not re.fullmatch(r"-?\d{1,3}(\.\d*)?", text):
        raise ValueError(f"'{value}' is not a gain; write 30, \"auto\" or {{LNA = 24, VGA = 20}}")
    return float(text)


def _validate_wifi_channels(channels: tuple[int, ...]) -> tuple[int, ...]:
    for index, channel in enumerate(channels):
        if channel not in ieee80211.CHANNEL_CENTERS_HZ:
            raise ValueError(f"{channel} is not a 20 MHz Wi-Fi channel; write 1 to 14, or 36, 40 and so on to 177")
        if channel in channels[:index]:
            raise ValueError(f"channel {channel} is listed twice")
    return channels


class _SourceConfig(ConfigModel):
    source: str  # SCHEME:TARGET

    @property
    def scheme(self) -> str:
        """The part of `source` before the first colon, which selects the driver."""
        return self.source.partition(":")[0]

    @property
    def target(self) -> str:
        """The part of `source` after the first colon, which the driver interprets."""
        return self.source.partition(":")[2]


class RfConfig(_SourceConfig):
    sample_rate: Hertz | None = None
    center_freq: Hertz | None = None
    format: SampleFormat | None = None
    loop: bool = False
    bands: Annotated[tuple[Band, ...], BeforeValidator(ensure_list)] = ()
    settle_ms: Annotated[float, Field(ge=0, le=1000)] = 5.0
    gain: Annotated[float | Literal["auto"] | dict[str, float], BeforeValidator(_parse_gain)] | None = None
    antenna: str | None = None
    bandwidth: Hertz | None = None
    ppm: Annotated[float, Field(ge=-1000, le=1000)] = 0.0  # positive for a crystal that runs fast
    bias_tee: bool | None = None  # None keeps the device's state, which is off unless another program enabled it

    @property
    def tuning_ranges(self) -> tuple[tuple[float, float], ...]:
        """The frequency ranges to sweep, in Hz. A fixed tuning is one range of zero width."""
        return self.bands if self.center_freq is None else ((self.center_freq, self.center_freq),)

    @model_validator(mode="after")
    def _validate_tuning(self) -> Self:
        if self.bands and self.center_freq is not None:
            raise ValueError("give either bands or center_freq")
        return self


class AudioConfig(_SourceConfig):
    loop: bool = False


class PacketsConfig(_SourceConfig):
    loop: bool = False
    # Wi-Fi channel numbers. If the key is absent, the driver chooses them; if the list is empty, it does not tune.
    channels: Annotated[
        tuple[StrictInt, ...], BeforeValidator(ensure_list), AfterValidator(_validate_wifi_channels)
    ] = ()


SourceConfig = RfConfig | AudioConfig | PacketsConfig
