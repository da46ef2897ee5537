"""The real device libraries on top of fake devices, from samples to a subscriber."""

import signal
import subprocess
import time

import numpy as np
import pytest
import soundfile

from fake_devices import FAULTS, SAMPLE_RATE
from support import (
    TEST_TIMEOUT_S,
    assert_one_error,
    find_free_port,
    replay_labels,
    run_command,
    start_command,
    start_daemon,
)

SOAPY_TABLE = '[[rf]]\nsource = "soapy:driver=fake"\nsample_rate = "2.4M"\ncenter_freq = "1120M"\n'
RTL_USB_TABLE = '[[rf]]\nsource = "rtlsdr:0"\ncenter_freq = "1200M"\n'
MICROPHONE_TABLE = '[audio]\nsource = "mic:testmic"\n'
SOURCE_COUNT = 4


def format_all_source_tables(environment):
    rtl_tcp_table = f'[[rf]]\nsource = "{environment.rtl_tcp_source}"\ncenter_freq = "1280M"\n'
    return SOAPY_TABLE + RTL_USB_TABLE + rtl_tcp_table + MICROPHONE_TABLE


def is_running(source):
    return source["state"] == "running"


def list_alerts(subscriber):
    return [message for message in subscriber.messages if message["type"] == "alert"]


def wait_for_all_sources(subscriber):
    """Return the time at which each source first contributed to an alert."""
    arrival_times_s = {}
    while len(arrival_times_s) < SOURCE_COUNT:
        alert = subscriber.wait_for_message(lambda message: message["type"] == "alert")
        if alert["rf"]:
            arrival_times_s.setdefault(alert["source"], alert["arrived_s"])
        if alert["acoustic"]:
            arrival_times_s.setdefault("mic", alert["arrived_s"])
    return arrival_times_s


def wait_for_fault_report(subscriber, fault):
    if fault == "overflow":  # an audio server conceals its own overflows; tests/sources covers the microphone's
        subscriber.wait_for_health(
            lambda source: source["samples_lost"] > 0.25 * SAMPLE_RATE or source["sensor"] != "rf"
        )
    elif fault == "short":
        subscriber.wait_for_topic("health")
        subscriber.wait_for_health(lambda source: is_running(source) and "device_losses" not in source["counts"])
    else:
        health = subscriber.wait_for_health(lambda source: source["state"] == "absent" and source["error"])
        assert health["status"] == "degraded"


def measure_fault_recovery(fault, environment, directory):
    """Return each source's delay, in seconds, from the end of `fault` to its first alert."""
    environment.start_microphone()
    with start_daemon(directory, format_all_source_tables(environment), env=environment.env) as daemon:
        daemon.subscriber.wait_for_health(is_running)
        environment.set_fault(fault)
        wait_for_fault_report(daemon.subscriber, fault)
        assert list_alerts(daemon.subscriber) == []
        fault_end_s = time.monotonic()
        environment.clear_fault()
        environment.start_drone_signal()
        arrival_times_s = wait_for_all_sources(daemon.subscriber)
        daemon.terminate()
        assert daemon.wait(TEST_TIMEOUT_S) == 0
    alerts = list_alerts(daemon.subscriber)
    assert {alert["origin"] for alert in alerts} == {"live"}
    assert {alert["label"] for alert in alerts} <= {"analog_video", "multirotor"}
    return {name: arrived_s - fault_end_s for name, arrived_s in arrival_times_s.items()}


def write_config(directory, tables):
    path = directory / "node.toml"
    path.write_text(tables)
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_every_source_type_reports_fault_and_recovers(fault, fake_environment, tmp_path):
    delays_s = measure_fault_recovery(fault, fake_environment, tmp_path)
    assert set(delays_s) == {"soapy:driver=fake", "rtlsdr:0", fake_environment.rtl_tcp_source, "mic"}


def test_initially_absent_device_is_opened_later_with_its_actual_sample_rate(fake_environment, tmp_path):
    fake_environment.set_fault("unplug")
    table = (
        '[[rf]]\nsource = "soapy:driver=fake"\nsample_rate = "2.41M"\ncenter_freq = 1200.04e6\n'
        'gain = {lna = "16 dB"}\nantenna = "rx2"\nbandwidth = "2M"'
    )
    with start_daemon(tmp_path, table, env=fake_environment.env) as daemon:
        daemon.subscriber.wait_for_health(lambda source: "no such device" in str(source["error"]))
        fake_environment.clear_fault()
        (source,) = daemon.subscriber.wait_for_health(is_running)["sources"]
    assert source["sample_rate"] == 2.4e6
    assert -45 < source["noise_floor_dbfs"] < -20
    assert source["clipped_share"] == 0
    for expected_line in ("gain LNA 16.0", "antenna RX2", "bandwidth 2000000.0"):
        assert expected_line in fake_environment.read_log()


def test_missing_library_reports_install_command_while_other_source_runs(fake_environment, tmp_path):
    (tmp_path / "SoapySDR.py").write_text("raise ImportError")
    fake_environment.start_drone_signal()
    env = fake_environment.env | {"PYTHONPATH": f"{tmp_path}:{fake_environment.env['PYTHONPATH']}"}
    with start_daemon(tmp_path, SOAPY_TABLE + RTL_USB_TABLE, env=env) as daemon:
        soapy_source, _ = daemon.subscriber.wait_for_health(lambda source: source["state"] != "starting")["sources"]
        assert daemon.subscriber.wait_for_topic("alert.update")["source"] == "rtlsdr:0"
    assert "apt install python3-soapysdr" in soapy_source["error"]


