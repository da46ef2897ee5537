"""The `soapy:` driver: HackRF, Pluto, Lime, USRP, bladeRF, Airspy and other receivers behind SoapySDR."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from dronewatch.config.inputs import RfConfig
from dronewatch.errors import DeviceError
from dronewatch.sources.base import DeviceInfo, DriverContext, SourceDriver, SourceSpec
from dronewatch.sources.receiver import RECEIVER_CONFIG_KEYS, create_receiver_spec, validate_tuning_ranges
from dronewatch.sources.rtl_common import validate_rtl_limits
from dronewatch.sources.soapy_profiles import (
    HACKRF_DEFAULT_GAINS_DB,
    HACKRF_GAIN_RANGE_DB,
    get_profile,
    split_hackrf_gain,
)
from dronewatch.sources.tuner import READ_TIMEOUT_S, QueueTraits, compute_read_size, create_timeout_error, validate_gain
from dronewatch.units import format_hz

_USAGE = "soapy:driver=NAME"
_DRIVER_ARGUMENT_PATTERN = re.compile(r"(?:^|,) *driver *=(?=.) *(?P<name>[^, ]*)")
# Only these are enumerated. Discovery by other drivers, such as Pluto's and UHD's, searches the network.
_USB_DRIVER_NAMES = ("hackrf", "rtlsdr", "airspy", "bladerf", "lime")
# The default gain, as a fraction of the range. A fixed gain keeps the noise floor constant.
_DEFAULT_GAIN_FRACTION = 0.6
# The setting's key in the modules for HackRF, for Airspy and RTL-SDR, for bladeRF, and for SDRplay.
_BIAS_TEE_KEYS = ("bias_tx", "biastee", "biastee_rx", "biasT_ctrl")
_READ_STREAM_TIMEOUT_US = 200_000

# Constants of the SoapySDR API, which is not imported until a device is opened.
_SOAPY_SDR_RX = 1
_SOAPY_SDR_TIMEOUT = -1
_SOAPY_SDR_CORRUPTION = -3
_SOAPY_SDR_OVERFLOW = -4
_CHANNEL_INDEX = 0
_RX_CHANNEL = (_SOAPY_SDR_RX, _CHANNEL_INDEX)


class SoapyDriver:
    """The first receive channel of the device that `soapy:driver=NAME,KEY=VALUE` names."""

    def __init__(self, config: RfConfig) -> None:
        self._config = config
        self._profile = get_profile(parse_driver_name(config))
        self._stream: Any = None
        self._bias_tee_key: str | None = None
        self._is_active = False
        # As in librtlsdr, a positive `ppm` is a fast crystal. Most modules ignore setFrequencyCorrection, and
        # setFrequency resets the correction of the RTL-SDR module.
        self._crystal_ratio = 1 + config.ppm / 1e6
        with _translate_errors():
            library = _load_library()
            arguments = {**self._profile.device_arguments, **library.KwargsFromString(config.target)}
            if not library.Device.enumerate(arguments):
                raise DeviceError(f"no such device; check the cable, and if necessary {self._profile.install_hint}")
            self._device = library.Device(arguments)
            try:
                self._configure_device()
                self._set_up_stream()
            except BaseException:
                self.close()
                raise

    def set_frequency(self, center_hz: float) -> float:
        with _translate_errors():
            reported_hz = self._tune_device(center_hz / self._crystal_ratio)
            if not self._is_active:
                self._activate_stream()
        return float(round(reported_hz * self._crystal_ratio))

    def fetch_samples(self) -> np.ndarray | None:
        buffer = self._buffer
        deadline_s = time.monotonic() + READ_TIMEOUT_S
        while time.monotonic() < deadline_s:
            with _translate_errors():
                result = self._device.readStream(self._stream, [buffer], len(buffer), timeoutUs=_READ_STREAM_TIMEOUT_US)
            count_or_error = result.ret
            if count_or_error > 0:
                samples = buffer[:count_or_error]
                return np.left_shift(samples, self._shift_bits, out=samples) if self._shift_bits else samples
            if count_or_error in (_SOAPY_SDR_OVERFLOW, _SOAPY_SDR_CORRUPTION):
                return None
            if count_or_error not in (0, _SOAPY_SDR_TIMEOUT):
                raise DeviceError(f"the stream failed: {_load_library().errToStr(count_or_error)}")
        raise create_timeout_error()

    def close(self) -> None:
        """Run every step, even if an earlier one fails because the device has been unplugged."""
        with suppress(RuntimeError):
            self._write_bias_tee(False)
        if self._is_active:
            with suppress(RuntimeError):
                self._device.deactivateStream(self._stream)
        if self._stream is not None:
            with suppress(RuntimeError):
                self._device.closeStream(self._stream)
        with suppress(RuntimeError):
            self._device.close()

    def _tune_device(self, center_hz: float) -> float:
        self._device.setFrequency(*_RX_CHANNEL, center_hz)
        return float(self._device.getFrequency(*_RX_CHANNEL))

    def _activate_stream(self) -> None:
        status = self._device.activateStream(self._stream)
        if status < 0:
            raise DeviceError(f"the stream does not start: {_load_library().errToStr(status)}")
        self._is_active = True
        self._write_bias_tee(bool(self._config.bias_tee))

    def _write_bias_tee(self, is_enabled: bool) -> None:
        if self._bias_tee_key:
            self._device.writeSetting(self._bias_tee_key, "true" if is_enabled else "false")

    def _configure_device(self) -> None:
        device = self._device
        config = self._config
        device.setSampleRate(*_RX_CHANNEL, self._choose_sample_rate())
        self.sample_rate = float(device.getSampleRate(*_RX_CHANNEL))
        if config.bandwidth or device.getBandwidthRange(*_RX_CHANNEL):  # some drivers keep the last rate's filter
            device.setBandwidth(*_RX_CHANNEL, config.bandwidth or self.sample_rate)
        if config.antenna:
            device.setAntenna(*_RX_CHANNEL, _match_name("antenna", config.antenna, device.listAntennas(*_RX_CHANNEL)))
        self._set_gain(config.gain)
        if config.bias_tee is not None:
            setting_keys = (setting.key for setting in device.getSettingInfo())
            self._bias_tee_key = next((key for key in setting_keys if key in _BIAS_TEE_KEYS), None)
            if config.bias_tee and self._bias_tee_key is None:
                raise DeviceError("bias_tee = true, but the device or the SoapySDR module has no bias tee")
        self.range_hz = self._find_frequency_range()

    def _choose_sample_rate(self) -> float:
        requested_rate = self._config.sample_rate
        rates = sorted(rate_range.maximum() for rate_range in self._device.getSampleRateRange(*_RX_CHANNEL))
        if not requested_rate:
            return float(min(self._profile.max_default_rate, max(rates, default=math.inf)))
        if self._profile.requires_listed_rate and requested_rate not in rates:
            supported = ", ".join(format_hz(rate, unit="S/s") for rate in rates)
            raise DeviceError(
                f"sample_rate = {format_hz(requested_rate, unit='S/s')} is not one of the device's rates: {supported}"
            )
        return float(requested_rate)

    def _find_frequency_range(self) -> tuple[float, float]:
        ranges = self._device.getFrequencyRange(*_RX_CHANNEL)
        low_hz = min((frequency_range.minimum() for frequency_range in ranges), default=0.0)
        high_hz = max((frequency_range.maximum() for frequency_range in ranges), default=math.inf)
        if self._profile.fallback_range_hz and abs(self._tune_device(high_hz) - high_hz) > self.sample_rate:
            return self._profile.fallback_range_hz
        return low_hz, high_hz

    def _set_up_stream(self) -> None:
        from dronewatch.dsp.sample_formats import FORMATS  # loads numba; see `registry`

        device = self._device
        profile = self._profile
        supported_formats = [name.lower() for name in device.getStreamFormats(*_RX_CHANNEL)]
        if profile.native_format in supported_formats:
            sample_format = profile.native_format
            self._shift_bits = profile.shift_bits
        else:
            sample_format = next((name for name in FORMATS if name in supported_formats), "cf32")
            self._shift_bits = 0
        self.dtype = FORMATS[sample_format]
        arguments = profile.build_stream_arguments(self.sample_rate)
        self._stream = device.setupStream(_SOAPY_SDR_RX, sample_format.upper(), [_CHANNEL_INDEX], arguments)
        mtu = int(device.getStreamMTU(self._stream))
        # A partly read buffer survives an Airspy's flush, and corrupts the order of a HackRF's queue.
        read_size = max(mtu, compute_read_size(self.sample_rate, is_sweeping=bool(self._config.bands)))
        self._buffer = np.zeros((read_size, 2), self.dtype)
        self.retune_latency_s = profile.latency_buffers * mtu / self.sample_rate
        self.queue_traits = QueueTraits(
            remote_capacity_s=profile.remote_buffers * mtu / self.sample_rate,
            is_flushed_by_retune=profile.is_flushed_by_retune,
            repeat_window=profile.repeat_window,
        )

    def _set_gain(self, gain: float | str | dict[str, float] | None) -> None:
        device = self._device
        if device.hasGainMode(*_RX_CHANNEL):
            device.setGainMode(*_RX_CHANNEL, gain == "auto")
        elif gain == "auto":
            raise DeviceError('gain = "auto", but the device has no automatic gain; give gain in dB')
        if isinstance(gain, dict):
            for name, gain_db in gain.items():
                self._set_gain_element(gain_db, _match_name("gain", name, device.listGains(*_RX_CHANNEL)))
        elif gain is None:
            gain_range = device.getGainRange(*_RX_CHANNEL)
            span_db = gain_range.maximum() - gain_range.minimum()
            device.setGain(*_RX_CHANNEL, gain_range.minimum() + _DEFAULT_GAIN_FRACTION * span_db)
        elif isinstance(gain, float):
            self._set_gain_element(gain)

    def _set_gain_element(self, gain_db: float, *element: str) -> None:
        """Set the named `element`, or the overall gain if there is none."""
        gain_range = self._device.getGainRange(*_RX_CHANNEL, *element)
        if gain_range.minimum() < gain_range.maximum():  # a module reports an unknown range as 0 to 0
            validate_gain(" ".join(("gain", *element)), gain_db, (gain_range.minimum(), gain_range.maximum()))
        self._device.setGain(*_RX_CHANNEL, *element, gain_db)


class HackRfDriver(SoapyDriver):
    """Works around the defects of SoapyHackRF 0.3."""

    def _configure_device(self) -> None:
        # The module's error messages pass an integer to %f, so formatting one is a segmentation fault.
        # The log level is global to the process.
        library = _load_library()
        library.setLogLevel(library.SOAPY_SDR_CRITICAL)
        self._hardware_key = self._device.getHardwareKey()
        super()._configure_device()

    def _tune_device(self, center_hz: float) -> float:
        """The module ignores a failed retune, and reports the requested frequency.

        Sending the request twice covers a single failure. Reading the board's ID detects a persistent one.
        """
        self._device.setFrequency(*_RX_CHANNEL, center_hz)
        reported_hz = super()._tune_device(center_hz)
        if self._device.getHardwareKey() != self._hardware_key:
            raise DeviceError(f"tuning to {format_hz(center_hz)} failed: USB control transfers are not answered")
        return reported_hz

    def _activate_stream(self) -> None:
        super()._activate_stream()
        self._set_gain(self._config.gain)  # the module writes AMP only while it is streaming

    def _set_gain(self, gain: float | str | dict[str, float] | None) -> None:
        if isinstance(gain, float):
            validate_gain("gain", gain, HACKRF_GAIN_RANGE_DB)
            gain = split_hackrf_gain(gain)
        if not isinstance(gain, str):
            gain = HACKRF_DEFAULT_GAINS_DB | {name.upper(): gain_db for name, gain_db in (gain or {}).items()}
        super()._set_gain(gain)


@cache
def _load_library() -> Any:
    try:
        import SoapySDR
    except ImportError:
        raise DeviceError(
            "SoapySDR is not installed; run `apt install python3-soapysdr`, and create the environment "
            "with `/usr/bin/python3 -m venv --system-site-packages`"
        ) from None
    # Drivers report each retune and overflow, and would fill the journal.
    SoapySDR.setLogLevel(SoapySDR.SOAPY_SDR_WARNING)
    return SoapySDR


def _match_name(setting: str, name: str, available_names: tuple[str, ...]) -> str:
    """Return the one of `available_names` that equals `name`, ignoring case."""
    for available_name in available_names:
        if available_name.lower() == name.lower():
            return available_name
    raise DeviceError(f"the device has no {setting} called '{name}'; available: {', '.join(available_names) or 'none'}")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # the bindings convert C++ exceptions to these
        raise DeviceError(str(error)) from None


def parse_driver_name(config: RfConfig) -> str:
    """Return the NAME in `soapy:driver=NAME`, or raise ValueError."""
    match = _DRIVER_ARGUMENT_PATTERN.search(config.target)
    if match is None:
        raise ValueError(f"source '{config.source}' is not supported; write {_USAGE}")
    return match["name"]


def _validate_config(config: RfConfig) -> None:
    driver_name = parse_driver_name(config)
    validate_tuning_ranges(config)
    if driver_name == "rtlsdr":
        validate_rtl_limits(config)


def _create_spec(config: RfConfig, context: DriverContext) -> SourceSpec:
    driver_name = parse_driver_name(config)
    profile = get_profile(driver_name)
    return create_receiver_spec(
        config,
        context,
        HackRfDriver if driver_name == "hackrf" else SoapyDriver,
        default_sample_rate=profile.max_default_rate,
        fast_retune_span_hz=profile.fast_retune_span_hz,
    )


def _list_devices() -> list[DeviceInfo]:
    devices = []
    with _translate_errors():
        for driver_name in _USB_DRIVER_NAMES:
            for arguments in map(dict, _load_library().Device.enumerate({"driver": driver_name})):
                source = f"soapy:driver={arguments['driver']}"
                if "serial" in arguments:
                    source += f",serial={arguments['serial']}"
                devices.append(DeviceInfo(source, arguments.get("label", "")))
    return devices


DRIVER = SourceDriver(
    sensors={"rf"},
    usage=_USAGE,
    create_spec=_create_spec,
    config_keys=RECEIVER_CONFIG_KEYS | {"bandwidth", "antenna"},
    validate_config=_validate_config,
    is_exclusive=True,
    device_name="SoapySDR receiver on USB",
    list_devices=_list_devices,
)
