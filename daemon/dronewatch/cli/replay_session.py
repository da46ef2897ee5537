"""The terminal interface of `demo` and `replay`: progress, messages, summaries, publishing and the report."""

import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from dronewatch.cli.console import print_error, print_status, register_compilation_listener
from dronewatch.cli.logs import start_logging
from dronewatch.config.fields import validate_model
from dronewatch.errors import RecordingError
from dronewatch.messages import Alert, Detail, Origin
from dronewatch.node.replay_runner import ReplayRun, ReplayRunner
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.outputs.emitter_formatting import format_emitter_table
from dronewatch.outputs.formatting import ChangeFilter, escape_control_characters, format_message
from dronewatch.sources.base import PacketSource, Source
from dronewatch.units import format_hz, format_seconds

if TYPE_CHECKING:
    from dronewatch.outputs.replay_report import ReplayReport

# Without this wait, a replay can finish before a subscriber has connected.
_SUBSCRIBER_TIMEOUT_S = 5.0


@runtime_checkable
class _SourceFile(Protocol):
    """A recording or a capture file."""

    description: str
    warnings: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """The command-line options that `demo` and `replay` have in common."""

    as_json: bool
    with_details: bool
    is_realtime: bool
    publish_endpoint: str | None
    with_web: bool
    web_address: str | None
    report_path: Path | None

    @property
    def has_web_page(self) -> bool:
        return self.with_web or bool(self.web_address)

    def to_outputs_config(self) -> OutputsConfig:
        tables: dict[str, object] = {}
        if self.publish_endpoint:
            tables["zmq"] = {"bind": self.publish_endpoint, "allow_unencrypted_remote": True}
        if self.has_web_page:
            tables["web"] = {"bind": self.web_address} if self.web_address else {}
        return validate_model(OutputsConfig, tables, "--web-bind")


