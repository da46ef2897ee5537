import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from dronewatch.errors import OutputError
from dronewatch.outputs import alert_store
from dronewatch.outputs.alert_database import FILE_NAME, AlertDatabase, AlertQuery, read_history
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from support import (
    TEST_TIMEOUT_S,
    Subscriber,
    assert_one_error,
    find_free_endpoint,
    make_alert,
    run_command,
    start_daemon,
)

# Forks one publisher for each endpoint on stdin and prints its pid, so that the imports happen only once.
PUBLISHER_SCRIPT = """
import itertools, os, sys
from unittest.mock import patch

import dronewatch.outputs.evidence.collector  # which the dispatcher would import in each child
from dronewatch.outputs import alert_store
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from support import make_alert

patch.object(alert_store, "COMMIT_TIMEOUT_S", 60).start()  # so that a busy machine is not treated as a slow disk
for endpoint in sys.stdin:
    child_pid = os.fork()
    if child_pid == 0:
        config = OutputsConfig(node={"state_dir": sys.argv[1]}, zmq={"bind": endpoint.strip()})
        outputs = OutputDispatcher(config, NodeCapabilities())
        outputs.publisher.wait_for_subscriber(60)
        for index in itertools.count():
            for state in ("new", "update", "end"):
                outputs.send_message(make_alert(id=f"{os.getpid()}-{index}", state=state))
    print(child_pid, flush=True)
    os.waitpid(child_pid, 0)
"""


def open_outputs(state_directory, **tables):
    return OutputDispatcher(OutputsConfig(node={"state_dir": state_directory}, **tables), NodeCapabilities())


def read_alerts(state_directory):
    return list(read_history(state_directory, AlertQuery()))


def receive_then_kill_publisher(parent_process, message_count):
    """Start a publisher, kill it after `message_count` messages, and return all that it delivered."""
    endpoint = find_free_endpoint()
    subscriber = Subscriber(endpoint)
    print(endpoint, file=parent_process.stdin, flush=True)
    pid_line = parent_process.stdout.readline()
    assert pid_line, "PUBLISHER_SCRIPT exited; see its traceback on stderr"
    try:
        subscriber.wait_for_message(lambda _: len(subscriber.messages) == message_count)
    finally:
        os.kill(int(pid_line), signal.SIGKILL)
    return subscriber.drain_messages()


def test_sigkill_loses_no_published_alert(tmp_path):
    rng = random.Random(0)
    received_states = {}
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PUBLISHER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as parent_process:
        for _ in range(50):
            messages = receive_then_kill_publisher(parent_process, message_count=rng.randint(1, 60))
            received_states |= {message["id"]: message["state"] for message in messages}
    AlertDatabase(tmp_path).close()

    alerts = {alert.id: alert for alert in read_alerts(tmp_path)}
    ended_ids = [alert_id for alert_id, state in received_states.items() if state == "end"]
    assert received_states.keys() - alerts.keys() == set()
    assert [alert_id for alert_id in ended_ids if alerts[alert_id].interrupted] == []
    assert {alert.state for alert in alerts.values()} == {"end"}
    assert any(alert.interrupted for alert in alerts.values())
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_node_locks_state_directory_and_ends_interrupted_alert_on_restart(tmp_path, video_file):
    tables = f'[node]\nstate_dir = "state"\n[[rf]]\nsource = "file:{video_file}"\nloop = true'
    other_config_path = tmp_path / "other.toml"
    other_config_path.write_text(f'{tables}\n[zmq]\nbind = "{find_free_endpoint()}"')
    with start_daemon(tmp_path, tables) as daemon:
        first_id = daemon.subscriber.wait_for_topic("alert.new")["id"]
        daemon.subscriber.wait_for_topic("health")
        assert_one_error(run_command("run", "--config", other_config_path), "another node is using")
    with start_daemon(tmp_path, tables) as daemon:
        daemon.subscriber.wait_for_topic("alert.update")
        lines = run_command("history", "--config", daemon.config_path, "--json").stdout.splitlines()

    current_alert, interrupted_alert = map(json.loads, lines)
    assert current_alert["id"] != first_id
    assert current_alert["state"] != "end"
    assert current_alert["interrupted"] is False
    assert interrupted_alert["id"] == first_id
    assert interrupted_alert["state"] == "end"
    assert interrupted_alert["interrupted"] is True


