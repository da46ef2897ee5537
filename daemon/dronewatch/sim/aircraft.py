"""Aircraft transmitters: identification and analog video."""

import numpy as np

from dronewatch.decoders import dji_droneid
from dronewatch.dsp.arrays import Array, Float64
from dronewatch.rf.detectors.droneid import frame
from dronewatch.rf.detectors.fpv_channels import CHANNELS_MHZ
from dronewatch.sim import analog, ofdm
from dronewatch.sim.scene import Transmitter
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.waveform import Rng

OPERATOR_LATITUDE = 51.4769
OPERATOR_LONGITUDE = 0.0005
SPEED_M_S = 12.0
_METRES_PER_DEGREE = 111_195.0
_ALTITUDE_M = 105
_HEIGHT_DM = 600
_STATE_FLAGS = 0x1FF3  # motors on, airborne, and every field valid
_MAVIC_AIR_2_DEVICE_TYPE = 58

# The named 5.8 GHz channels, and channels at 1.2 and 2.4 GHz.
_ANALOG_VIDEO_CHANNELS_HZ = 1e6 * np.array(
    [*CHANNELS_MHZ.values(), *range(1080, 1361, 40), 1258, 2414, 2432, 2450, 2468]
)


def create_droneid_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """A flight frame about every 600 ms, on one channel, from a Mavic Air 2 that circles near Greenwich."""
    rng = context.rng
    starts_s = context.draw_periodic_times(rng.uniform(0.58, 0.66))
    serial = f"SIM{rng.integers(10**11):011}"
    symbol_count = int(rng.choice([8, 9, 9]))
    positions_m = draw_circular_flight(rng, starts_s)
    payloads = [create_flight_payload(serial, sequence, position_m) for sequence, position_m in enumerate(positions_m)]
    waveforms = [ofdm.create_droneid_waveform(payload, symbol_count=symbol_count) for payload in payloads]
    center_hz = context.choose_channel(frame.CHANNELS_HZ, width_hz=frame.WIDTH_HZ)
    transmitter = context.create_transmitter(
        "dji_droneid",
        waveforms or [ofdm.create_droneid_waveform()],
        starts_s,
        center_hz,
        snr_db=snr_db,
        waveform_indices=np.arange(len(starts_s)),
    )
    return [transmitter]


def draw_circular_flight(rng: Rng, times_s: Float64) -> Array:
    """Return the positions, as east + 1j * north in metres, of an aircraft that circles its operator anticlockwise."""
    radius_m = rng.uniform(100, 400)
    positions_m: Array = radius_m * np.exp(1j * (rng.uniform(0, 2 * np.pi) + times_s * SPEED_M_S / radius_m))
    return positions_m


def convert_to_coordinates(position_m: complex) -> tuple[float, float]:
    """Return the latitude and the longitude of a position from `draw_circular_flight`."""
    longitude = OPERATOR_LONGITUDE + position_m.real / _METRES_PER_DEGREE / np.cos(np.radians(OPERATOR_LATITUDE))
    return OPERATOR_LATITUDE + position_m.imag / _METRES_PER_DEGREE, float(longitude)


def create_flight_payload(serial: str | bytes, sequence: int, position_m: complex) -> bytes:
    """Return the DroneID payload of an aircraft at a position from `draw_circular_flight`."""
    latitude, longitude = convert_to_coordinates(position_m)
    velocity_cm_s = 100j * SPEED_M_S * np.exp(1j * np.angle(position_m))
    return dji_droneid.FLIGHT_HEADER + dji_droneid.FLIGHT_STRUCT.pack(
        sequence % 2**16,
        _STATE_FLAGS,
        serial.encode() if isinstance(serial, str) else serial,
        _encode_degrees(longitude),
        _encode_degrees(latitude),
        _ALTITUDE_M,
        _HEIGHT_DM,
        round(velocity_cm_s.imag),  # north
        round(velocity_cm_s.real),  # east
        0,  # vertical speed
        0,  # yaw
        0,  # phone time
        _encode_degrees(OPERATOR_LATITUDE),
        _encode_degrees(OPERATOR_LONGITUDE),
        _encode_degrees(OPERATOR_LONGITUDE),  # the home point, longitude first
        _encode_degrees(OPERATOR_LATITUDE),
        _MAVIC_AIR_2_DEVICE_TYPE,
        0,  # length of the user id
        b"",
    )


def _encode_degrees(degrees: float) -> int:
    return round(dji_droneid.UNITS_PER_DEGREE * degrees)


def create_analog_video_transmitters(context: SceneContext, snr_db: float) -> list[Transmitter]:
    """Continuous video frames, on the standard channel that is inside or nearest to the passband."""
    standard = str(context.rng.choice(["NTSC", "PAL"]))
    waveform = analog.create_fm_video_waveform(standard, swing_hz=context.rng.uniform(3e6, 6e6))
    center_hz = context.choose_channel(_ANALOG_VIDEO_CHANNELS_HZ, width_hz=waveform.width_hz)
    starts_s = np.arange(0, context.duration_s, waveform.duration_s)
    return [context.create_transmitter("analog_video", [waveform], starts_s, center_hz, snr_db=snr_db, clock_ppm=0)]
