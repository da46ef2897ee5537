"""Aircraft that broadcast Remote ID on each transport, and a drone with its own Wi-Fi network."""

from collections.abc import Sequence

import numpy as np

from dronewatch.dsp.arrays import Float64
from dronewatch.protocols import ble, ieee80211
from dronewatch.sim import aircraft
from dronewatch.sim import remote_id_frames as frames
from dronewatch.sim.ble import create_ble_waveform
from dronewatch.sim.remote_id_frames import AircraftState
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext, TransmitterFactory
from dronewatch.sim.waveform import Rng, Waveform
from dronewatch.sim.wifi_dsss import create_dsss_frame_waveform
from dronewatch.sim.wifi_ofdm import create_ofdm_frame_waveform

_REMOTE_ID_LABEL = "remote_id"
_AIR_3_SERIAL_PREFIX = "1581F6N8"
_MODULE_SERIAL_PREFIX = "1596F350"
_DJI_ADDRESS_PREFIX = "60:60:1f"
_LOCAL_ADDRESS_PREFIX = "c2:00:00"  # locally administered in 802.11, and random and static in Bluetooth LE
_CHANNEL_6_HZ = ieee80211.CHANNEL_CENTERS_HZ[6]
_DJI_BEACON_INTERVALS_S = (0.21, 0.24)
_ACCESS_POINT_BEACON_INTERVAL_S = 0.1024
_LOCATION_INTERVAL_S = 1.0
_PRIMARY_CHANNEL_INDICES = (37, 38, 39)
_DATA_CHANNEL_COUNT = 37
_MAX_ADVERTISING_DELAY_S = 10e-3
_LEGACY_PACKET_SPACING_S = 0.7e-3
_CODED_POINTER_SPACING_S = 1.5e-3
_AUX_DELAY_S = 6e-3  # from the first pointer of an advertising event