def test_alert_is_stored_before_publication_unless_database_stalls(tmp_path, monkeypatch):
    row_counts_at_publication = []
    unblocked = threading.Event()
    record_alert = AlertDatabase.record_alert

    def count_rows(message):
        row_counts_at_publication.append(len(read_alerts(tmp_path)))

    def record_alert_when_unblocked(*arguments):
        unblocked.wait()
        record_alert(*arguments)

    monkeypatch.setattr(alert_store, "COMMIT_TIMEOUT_S", TEST_TIMEOUT_S)
    with open_outputs(tmp_path, zmq={"bind": find_free_endpoint()}) as outputs:
        monkeypatch.setattr(outputs.publisher, "send_message", count_rows)
        outputs.send_message(make_alert(id="0"))
        monkeypatch.setattr(alert_store, "COMMIT_TIMEOUT_S", 0.05)
        monkeypatch.setattr(AlertDatabase, "record_alert", record_alert_when_unblocked)
        for alert_id in "123":
            outputs.send_message(make_alert(id=alert_id))
        health = outputs.get_health()[0]
        unblocked.set()
    assert row_counts_at_publication == [1, 1, 1, 1]
    assert health.error == "the disk is slow"
    assert health.counts["published_before_stored"] == 3
    assert [alert.id for alert in read_alerts(tmp_path)] == ["3", "2", "1", "0"]


def test_corrupt_database_is_reported_and_left_unchanged(tmp_path):
    contents = b"not a database" * 100
    (tmp_path / FILE_NAME).write_bytes(contents)
    with open_outputs(tmp_path) as outputs:
        outputs.send_message(make_alert())
        assert "move the history files" in outputs.get_health()[0].error
    assert (tmp_path / FILE_NAME).read_bytes() == contents


def test_database_of_newer_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(OutputError, match="upgrade dronewatch"):
        open_outputs(tmp_path)


@pytest.mark.parametrize("damaged_value", ["replace(entry, 'label', 'labem')", "CAST(x'ff7b' AS TEXT)"])
def test_damaged_row_is_reported_and_kept_and_other_rows_stay_readable(damaged_value, tmp_path):
    with closing(AlertDatabase(tmp_path)) as database:
        for alert_id in "abc":
            database.record_alert(make_alert(id=alert_id))
    select_row = "SELECT hex(entry) FROM alerts WHERE id = 'b'"
    with closing(sqlite3.connect(tmp_path / FILE_NAME, isolation_level=None)) as connection:
        connection.execute(f"UPDATE alerts SET entry = {damaged_value} WHERE id = 'b'")
        damaged_rows = connection.execute(select_row).fetchall()

    with open_outputs(tmp_path) as outputs:
        outputs.send_message(make_alert(id="d"))
        assert outputs.get_health()[0].counts["damaged_rows"] == 1
        assert "1 damaged row" in outputs.get_warnings()[0]
    result = run_command("history", "--state-dir", tmp_path, "--json", "--limit", "3")
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == ["d", "c", "a"]
    assert "row 2 is damaged" in result.stderr
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        assert connection.execute(select_row).fetchall() == damaged_rows


def test_wait_budget_bounds_total_time_of_commits_just_under_timeout(tmp_path, monkeypatch):
    commit_duration_s = 0.045
    clock = SimpleNamespace(now_s=0.0)

    def wait_for_commit(timeout_s):
        clock.now_s += min(timeout_s, commit_duration_s)
        return timeout_s >= commit_duration_s

    monkeypatch.setattr(alert_store, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    store = alert_store.AlertStore(tmp_path)
    monkeypatch.setattr(store, "enqueue_item", lambda item: None)
    monkeypatch.setattr(store, "wait_until_empty", wait_for_commit)
    for index in range(64):
        store.commit_alert(make_alert(id=str(index)))
    store.close(0)
    assert clock.now_s <= 0.2
    assert store.counts["published_before_stored"] >= 60
