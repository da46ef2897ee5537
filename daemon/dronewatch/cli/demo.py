"""`dronewatch demo`."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from dronewatch.cli.console import print_status
from dronewatch.cli.options import (
    DetailOption,
    JsonOption,
    PublishOption,
    RealtimeOption,
    ReportOption,
    WebBindOption,
    WebOption,
)

if TYPE_CHECKING:
    from dronewatch.sources.base import Source

_RF_SEED = 5
_AUDIO_SEED = 6


class DemoScene(NamedTuple):
    description: str
    signals: Sequence[tuple[str, float]] = ()  # name and SNR in dB; a scene without signals has no receiver
    center_hz: float = 2437e6
    sample_rate: float = 20e6
    duration_s: float = 2.0
    drone_audio_start_s: float | None = None  # a scene without this has no microphone
    audio_snr_db: float = 10.0


# With these seeds, the link gives candidates but no alert from about -6.5 to -7 dB.
WEAK_FUSION_SCENE = DemoScene(
    "a link and a sound, each too faint alone",
    signals=[("crossfire", -6.7)],
    center_hz=910e6,
    sample_rate=2.4e6,
    duration_s=6,
    drone_audio_start_s=0,
    audio_snr_db=-6.5,
)
# Long enough to view on the live page.
_LIVE_PAGE_SCENE = DemoScene(
    "two circling DJI aircraft, and later rotor noise",
    signals=[("droneid", 15), ("remote-id-dji", 12), ("expresslrs-2g4-150", 14), ("wifi", 12.5), ("bluetooth", 15)],
    center_hz=2440e6,
    duration_s=60,
    drone_audio_start_s=15,
    audio_snr_db=15,
)
_SCENES = (
    DemoScene("Wi-Fi and Bluetooth, and no drone", signals=[("wifi", 12.5), ("bluetooth", 15)]),
    DemoScene(
        "a DJI aircraft among Wi-Fi and Bluetooth",
        signals=[("droneid", 15), ("wifi", 12.5), ("bluetooth", 15)],
        center_hz=2442e6,
    ),
    DemoScene(
        "a DJI aircraft's Remote ID beacons, and a module's Bluetooth advertisements",
        signals=[("remote-id-dji", 8), ("remote-id-ble", 15)],
        center_hz=2435e6,
        duration_s=1.5,
    ),
    DemoScene("a racing quadcopter's video", signals=[("analog-video", 12)], center_hz=5840e6),
    DemoScene("the sound of a drone with no radio", duration_s=6, drone_audio_start_s=1),
    DemoScene(
        "a control link, and then its drone's sound",
        signals=[("expresslrs-900-200", 10), ("meters", 12)],
        center_hz=910e6,
        sample_rate=2.4e6,
        duration_s=8,
        drone_audio_start_s=3,
    ),
    WEAK_FUSION_SCENE,
)


def run_demo(
    as_json: JsonOption = False,
    with_details: DetailOption = False,
    is_realtime: RealtimeOption = False,
    publish_endpoint: PublishOption = None,
    with_web: WebOption = False,
    web_address: WebBindOption = None,
    report_path: ReportOption = None,
) -> None:
    """Run the detection pipeline on simulated scenes. No hardware is needed."""
    from dronewatch.cli.replay_session import ReplayOptions, ReplaySession
    from dronewatch.node.replay_runner import ReplayRunner

    print_status("These scenes are simulated: nothing is received or transmitted.")
    options = ReplayOptions(
        as_json=as_json,
        with_details=with_details,
        is_realtime=is_realtime,
        publish_endpoint=publish_endpoint,
        with_web=with_web,
        web_address=web_address,
        report_path=report_path,
    )
    scenes = (_LIVE_PAGE_SCENE, *_SCENES) if options.has_web_page else _SCENES
    with closing(ReplaySession(ReplayRunner(), options)) as session:
        for scene_number, scene in enumerate(scenes, 1):
            sources = create_scene_sources(scene)
            sources[0].name = f"Scene {scene_number}: {scene.description}"
            session.replay_sources(sources, origin="simulated", duration_s=scene.duration_s)
        session.serve_page_until_interrupted()


def create_scene_sources(scene: DemoScene) -> "list[Source]":
    """Return the scene's receiver, if it has one, followed by its microphone, if it has one."""
    from dronewatch.sim.catalogue import make_scene
    from dronewatch.sim.microphone import SimulatedMicrophone

    sources: list[Source] = []
    if scene.signals:
        receiver = make_scene(
            scene.signals,
            duration_s=scene.duration_s,
            seed=_RF_SEED,
            center_hz=scene.center_hz,
            sample_rate=scene.sample_rate,
        )
        sources.append(receiver)
    if scene.drone_audio_start_s is not None:
        microphone = SimulatedMicrophone(
            duration_s=scene.duration_s,
            drone_start_s=scene.drone_audio_start_s,
            snr_db=scene.audio_snr_db,
            seed=_AUDIO_SEED,
        )
        sources.append(microphone)
    return sources
