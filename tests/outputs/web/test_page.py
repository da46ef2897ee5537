import subprocess
from dataclasses import replace
from urllib.parse import urlsplit

import httpx
import pytest
import soundfile
from playwright.sync_api import expect

from dronewatch.messages import RadioSignal, SourceHealth
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.sim.aircraft import create_flight_payload
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.microphone import SimulatedMicrophone
from dronewatch.sim.ofdm import create_droneid_waveform
from dronewatch.sim.scene_writer import write_scene
from dronewatch.sources.base import PacketSource
from remote_id_support import DJI_SERIAL, make_remote_id_alert
from support import find_free_port, make_alert, make_health, open_browser, start_daemon, wait_until

MARKUP = "<img src=x id=m>"  # a DroneID serial number has at most 16 characters
PHONE_WIDTH_PX = 390
COUNT_TEXT_LINES = """element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    return range.getClientRects().length;
}"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as chromium:
        yield chromium


def make_flight_scene():
    """Return DroneID bursts from an aircraft whose serial number is MARKUP, 200 m from the node."""
    scene = make_scene([("droneid", 15)], center_hz=2444.5e6, sample_rate=10e6, duration_s=0.7, seed=1)
    waveform = create_droneid_waveform(create_flight_payload(MARKUP, 1, 200j))
    scene.transmitters = [
        replace(transmitter, waveforms=[waveform] * len(transmitter.waveforms)) for transmitter in scene.transmitters
    ]
    return scene


def test_page_shows_alert_evidence_and_node_shutdown(browser, tmp_path):
    scene = make_flight_scene()
    iq_bytes = write_scene(scene, tmp_path / "flight").with_suffix(".sigmf-data").read_bytes()
    soundfile.write(tmp_path / "audio.wav", SimulatedMicrophone(duration_s=6, drone_start_s=6).samples, 16_000)
    bind = f"127.0.0.1:{find_free_port()}"
    tables = f"""
        [node]
        name = '{MARKUP}'
        state_dir = "state"
        latitude = 51.4769
        longitude = 0.0005
        [[rf]]
        source = "file:-"
        format = "{scene.receiver.sample_format}"
        sample_rate = "10M"
        center_freq = "2444.5M"
        [audio]
        source = "file:audio.wav"
        loop = true
        [web]
        bind = "{bind}"
    """
    requested_hosts = set()
    script_errors = []
    with (
        start_daemon(tmp_path, tables, stdin=subprocess.PIPE) as daemon,
        browser.new_page(viewport={"width": PHONE_WIDTH_PX, "height": 800}) as page,
    ):
        daemon.subscriber.wait_for_topic("health")
        page.on("request", lambda request: requested_hosts.add(urlsplit(request.url).netloc))
        page.on("pageerror", lambda error: script_errors.append(error))
        page.goto(f"http://{bind}/")
        expect(page.locator("#state")).to_have_text("Degraded")

        daemon.stdin.buffer.write(2 * iq_bytes)
        expect(page.locator("#state")).to_have_text("Alert")
        expect(page.locator("#active")).to_contain_text(f"serial {MARKUP}")
        expect(page.locator("#map")).to_contain_text("Mavic Air 2, 200 m")
        expect(page.locator("#undetectable")).to_contain_text("crossfire")
        expect(page.locator(".plot.audio .axis span")).to_have_count(5)

        page.locator(".entry").click()
        spectrogram = page.locator("#evidence-content img")
        wait_until(lambda: spectrogram.evaluate("image => image.naturalWidth") > 500)
        with page.expect_download() as download:
            page.get_by_role("link", name="radio.sigmf-data").click()
        assert download.value.path().stat().st_size > 10_000
        page.locator("#close").click()

        assert page.locator("#node").text_content() == MARKUP
        assert page.locator("#m").count() == 0
        assert page.locator("canvas").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PX

        daemon.terminate()
        expect(page.locator("#state")).to_have_text("Offline")
    assert requested_hosts == {bind}
    assert script_errors == []


def test_page_at_900_px_shows_unbroken_label_and_failed_source(browser):
    failed_source = SourceHealth(
        source="mic",
        sensor="acoustic",
        state="failed",
        error="no such device",
        sample_rate=None,
        offset_s=None,
        samples_lost=0,
        work_shed=0,
        clipped_share=0,
        noise_floor_dbfs=None,
        buffer_fill=0,
        counts={},
    )
    config = OutputsConfig(web={"bind": f"127.0.0.1:{find_free_port()}"})
    with (
        OutputDispatcher(config, NodeCapabilities()) as outputs,
        browser.new_page(viewport={"width": 900, "height": 800}) as page,
    ):
        page.goto(outputs.page_url)
        signal = RadioSignal(center_hz=5843e6, bandwidth_hz=8e6, snr_db=15)
        outputs.send_message(make_alert(label="analog_video", rf=signal))
        title = page.locator("#active h3")
        expect(title).to_have_text("analog_video")
        assert title.evaluate(COUNT_TEXT_LINES) == 1
        outputs.send_message(make_health(status="degraded", sources=[failed_source]))
        expect(page.locator("#summary")).to_have_text("analog_video; mic has failed")


class IdleAdapter(PacketSource):
    def read_batches(self):
        yield from ()

    def close(self):
        pass


def test_page_shows_remote_id_as_text_and_packet_source_without_waterfall(browser):
    adapter_health = SourceHealth(
        source="hci:0",
        sensor="rf",
        state="running",
        error=None,
        sample_rate=None,
        offset_s=1,
        samples_lost=0,
        work_shed=0,
        clipped_share=0,
        noise_floor_dbfs=None,
        buffer_fill=0,
        counts={"frames": 40, "drone_frames": 7},
    )
    config = OutputsConfig(web={"bind": f"127.0.0.1:{find_free_port()}"})
    script_errors = []
    with (
        OutputDispatcher(config, NodeCapabilities()) as outputs,
        browser.new_page(viewport={"width": PHONE_WIDTH_PX, "height": 800}) as page,
    ):
        outputs.attach_source("hci:0", IdleAdapter("hci:0", {"ble"}))
        outputs.send_message(make_health(sources=[adapter_health]))
        outputs.send_message(make_remote_id_alert(serial=DJI_SERIAL, status="ground", operator_id=MARKUP))
        outputs.send_message(make_remote_id_alert(serial=MARKUP, status="emergency", description=MARKUP))
        page.on("pageerror", lambda error: script_errors.append(error))
        page.goto(outputs.page_url)
        expect(page.locator("#summary")).to_have_text("DJI Air 3 (on the ground), remote_id (emergency)")
        card_text = page.locator("#active .alert").first.text_content()
        for expected in ("-60 dBm", f"Operator ID{MARKUP}", "Operator at", "Not authenticated"):
            assert expected in card_text
        assert "DJI Air 3 (on the ground)" in page.locator("#map").text_content()
        assert "40 frames · 7 from drones · 0 lost" in page.locator("#health").text_content()
        page.locator(".entry").first.click()
        assert f"Description{MARKUP}" in page.locator("#evidence-content").text_content()
        assert page.locator("#m, canvas").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH_PX
        metrics = httpx.get(f"{outputs.page_url}metrics", trust_env=False).text
    assert 'dronewatch_source_events_total{event="drone_frames",source="hci:0"} 7.0' in metrics
    assert "dronewatch_noise_floor_dbfs{" not in metrics
    assert script_errors == []
