"""The `wifi:` driver: a Wi-Fi adapter in passive monitor mode, with channel hopping."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

from dronewatch.config.inputs import PacketsConfig
from dronewatch.protocols import ieee80211
from dronewatch.sources.adapters import wifi_interface
from dronewatch.sources.adapters.channel_hopper import DEFAULT_CHANNELS, ChannelHopper
from dronewatch.sources.adapters.common import POLL_INTERVAL_S, create_adapter_spec
from dronewatch.sources.adapters.monitor_socket import MonitorSocket
from dronewatch.sources.base import DeviceInfo, DriverContext, PacketBatch, PacketSource, SourceDriver, SourceSpec
from dronewatch.sources.packets.wifi_frames import WifiConverter

# The kernel's limit is 15 bytes. A leading hyphen would make the name an option of the commands in error messages.
_NAME_PATTERN = re.compile(r"\w[\w.-]{0,14}", re.ASCII)
# A source without any frame for this long is `silent`. It is four cycles, and an access point sends ten beacons a
# second, so it separates a faulty adapter from any site with a network in range.
_SILENCE_TIMEOUT_S = 60.0


class WifiSource(PacketSource):
    def __init__(self, config: PacketsConfig) -> None:
        super().__init__(config.source, {ieee80211.LINK_TYPE})
        self._interface_name = config.target
        has_channels = "channels" in config.model_fields_set
        # The channels whose refusal is a warning. Most adapters and regulatory domains lack some default channel.
        self._required_channels = config.channels if has_channels else ieee80211.REMOTE_ID_CHANNELS
        with wifi_interface.translate_errors(config.target), ExitStack() as stack:
            # The socket is created first, so that a process without the capability changes nothing.
            self._socket = stack.enter_context(closing(MonitorSocket()))
            wifi_interface.enter_monitor_mode(config.target)
            self._socket.bind_interface(config.target)
            stack.pop_all()
        channels = config.channels if has_channels else DEFAULT_CHANNELS
        self._hopper = ChannelHopper(channels, partial(wifi_interface.set_frequency, config.target))
        self._update_tuning_status()

    def read_batches(self) -> Iterator[PacketBatch]:
        converter = WifiConverter(self.counts)
        self._hopper.start()
        start_s = time.monotonic()
        last_frame_s = 0.0
        while True:
            time.sleep(POLL_INTERVAL_S)
            with wifi_interface.translate_errors(self._interface_name):
                frames = self._socket.read_frames()
                self.counts["packets_lost"] += self._socket.read_drop_count()
            end_s = time.monotonic() - start_s
            unix_time_s = time.time()
            converter.center_hz = self._hopper.center_hz
            packets = [
                packet for frame in frames for packet in converter.convert_radiotap_frame(frame, end_s, unix_time_s)
            ]
            last_frame_s = end_s if frames else last_frame_s
            self._update_tuning_status()
            yield PacketBatch(packets, end_s, is_silent=end_s - last_frame_s > _SILENCE_TIMEOUT_S)

    def close(self) -> None:
        """The interface stays in monitor mode: in managed mode it could transmit."""
        self._hopper.stop()
        self._socket.close()

    def _update_tuning_status(self) -> None:
        channels = self._hopper.accepted_channels
        self.counts["retunes"] = self._hopper.retune_count
        self.tunings_hz = [ieee80211.CHANNEL_CENTERS_HZ[channel] for channel in channels]
        refused_channels = [channel for channel in self._required_channels if channel not in channels]
        self.description = f"monitor mode on {_format_channels(channels) if channels else 'its current channel'}"
        if refused_channels and not channels:
            cause = self._hopper.failure_cause
            self.warnings = [f"the interface cannot be tuned ({cause}), so it receives only its current channel"]
        elif refused_channels:
            remedy = "list the channels that it supports in `channels`, or check `iw reg get`"
            self.warnings = [f"the adapter refuses {_format_channels(refused_channels)}; {remedy}"]
        else:
            self.warnings = []


def _format_channels(channels: Sequence[int]) -> str:
    return f"{'channel' if len(channels) == 1 else 'channels'} {', '.join(map(str, channels))}"


def _validate_config(config: PacketsConfig) -> None:
    if not _NAME_PATTERN.fullmatch(config.target):
        raise ValueError(f"'{config.target}' is not the name of a network interface; write wifi:wlan1")


def _create_spec(config: PacketsConfig, context: DriverContext) -> SourceSpec:
    return create_adapter_spec(config, partial(WifiSource, config))


def _list_devices() -> list[DeviceInfo]:
    return [DeviceInfo(f"wifi:{name}", description) for name, description in wifi_interface.list_interfaces()]


DRIVER = SourceDriver(
    sensors={"packets"},
    usage="wifi:wlan1",
    create_spec=_create_spec,
    config_keys={"channels"},
    validate_config=_validate_config,
    is_exclusive=True,
    device_name="Wi-Fi adapter",
    list_devices=_list_devices,
)
