"""The signals that a scene can contain, by name."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from dronewatch.errors import InputError
from dronewatch.sim import aircraft, cellular, consumer_devices, interferers, radar, television
from dronewatch.sim.controllers import CONTROLLERS
from dronewatch.sim.hoppers import create_lightbridge_video_transmitters
from dronewatch.sim.ocusync import OCUSYNC_SIGNALS
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.remote_id import REMOTE_ID_SIGNALS
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.scene_context import SceneContext, TransmitterFactory
from dronewatch.sim.switching_supply import SWITCHING_SUPPLIES
from dronewatch.sim.unlisted import UNLISTED_SIGNALS

DRONE_SIGNALS: dict[str, TransmitterFactory] = {
    "droneid": aircraft.create_droneid_transmitters,
    "analog-video": aircraft.create_analog_video_transmitters,
    **OCUSYNC_SIGNALS,
    **CONTROLLERS,
    "lightbridge-video": create_lightbridge_video_transmitters,
}
INTERFERER_SIGNALS: dict[str, TransmitterFactory] = {
    "wifi": interferers.create_wifi_transmitters,
    "bluetooth": interferers.create_bluetooth_transmitters,
    "ble-adverts": interferers.create_ble_advertising_transmitters,
    "ble-connection": interferers.create_ble_connection_transmitters,
    "zigbee": interferers.create_zigbee_transmitters,
    "microwave": interferers.create_microwave_transmitters,
    "lorawan": interferers.create_lorawan_transmitters,
    "meshtastic": interferers.create_meshtastic_transmitters,
    "meters": interferers.create_meter_transmitters,
    "lte": interferers.create_lte_transmitters,
    "lte-uplink": cellular.create_lte_uplink_transmitters,
    "lte-volte": cellular.create_volte_transmitters,
    "lte-tdd": cellular.create_lte_tdd_transmitters,
    "nr-uplink": cellular.create_nr_uplink_transmitters,
    "nr-tdd": cellular.create_nr_tdd_transmitters,
    "mouse": consumer_devices.create_mouse_transmitters,
    "keyboard": consumer_devices.create_keyboard_transmitters,
    "gamepad-bluetooth": consumer_devices.create_bluetooth_gamepad_transmitters,
    "gamepad-dongle": consumer_devices.create_dongle_gamepad_transmitters,
    "gamepad-hopping": consumer_devices.create_hopping_gamepad_transmitters,
    "dect": consumer_devices.create_dect_transmitters,
    "cordless-phone": consumer_devices.create_cordless_phone_transmitters,
    "smart-meters": consumer_devices.create_smart_meter_transmitters,
    "analog-tv": television.create_television_transmitters,
    "radar-pulsed": radar.create_pulsed_radar_transmitters,
    "radar-chirped": radar.create_chirped_radar_transmitters,
}
SIGNALS = DRONE_SIGNALS | REMOTE_ID_SIGNALS | UNLISTED_SIGNALS | INTERFERER_SIGNALS | SWITCHING_SUPPLIES

_MIN_SNR_DB = -40
_MAX_SNR_DB = 80
_HEADROOM_DB = 6  # above the mean power of the strongest transmitter


class DefaultTuning(NamedTuple):
    center_hz: float
    sample_rate: float


_DEFAULT_TUNINGS = {
    "analog-video": DefaultTuning(5804e6, 20e6),
    "droneid": DefaultTuning(2442e6, 20e6),
    "ble-adverts": DefaultTuning(2432e6, 20e6),
    "remote-id-ble": DefaultTuning(2432e6, 20e6),
    "frsky-r9-eu": DefaultTuning(865.5e6, 2.4e6),
    "sik": DefaultTuning(920e6, 2.4e6),
    "lte-uplink": DefaultTuning(1747e6, 20e6),
    "lte-volte": DefaultTuning(847e6, 20e6),
    "lte-tdd": DefaultTuning(2385e6, 20e6),
    "nr-uplink": DefaultTuning(3610e6, 20e6),
    "nr-tdd": DefaultTuning(3610e6, 20e6),
    "dect": DefaultTuning(1890e6, 20e6),
    "smart-meters": DefaultTuning(915e6, 2.4e6),
    "analog-tv": DefaultTuning(600e6, 20e6),
    "radar-pulsed": DefaultTuning(5625e6, 20e6),
    "radar-chirped": DefaultTuning(1300e6, 20e6),
}
_SUB_GHZ_PREFIXES = ("expresslrs-900", "mlrs-900", "crossfire", "frsky-r9", "sik", "lorawan", "meshtastic", "meters")
_SUB_GHZ_TUNING = DefaultTuning(910e6, 2.4e6)
_2G4_TUNING = DefaultTuning(2437e6, 20e6)


def get_default_tuning(signal_name: str) -> DefaultTuning:
    """Return a centre frequency and a sample rate at which a signal is received."""
    band_tuning = _SUB_GHZ_TUNING if signal_name.startswith(_SUB_GHZ_PREFIXES) else _2G4_TUNING
    return _DEFAULT_TUNINGS.get(signal_name, band_tuning)


def make_scene(
    signals: Sequence[tuple[str, float]],
    *,
    center_hz: float,
    sample_rate: float,
    duration_s: float,
    seed: int,
    sample_format: str | None = None,
    preferred_centers_hz: Sequence[float] = (),
) -> SceneSource:
    """Return a scene of `signals`, which are pairs of name and in-band SNR in dB, with a random receiver model.

    A signal uses a band and a channel near its entry in `preferred_centers_hz`, or else near `center_hz`.
    """
    rng = np.random.default_rng(seed)
    transmitters: list[Transmitter] = []
    for (name, snr_db), preferred_hz in zip_longest(signals, preferred_centers_hz):
        context = SceneContext(rng, duration_s, preferred_hz or center_hz, sample_rate)
        transmitters += _get_transmitter_factory(name)(context, snr_db)
    # Relative to the noise in the whole passband.
    powers_db = [
        transmitter.snr_db + 10 * np.log10(min(1, transmitter.waveforms[0].width_hz / sample_rate))
        for transmitter in transmitters
    ]
    receiver = ReceiverModel.draw_random(rng, sample_rate).with_headroom(max(powers_db, default=0) + _HEADROOM_DB)
    receiver = replace(receiver, sample_format=sample_format or receiver.sample_format)
    return SceneSource(transmitters, receiver, center_hz=center_hz, duration_s=duration_s, seed=seed)


def _get_transmitter_factory(signal_name: str) -> TransmitterFactory:
    if signal_name not in SIGNALS:
        similar_names = get_close_matches(signal_name, SIGNALS, n=3, cutoff=0.4)
        raise InputError(f"unknown signal '{signal_name}'; try {' or '.join(similar_names) or '--list'}")
    return SIGNALS[signal_name]


def parse_signal(text: str, default_snr_db: float = 12.5) -> tuple[str, float]:
    """Return the name and the SNR in dB of a signal written as `droneid` or `droneid:10`."""
    name, _, snr_text = text.strip().lower().replace("_", "-").partition(":")
    try:
        snr_db = float(snr_text.removesuffix("db")) if snr_text else default_snr_db
    except ValueError:
        raise InputError(f"signal '{text}' has an invalid SNR; write NAME or NAME:SNR, such as droneid:10") from None
    if not _MIN_SNR_DB <= snr_db <= _MAX_SNR_DB:
        raise InputError(f"the SNR of signal '{name}' must be {_MIN_SNR_DB} to {_MAX_SNR_DB} dB, got {snr_db}")
    return name, snr_db