def create_dji_beacon_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A DJI Air 3, whose beacons are OFDM at 6 Mb/s on channel 6."""
    rng = context.rng
    starts_s = context.draw_periodic_times(rng.uniform(*_DJI_BEACON_INTERVALS_S))
    address = _draw_address(rng, _DJI_ADDRESS_PREFIX)
    waveforms = [
        create_ofdm_frame_waveform(frames.create_dji_beacon(state, address=address, counter=index % 256), rate_mbps=6)
        for index, state in enumerate(_draw_states(rng, starts_s, _AIR_3_SERIAL_PREFIX))
    ]
    return [_create_transmitter(context, waveforms, starts_s, [_CHANNEL_6_HZ], snr_db)]


def create_module_beacon_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """An add-on module whose beacons are DSSS at 1 Mb/s on channel 6."""
    starts_s = context.draw_periodic_times(_ACCESS_POINT_BEACON_INTERVAL_S)
    address = _draw_address(context.rng, _LOCAL_ADDRESS_PREFIX)
    waveforms = []
    for index, pack in enumerate(_draw_module_packs(context.rng, starts_s)):
        element = frames.create_remote_id_element(pack, counter=index % 256)
        waveforms.append(create_dsss_frame_waveform(frames.create_beacon("RID", address, elements=element)))
    return [_create_transmitter(context, waveforms, starts_s, [_CHANNEL_6_HZ], snr_db)]


def create_nan_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """An add-on module whose Wi-Fi NAN frames are DSSS at 1 Mb/s on channel 6."""
    starts_s = context.draw_periodic_times(_LOCATION_INTERVAL_S)
    address = _draw_address(context.rng, _LOCAL_ADDRESS_PREFIX)
    waveforms = [
        create_dsss_frame_waveform(frames.create_nan_frame(pack, address=address, counter=index % 256))
        for index, pack in enumerate(_draw_module_packs(context.rng, starts_s))
    ]
    return [_create_transmitter(context, waveforms, starts_s, [_CHANNEL_6_HZ], snr_db)]


def create_legacy_ble_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """An add-on module that sends Basic ID, Location and System in turn, each on the three primary channels."""
    rng = context.rng
    encoders = (frames.encode_basic_id, frames.encode_location, frames.encode_system)
    events_s = _draw_advertising_events(context, _LOCATION_INTERVAL_S / len(encoders))
    address = _draw_address(rng, _LOCAL_ADDRESS_PREFIX)
    waveforms = []
    for index, state in enumerate(_draw_states(rng, events_s, _MODULE_SERIAL_PREFIX)):
        counter, encoder_index = divmod(index, len(encoders))
        pdu = frames.create_legacy_pdu(encoders[encoder_index](state), address=address, counter=counter % 256)
        waveforms += [create_ble_waveform(pdu, channel_index) for channel_index in _PRIMARY_CHANNEL_INDICES]
    starts_s = np.add.outer(events_s, _LEGACY_PACKET_SPACING_S * np.arange(len(_PRIMARY_CHANNEL_INDICES))).ravel()
    centers_hz = [ble.CHANNEL_CENTERS_HZ[channel_index] for channel_index in _PRIMARY_CHANNEL_INDICES]
    return [_create_transmitter(context, waveforms, starts_s, centers_hz, snr_db)]


def create_coded_ble_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """An add-on module on the Coded PHY: a pointer on each primary channel, then a pack on a random data channel."""
    rng = context.rng
    events_s = _draw_advertising_events(context, _LOCATION_INTERVAL_S)
    address = _draw_address(rng, _LOCAL_ADDRESS_PREFIX)
    pointer_delays_s = _CODED_POINTER_SPACING_S * np.arange(len(_PRIMARY_CHANNEL_INDICES))
    waveforms = []
    centers_hz = []
    for index, pack in enumerate(_draw_module_packs(rng, events_s)):
        counter = index % 256
        aux_channel_index = int(rng.integers(_DATA_CHANNEL_COUNT))
        pdus = [
            frames.create_adv_ext_ind(aux_channel_index, aux_offset_s=_AUX_DELAY_S - delay_s, counter=counter)
            for delay_s in pointer_delays_s
        ]
        pdus.append(frames.create_aux_adv_ind(pack, address=address, counter=counter))
        for pdu, channel_index in zip(pdus, (*_PRIMARY_CHANNEL_INDICES, aux_channel_index), strict=True):
            waveforms.append(create_ble_waveform(pdu, channel_index, "Coded S=8"))
            centers_hz.append(ble.CHANNEL_CENTERS_HZ[channel_index])
    starts_s = np.add.outer(events_s, np.r_[pointer_delays_s, _AUX_DELAY_S]).ravel()
    return [_create_transmitter(context, waveforms, starts_s, centers_hz, snr_db)]


def create_wifi_drone_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """The access point of a Ryze Tello, which sends no Remote ID."""
    starts_s = context.draw_periodic_times(_ACCESS_POINT_BEACON_INTERVAL_S)
    address = _draw_address(context.rng, _DJI_ADDRESS_PREFIX)
    network_name = "TELLO-" + address.removeprefix(_DJI_ADDRESS_PREFIX).replace(":", "").upper()
    waveform = create_dsss_frame_waveform(frames.create_beacon(network_name, address))
    return [context.create_transmitter("wifi_drone", [waveform], starts_s, _CHANNEL_6_HZ, snr_db=snr_db)]


def _draw_address(rng: Rng, prefix: str) -> str:
    return f"{prefix}:{rng.bytes(3).hex(':')}"


def _draw_advertising_events(context: SceneContext, interval_s: float) -> Float64:
    events_s = context.draw_periodic_times(interval_s)
    return events_s + context.rng.uniform(0, _MAX_ADVERTISING_DELAY_S, len(events_s))


def _draw_states(rng: Rng, times_s: Float64, serial_prefix: str) -> list[AircraftState]:
    """Return the states at `times_s` of an aircraft with a random serial number that circles its operator."""
    serial = f"{serial_prefix}TEST{rng.integers(10**8):08}"
    states = []
    for time_s, position_m in zip(times_s.tolist(), aircraft.draw_circular_flight(rng, times_s).tolist(), strict=True):
        latitude, longitude = aircraft.convert_to_coordinates(position_m)
        state = AircraftState(
            serial=serial,
            latitude=latitude,
            longitude=longitude,
            speed_m_s=aircraft.SPEED_M_S,
            direction_deg=float(-np.degrees(np.angle(position_m)) % 360),
            unix_time_s=AircraftState.unix_time_s + time_s,
            operator_latitude=aircraft.OPERATOR_LATITUDE,
            operator_longitude=aircraft.OPERATOR_LONGITUDE,
        )
        states.append(state)
    return states


def _draw_module_packs(rng: Rng, times_s: Float64) -> list[bytes]:
    states = _draw_states(rng, times_s, _MODULE_SERIAL_PREFIX)
    return [frames.encode_pack(frames.encode_messages(state)) for state in states]


def _create_transmitter(
    context: SceneContext, waveforms: Sequence[Waveform], starts_s: Float64, centers_hz: Sequence[float], snr_db: float
) -> Transmitter:
    """Return a transmitter that sends each of `waveforms` once. `centers_hz` is repeated to their number."""
    return context.create_transmitter(
        _REMOTE_ID_LABEL,
        waveforms,
        starts_s,
        np.resize(centers_hz, len(starts_s)),
        snr_db=snr_db,
        waveform_indices=np.arange(len(starts_s)),
    )


REMOTE_ID_SIGNALS: dict[str, TransmitterFactory] = {
    "remote-id-dji": create_dji_beacon_transmitters,
    "remote-id-beacon": create_module_beacon_transmitters,
    "remote-id-nan": create_nan_transmitters,
    "remote-id-ble": create_legacy_ble_transmitters,
    "remote-id-coded": create_coded_ble_transmitters,
    "wifi-drone": create_wifi_drone_transmitters,
}
