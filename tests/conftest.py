import gc
import os

import pytest
from hypothesis import settings

import fake_devices
from dronewatch.rf.detectors import registry
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.scene_writer import write_scene
from sink_servers import create_certificates, shorten_backoff
from support import require_programs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exclude the imported modules and the collected tests from garbage collection. They last for the whole session."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def video_file(tmp_path_factory):
    """A tenth of a second of simulated video on channel R6, as cs8."""
    scene = make_scene(
        [("analog-video", 15)], center_hz=5843e6, sample_rate=10e6, duration_s=0.1, seed=1, sample_format="cs8"
    )
    return write_scene(scene, tmp_path_factory.mktemp("scenes") / "video")


@pytest.fixture(scope="session")
def fake_device_build(tmp_path_factory):
    require_programs("g++", "pulseaudio", "rtl_tcp")
    pytest.importorskip("SoapySDR", reason="python3-soapysdr is not installed; .ci/run installs what the tests need")
    return fake_devices.build_fake_devices(tmp_path_factory.mktemp("fake_devices"))


@pytest.fixture
def fake_environment(tmp_path_factory, fake_device_build):
    with fake_devices.FakeDeviceEnvironment(
        tmp_path_factory.mktemp("fake_environment"), fake_device_build
    ) as environment:
        yield environment


@pytest.fixture
def without_weak_detectors(monkeypatch):
    """The pipeline is then faster, and a link at the limit of visibility raises no alert without fusion."""
    module_names = [name for name in registry.DETECTOR_MODULES if ".weak_" not in name]
    monkeypatch.setattr(registry, "DETECTOR_MODULES", module_names)


@pytest.fixture
def short_backoff(monkeypatch):
    shorten_backoff(monkeypatch)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return create_certificates(tmp_path_factory.mktemp("certificates"))
