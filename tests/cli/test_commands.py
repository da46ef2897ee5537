"""The commands, run as subprocesses."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from dronewatch.sim.microphone import SimulatedMicrophone
from recordings import DATA_DIRECTORY
from support import (
    TEST_TIMEOUT_S,
    assert_one_error,
    find_free_endpoint,
    needs_data,
    run_command,
    start_command,
    start_daemon,
)


def parse_messages(output):
    return [json.loads(line) for line in output.splitlines()]


def read_message(listener):
    return json.loads(listener.read_line())


def read_first_line(listener):
    """Return the next line of `listen`, skipping the notice that it prints if the node takes over 6 s to start."""
    line = listener.read_line()
    return listener.read_line() if "is SILENT" in line else line


def write_config(directory, endpoint, tables):
    config_path = directory / "node.toml"
    config_path.write_text(f'[node]\nname = "roof"\n[zmq]\nbind = "{endpoint}"\n{tables}')
    return config_path


def write_file_source_config(directory, endpoint, recording_path, extra_lines=""):
    return write_config(directory, endpoint, f'[[rf]]\nsource = "file:{recording_path}"\n{extra_lines}')


def test_demo_alerts_with_simulated_origin():
    result = run_command("demo", "--json")
    assert result.returncode == 0
    alerts = parse_messages(result.stdout)
    assert {alert["label"] for alert in alerts} >= {"dji_droneid", "remote_id", "analog_video"}
    assert {alert["origin"] for alert in alerts} == {"simulated"}
    assert {tuple(alert["sensors"]) for alert in alerts} == {("rf",), ("acoustic",), ("rf", "acoustic")}
    assert not any("no drone" in alert["source"] for alert in alerts)


@pytest.mark.parametrize(
    "module_names",
    [
        pytest.param("cli", id="help"),
        pytest.param("cli.partial_config outputs.alert_database outputs.formatting", id="history"),
        pytest.param("node.feed_monitor outputs.zeromq", id="listen"),
        pytest.param("cli.partial_config node.control", id="test-alert"),
    ],
)
def test_command_does_not_import_numpy(module_names):
    imports = ", ".join(f"dronewatch.{name}" for name in module_names.split())
    script = f"import sys; sys.modules['numpy'] = None; import {imports}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_replay_continues_after_unreadable_file(tmp_path, video_file):
    (tmp_path / "empty.cu8").touch()
    result = run_command("replay", tmp_path / "empty.cu8", tmp_path / "absent.cs8", video_file, "--json")
    assert_one_error(result, "empty.cu8: the file is empty")
    assert "absent.cs8: No such file" in result.stderr
    alerts = parse_messages(result.stdout)
    assert [alert["state"] for alert in alerts] == ["new", "end"]
    assert {alert["source"] for alert in alerts} == {str(video_file)}


def test_replay_reads_standard_input(video_file):
    with subprocess.Popen(["cat", video_file.with_suffix(".sigmf-data")], stdout=subprocess.PIPE) as pipe:
        result = run_command(
            "replay", "-", "--format", "cs8", "--sample-rate", "10M", "--center-freq", "5.843G", stdin=pipe.stdout
        )
    assert result.returncode == 0
    assert "analog_video" in result.stdout
    assert "channel R6" in result.stdout


def test_simulated_scene_replays_with_simulated_origin(tmp_path):
    assert run_command("simulate", tmp_path / "scene", "--signal", "droneid:10", "--seconds", "0.7").returncode == 0
    alerts = parse_messages(run_command("replay", tmp_path / "scene.sigmf-meta", "--json").stdout)
    assert alerts[0]["origin"] == "simulated"


def test_simulate_does_not_overwrite_real_recording(tmp_path):
    data_path = tmp_path / "real.sigmf-data"
    data_path.write_bytes(b"original")
    assert_one_error(run_command("simulate", tmp_path / "real"), "not simulated")
    assert data_path.read_bytes() == b"original"


def test_report_is_self_contained_with_escaped_file_names(tmp_path, video_file):
    recording_path = shutil.copy(video_file.with_suffix(".sigmf-data"), tmp_path / "<script>_5843M_10Msps.cs8")
    assert run_command("replay", recording_path, "--report", tmp_path / "report.html").returncode == 0
    html = (tmp_path / "report.html").read_text()
    for expected_text in ("&lt;script&gt;", "data:image/png;base64,", "analog_video", "fm_video"):
        assert expected_text in html
    assert "<script" not in html
    assert "http" not in html.split("base64,")[0]


def test_replay_reports_port_in_use(video_file):
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        assert_one_error(run_command("replay", video_file, "--publish", endpoint), "already in use")


def test_replay_reports_model_without_manifest(tmp_path, video_file):
    assert_one_error(run_command("replay", video_file, "--model", tmp_path), "manifest.json")


def test_run_suggests_valid_key_for_unknown_key(tmp_path, video_file):
    config_path = write_file_source_config(tmp_path, find_free_endpoint(), video_file, "lop = true")
    assert_one_error(run_command("run", "--config", config_path), "'loop'")


@needs_data
@pytest.mark.parametrize(
    ("recording_name", "label"), [("mavic_air_2", "dji_droneid"), ("analog_fpv_ntsc", "analog_video")]
)
def test_listen_receives_first_alert_of_replay_and_daemon(tmp_path, recording_name, label):
    recording_path = DATA_DIRECTORY / f"rf/drone/{recording_name}.sigmf-meta"
    replay_endpoint = find_free_endpoint()
    daemon_endpoint = find_free_endpoint()
    with start_command("listen", replay_endpoint, daemon_endpoint, "--json") as listener:
        assert run_command("replay", recording_path, "--publish", replay_endpoint).returncode == 0
        replay_alerts = [read_message(listener)]
        while replay_alerts[-1]["state"] != "end":
            replay_alerts.append(read_message(listener))
        with start_command("run", "--config", write_file_source_config(tmp_path, daemon_endpoint, recording_path)):
            daemon_alert = read_message(listener)
    assert [alert["state"] for alert in replay_alerts if alert["state"] != "update"] == ["new", "end"]
    assert [alert["seq"] for alert in replay_alerts] == list(range(1, len(replay_alerts) + 1))
    assert {alert["label"] for alert in replay_alerts} == {label}
    assert daemon_alert["seq"] == 1
    assert daemon_alert["state"] == "new"
    assert daemon_alert["label"] == label
    assert daemon_alert["node"] == "roof"


def test_looped_recording_has_one_alert_until_sigterm(tmp_path, video_file):
    with start_daemon(tmp_path, f'[[rf]]\nsource = "file:{video_file}"\nloop = true') as daemon:
        alert = daemon.subscriber.wait_for_topic("alert.update")
        health = daemon.subscriber.wait_for_topic("health")
        assert "/scipy/" not in Path(f"/proc/{daemon.pid}/maps").read_text()
        daemon.send_signal(signal.SIGTERM)
        assert daemon.subscriber.wait_for_topic("alert.end")["id"] == alert["id"]
        assert daemon.wait(TEST_TIMEOUT_S) == 0
    messages = daemon.subscriber.messages
    assert health["active_alerts"] == [alert["id"]]
    assert health["sources"][0]["counts"]["bursts"] > 0
    assert [message["topic"] for message in messages].count("alert.new") == 1
    assert [message["seq"] for message in messages] == list(range(1, len(messages) + 1))


def test_health_reports_ended_source(tmp_path, video_file):
    endpoint = find_free_endpoint()
    config_path = write_file_source_config(tmp_path, endpoint, video_file)
    with start_command("listen", endpoint) as listener, start_command("run", "--config", config_path):
        assert "[simulated] NEW    analog_video" in read_first_line(listener)
        assert f"health degraded: {video_file} ended" in listener.read_line()


def test_sweep_counts_ignored_link_without_alerting(tmp_path):
    endpoint = find_free_endpoint()
    config_path = write_config(
        tmp_path,
        endpoint,
        '[[rf]]\nsource = "sim:expresslrs-900-200,crossfire"\nbands = ["915MHz"]\n'
        '[[ignore]]\nname = "the club"\nlabel = "crossfire"\n',
    )
    alert_labels = set()
    rule_status = {"findings": 0}
    with start_command("listen", endpoint, "--json") as listener, start_command("run", "--config", config_path):
        for _ in range(60):
            message = read_message(listener)
            if message["type"] == "alert":
                alert_labels.add(message["label"])
            elif message["type"] == "health":
                rule_status = message["ignored"][0]
            if alert_labels and rule_status["findings"]:
                break
    assert alert_labels == {"expresslrs"}
    assert rule_status["rule"] == "the club"
    assert rule_status["last_label"] == "crossfire"
    assert rule_status["active"] is True


@pytest.fixture(scope="module")
def drone_audio_path(tmp_path_factory):
    audio_path = tmp_path_factory.mktemp("audio") / "drone.wav"
    soundfile.write(audio_path, SimulatedMicrophone(duration_s=5, snr_db=15).samples, 16_000)
    return audio_path


def test_replay_associates_audio_with_rf_alert(tmp_path, video_file, drone_audio_path):
    report_path = tmp_path / "report.html"
    result = run_command("replay", video_file, "--audio", drone_audio_path, "--json", "--report", report_path)
    alerts = parse_messages(result.stdout)
    assert alerts[0]["sensors"] == ["rf"]
    assert alerts[-1]["sensors"] == ["rf", "acoustic"]
    assert len({alert["id"] for alert in alerts}) == 1
    assert {alert["label"] for alert in alerts} == {"analog_video"}
    assert report_path.read_text().count("<img") == 2


def test_daemon_associates_audio_with_rf_alert(tmp_path, video_file, drone_audio_path):
    endpoint = find_free_endpoint()
    shutil.copy(drone_audio_path, tmp_path / "drone.wav")
    config_path = write_file_source_config(
        tmp_path, endpoint, video_file, 'loop = true\n[audio]\nsource = "file:drone.wav"'
    )
    with start_command("listen", endpoint, "--json") as listener, start_command("run", "--config", config_path):
        messages = (read_message(listener) for _ in range(20))
        alert = next(message for message in messages if message.get("sensors") == ["rf", "acoustic"])
    assert alert["label"] == "analog_video"
    assert alert["state"] == "update"
    assert alert["acoustic"]["label"] == "multirotor"


def test_health_reports_constant_audio_as_silent(tmp_path):
    endpoint = find_free_endpoint()
    soundfile.write(tmp_path / "constant.wav", np.full(16_000, 0.1), 16_000)
    config_path = write_config(tmp_path, endpoint, '[audio]\nsource = "file:constant.wav"\nloop = true')
    with start_command("listen", endpoint) as listener, start_command("run", "--config", config_path):
        assert "health degraded: constant.wav silent" in read_first_line(listener)


def test_stalled_standard_input_resumes_live_without_blocking_exit(tmp_path, video_file):
    endpoint = find_free_endpoint()
    config_path = write_file_source_config(tmp_path, endpoint, "-", 'format = "cs8"\nsample_rate = "10M"')
    with (
        start_command("listen", endpoint) as listener,
        start_command("run", "--config", config_path, stdin=subprocess.PIPE) as daemon,
    ):
        assert any("degraded: - silent" in read_first_line(listener) for _ in range(2))
        daemon.stdin.buffer.write(video_file.with_suffix(".sigmf-data").read_bytes())
        daemon.stdin.flush()
        assert any("roof NEW    analog_video" in listener.read_line() for _ in range(2))
        daemon.terminate()
        assert daemon.wait(TEST_TIMEOUT_S) == 0


def test_non_utf8_file_name_is_escaped_in_all_output(tmp_path, video_file):
    stem = os.fsdecode(os.fsencode(tmp_path) + b"/caf\xe9")
    shutil.copy(video_file.with_suffix(".sigmf-data"), f"{stem}_5843M_10Msps.cs8")
    soundfile.write(tmp_path / "audio.wav", np.zeros(16_000), 16_000)
    (tmp_path / "audio.wav").rename(f"{stem}.wav")
    file_names = [f"{stem}.wav", f"{stem}.absent", f"{stem}_5843M_10Msps.cs8"]
    result = run_command("replay", *file_names, "--json", "--report", f"{stem}.html")
    assert_one_error(result, r"caf\xe9.absent: No such file")
    assert parse_messages(result.stdout)[0]["source"] == rf"{tmp_path}/caf\xe9_5843M_10Msps.cs8"
    assert r"caf\xe9.wav (audio, " in result.stderr
    assert r"caf\xe9.wav</h2>" in Path(f"{stem}.html").read_text()


@pytest.mark.parametrize(("options", "stream_name"), [((), "stdout"), (("--json",), "stderr")])
def test_replay_prints_inferred_format_with_warnings(tmp_path, options, stream_name):
    wav_path = tmp_path / "baseband_915000000Hz.wav"
    soundfile.write(wav_path, np.zeros((24_000, 2)), 2_400_000)
    wav_bytes = bytearray(wav_path.read_bytes())
    wav_bytes[40:44] = bytes(4)  # the size of the data chunk
    wav_path.write_bytes(wav_bytes)
    result = run_command("replay", wav_path, *options)
    assert "10 ms; 2.4 MS/s from the WAV header; centre 915 MHz from the file name" in getattr(result, stream_name)
    assert f"warning: {wav_path}: the header declares 0 bytes" in result.stderr
    assert result.returncode == 0