@pytest.mark.parametrize("scheme", ["rtl_tcp", "soapy"])
def test_rtl_sdr_sweeps_through_third_party_driver(scheme, fake_environment, tmp_path):
    port = str(find_free_port())
    source = f"rtl_tcp:127.0.0.1:{port}" if scheme == "rtl_tcp" else "soapy:driver=rtlsdr"
    server_command = ["rtl_tcp", "-a", "127.0.0.1", "-p", port] if scheme == "rtl_tcp" else ["true"]
    table = f'[[rf]]\nsource = "{source}"\nbands = "1198M-1202M"\ngain = 20'
    env = fake_environment.env
    fake_environment.start_drone_signal()
    with subprocess.Popen(server_command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            with start_daemon(tmp_path, table, env=env) as daemon:
                assert daemon.subscriber.wait_for_topic("alert.new")["label"] == "analog_video"
                daemon.subscriber.wait_for_health(lambda source: source["counts"]["retunes"] > 2)
        finally:
            server.kill()
    assert "frequency 1199000000" in fake_environment.read_log()
    assert "frequency 1201000000" in fake_environment.read_log()


def test_doctor_lists_devices_and_coverage(fake_environment, tmp_path):
    fake_environment.start_microphone()
    tables = f'[[rf]]\nsource = "rtlsdr:serial=00000007"\nbands = "915MHz"\n{MICROPHONE_TABLE}'
    config_path = write_config(tmp_path, tables)
    report = run_command("doctor", "--config", config_path, "--seconds", "0.5", env=fake_environment.env).stdout
    for expected in (
        "found   rtlsdr:0  (RTL-SDR, serial 00000007)",
        "found   mic:testmic",
        "the gain is right",
        "range   calculated, not measured",
        "noise figure of 12 dB (published for an RTL-SDR)",
        "can sustain about",
        "sees    crossfire (915MHz)",
        "sees    the sound of rotors",
        "misses  dji_droneid (2.4GHz, 5.8GHz)",
    ):
        assert expected in report


@pytest.mark.parametrize(
    ("frequency", "cause"),
    [("2.437G", "cannot reach 2.4 or 5.8 GHz"), ("1.9G", "to 1766 MHz, and cannot reach 1900 MHz")],
)
def test_doctor_reports_frequency_outside_tuning_range(frequency, cause, fake_environment, tmp_path):
    config_path = write_config(tmp_path, RTL_USB_TABLE.replace("1200M", frequency))
    result = run_command("doctor", "--config", config_path, env=fake_environment.env)
    assert result.returncode == 2
    assert cause in result.stdout + result.stderr


@pytest.mark.parametrize(("standard_deviation", "advice"), [(120, "lower the gain"), (0.36, "raise the gain")])
def test_doctor_advises_on_gain(standard_deviation, advice, tmp_path):
    noise = np.random.default_rng(0).normal(0, standard_deviation, 1 << 20)
    noise.round().clip(-128, 127).astype(np.int8).tofile(tmp_path / "x_250k.cs8")
    config_path = write_config(tmp_path, '[[rf]]\nsource = "file:x_250k.cs8"')
    assert advice in run_command("doctor", "--config", config_path).stdout


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_interrupted_recording_can_be_replayed(signal_number, exit_status, fake_environment, tmp_path):
    fake_environment.start_microphone()
    fake_environment.start_drone_signal()
    env = fake_environment.env
    iq_path = tmp_path / "iq.sigmf-data"
    audio_path = tmp_path / "audio.wav"
    with (
        start_command("record", iq_path, "--source", "rtlsdr:0", "--center-freq", "1200M", env=env) as iq_recorder,
        start_command("record", audio_path, "--source", "mic:testmic", env=env) as audio_recorder,
    ):
        while not (audio_path.exists() and audio_path.stat().st_size > 1_200_000 and iq_path.stat().st_size > 4e6):
            assert iq_recorder.poll() is None
            assert audio_recorder.poll() is None
            time.sleep(0.1)
        for recorder in (iq_recorder, audio_recorder):
            recorder.send_signal(signal_number)
            assert recorder.wait(TEST_TIMEOUT_S) == exit_status
    assert replay_labels(iq_path) == ["analog_video"]
    assert replay_labels(audio_path) == ["multirotor"]
    assert soundfile.info(audio_path).subtype == "PCM_24"


def test_record_writes_requested_duration_and_does_not_overwrite(fake_environment, tmp_path):
    arguments = ("record", tmp_path / "x", "--config", write_config(tmp_path, SOAPY_TABLE), "--seconds", "0.25")
    assert run_command(*arguments, env=fake_environment.env).returncode == 0
    assert_one_error(run_command(*arguments, env=fake_environment.env), "already exists")
    assert (tmp_path / "x.sigmf-data").stat().st_size == 2 * 600_000


def test_record_from_absent_device_creates_no_file(fake_environment, tmp_path):
    arguments = ("record", tmp_path / "x", "--source", "rtlsdr:3", "--center-freq", "1G")
    assert_one_error(run_command(*arguments, env=fake_environment.env), "rtlsdr:3: no such device")
    assert not list(tmp_path.glob("x*"))