class ReplaySession:
    """Replays sources in sequence. A source that cannot be read sets `has_failed`, and the session continues."""

    def __init__(self, runner: ReplayRunner, options: ReplayOptions) -> None:
        self.has_failed = False
        self._runner = runner
        self._options = options
        self._change_filter = ChangeFilter()
        self._report: ReplayReport | None = None
        self._has_compilation_listener = False
        start_logging()
        with ExitStack() as stack:
            config = options.to_outputs_config()
            self._outputs = stack.enter_context(OutputDispatcher(config, runner.models.get_needed_capabilities(config)))
            if self._outputs.page_url:
                print_status(f"The page is at {self._outputs.page_url}")
            if options.report_path:
                from dronewatch.outputs import replay_report

                self._report = replay_report.ReplayReport(options.report_path)
                stack.callback(self._report.save)
            self._wait_for_subscriber()
            self._exit_stack = stack.pop_all()

    def close(self) -> None:
        """Save the report, and close the outputs."""
        self._exit_stack.close()

    def replay_sources(
        self, sources: Sequence[Source | PacketSource], *, origin: Origin, duration_s: float | None
    ) -> None:
        """Replay sources that start at the same time, printing their messages and then a summary."""
        name = " with ".join(source.name for source in sources)
        start_time_s = time.perf_counter()
        section = self._report.begin_section(name) if self._report else None
        alert_labels: dict[str, str] = {}  # by alert id
        if not (self._has_compilation_listener or all(isinstance(source, PacketSource) for source in sources)):
            self._has_compilation_listener = True
            register_compilation_listener()  # loads numba
        self._outputs.detach_all_sources()
        self._print_heading(sources, origin)
        try:
            with _create_progress_bar() as progress:
                task_id = progress.add_task("", total=duration_s)
                run = self._runner.create_run(
                    *sources,
                    origin=origin,
                    with_details=self._options.with_details or section is not None,
                    is_realtime=self._options.is_realtime or self._options.has_web_page,
                    on_spectrogram=section.add_spectrogram if section else None,
                    on_score=None if progress.disable else lambda end_s, _: progress.update(task_id, completed=end_s),
                    outputs=self._outputs,
                )
                if section:
                    section.emitter_inventory = run.emitter_inventory
                for message in run:
                    if section:
                        section.add_message(message)
                    if isinstance(message, Alert):
                        alert_labels[message.id] = _format_alert_label(message)
                    if self._options.with_details or isinstance(message, Alert):
                        self._emit_message(message)
        except RecordingError as error:
            self.report_error(name, error)
        else:
            if section and run.has_packets:
                section.set_end_time(run.end_s)
            self._print_summary(run, list(alert_labels.values()), time.perf_counter() - start_time_s)

    def report_error(self, source_name: str, error: RecordingError) -> None:
        """Print the error of a source that cannot be read, and add it to the report."""
        print_error(error)
        self.has_failed = True
        if self._report:
            self._report.begin_section(source_name).error = str(error)

    def serve_page_until_interrupted(self) -> None:
        """Block until Ctrl-C or SIGTERM if the web page is being served."""
        if not self._outputs.page_url:
            return
        if self._report:
            self._report.save()
        self._outputs.detach_all_sources()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print_status(f"Done. The history stays at {self._outputs.page_url} until Ctrl-C.")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()

    def _wait_for_subscriber(self) -> None:
        publisher = self._outputs.publisher
        if publisher and not publisher.wait_for_subscriber(_SUBSCRIBER_TIMEOUT_S):
            print_status(
                f"warning: no subscriber connected to {self._options.publish_endpoint} "
                f"within {_SUBSCRIBER_TIMEOUT_S:.0f} s; replaying anyway"
            )

    def _print_heading(self, sources: Sequence[Source | PacketSource], origin: Origin) -> None:
        """Print the sources' formats and warnings. With JSON output, those of recordings go to standard error."""
        recordings = [source for source in sources if isinstance(source, _SourceFile)]
        heading = " with ".join(f"{source.name} ({_describe_source(source)})" for source in sources)
        if origin == "simulated":
            heading += ", SIMULATED"
        self._print_unless_json(heading)
        if self._options.as_json and recordings:
            print_status(escape_control_characters(heading))
        for recording in recordings:
            _print_warnings(recording.warnings)

    def _emit_message(self, message: Alert | Detail) -> None:
        """Send `message` to the outputs and print it. Text output omits updates with no significant change."""
        self._outputs.send_message(message)
        is_alert = isinstance(message, Alert)
        if self._options.as_json:
            print(message.model_dump_json(), flush=is_alert)
        elif self._change_filter.accept_message(message):
            print(f"{message.offset_s:11.6f} s  {format_message(message)}", flush=is_alert)

    def _print_summary(self, run: ReplayRun, alert_labels: Sequence[str], elapsed_s: float) -> None:
        _print_warnings(run.list_warnings())
        background_rule_names = {rule.name for rule in self._runner.models.suppression_rules}
        for rule_status in run.list_applied_rules():
            kind = "Known background" if rule_status.rule in background_rule_names else "Ignored by rule"
            self._print_unless_json(f"  {kind}: {rule_status.rule}")
        if run.family_counts is not None:
            families = ", ".join(f"{count:,} {family}" for family, count in run.family_counts.most_common())
            self._print_unless_json(f"  Bursts: {families or 'none'}")
        if emitter_lines := format_emitter_table(run.emitter_inventory):
            self._print_unless_json("  Emitters:")
            for line in emitter_lines:
                self._print_unless_json(f"    {line}")
        if run.has_packets:
            counts = run.counts
            self._print_unless_json(f"  Frames: {counts['frames']:,}, of which {counts['drone_frames']:,} from drones")
        if run.max_drone_score is not None:
            self._print_unless_json(f"  Sound: highest drone score {run.max_drone_score:.2f}")
        speed = f"{format_seconds(run.end_s)} of signal in {format_seconds(elapsed_s)}"
        self._print_unless_json(f"  Alerts: {', '.join(alert_labels) or 'none'} ({speed})")

    def _print_unless_json(self, text: str) -> None:
        if not self._options.as_json:
            print(escape_control_characters(text), flush=True)


def _print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print_status(escape_control_characters(f"warning: {warning}"))


def _format_alert_label(alert: Alert) -> str:
    return f"{alert.label} (radio and sound)" if len(alert.sensors) > 1 else alert.label


def _describe_source(source: Source | PacketSource) -> str:
    if isinstance(source, _SourceFile):
        return source.description
    if isinstance(source, PacketSource):
        return "packets"
    if source.sensor == "acoustic":
        return f"audio, {format_hz(source.sample_rate)}"
    return f"IQ, {format_hz(source.sample_rate, unit='S/s')}"


def _create_progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.completed:.1f} s"),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=sys.stdout.isatty(),  # print above the bar, but do not divert output from a pipe or a file
    )
