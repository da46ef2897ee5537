"""The report of a replay, as one self-contained HTML file."""

from collections import Counter
from pathlib import Path

from dronewatch.errors import OutputError, format_os_error
from dronewatch.messages import Alert, Burst, Message, Window
from dronewatch.outputs.emitter_formatting import EMITTER_HEADINGS, format_emitter_cells
from dronewatch.outputs.emitter_inventory import EVICTED_ROWS_KEY, EmitterInventory
from dronewatch.outputs.formatting import format_frequency, format_identity
from dronewatch.outputs.html import TEMPLATE_DIRECTORY, render_html
from dronewatch.outputs.overwrite import validate_html_overwritable
from dronewatch.outputs.replay_plots import ScoreTrace, Waterfall, plot_scores, plot_spectrogram
from dronewatch.results import SpectrogramBlock
from dronewatch.units import format_seconds

_TITLE = "dronewatch replay"
_AUDIO_WINDOW_S = 1  # the duration that a `window` message covers
# These bound the memory that a long recording needs. The report states when a limit is reached.
_MAX_BURST_COUNT = 4000
_MAX_ALERT_COUNT = 1000
_MAX_TUNING_COUNT = 6


class ReportSection:
    """Collects the part of the report for one recording."""

    def __init__(self, name: str) -> None:
        self.error: str | None = None
        self.emitter_inventory = EmitterInventory()
        self._name = name
        self._waterfalls: dict[float | None, Waterfall] = {}  # by centre frequency
        self._score_trace = ScoreTrace()
        self._bursts: list[Burst] = []
        self._alerts: dict[str, Alert] = {}  # the `new` message of each id, with the last reason and identity
        self._family_counts: Counter[str] = Counter()
        self._end_s = 0.0

    def add_spectrogram(self, block: SpectrogramBlock) -> None:
        self._end_s = max(block.end_s, self._end_s)
        if len(block.power) == 0:
            return
        if block.center_hz not in self._waterfalls:
            if len(self._waterfalls) == _MAX_TUNING_COUNT:
                return
            self._waterfalls[block.center_hz] = Waterfall(block)
        self._waterfalls[block.center_hz].add_block(block)

    def add_message(self, message: Message) -> None:
        if isinstance(message, Burst):
            self._family_counts[message.family] += 1
            if len(self._bursts) < _MAX_BURST_COUNT:
                self._bursts.append(message)
        elif isinstance(message, Window):
            window_end_s = message.offset_s + _AUDIO_WINDOW_S
            self._score_trace.add_score(window_end_s, message.drone_score)
            self._end_s = max(window_end_s, self._end_s)
        elif isinstance(message, Alert) and message.state == "new" and len(self._alerts) < _MAX_ALERT_COUNT:
            self._alerts[message.id] = message
        elif isinstance(message, Alert) and message.identity and message.id in self._alerts:
            latest_fields = {"reason": message.reason, "identity": message.identity}
            self._alerts[message.id] = self._alerts[message.id].model_copy(update=latest_fields)

    def set_end_time(self, end_s: float) -> None:
        """Set the duration of a source that has neither spectrograms nor audio windows."""
        self._end_s = self._end_s or end_s

    def render_html(self) -> str:
        alerts = list(self._alerts.values())
        family_counts = self._family_counts.most_common()
        families = [family for family, _ in family_counts]
        # A generator, so that each figure can be freed once it is encoded.
        spectrogram_figures = (
            plot_spectrogram(waterfall, self._bursts, families, alerts, self._end_s)
            for waterfall in self._waterfalls.values()
        )
        has_scores = bool(self._score_trace.max_scores)
        return render_html(
            TEMPLATE_DIRECTORY / "replay_section.html",
            name=self._name,
            error=self.error,
            duration=format_seconds(self._end_s) if self._end_s else None,
            reached_limits=self._list_reached_limits(),
            alert_rows=[_format_alert_row(alert) for alert in alerts],
            spectrogram_figures=spectrogram_figures,
            score_figure=plot_scores(self._score_trace, alerts, self._end_s) if has_scores else None,
            emitter_headings=EMITTER_HEADINGS,
            emitter_rows=[format_emitter_cells(row) for row in self.emitter_inventory.list_rows()],
            evicted_row_count=self.emitter_inventory.counts[EVICTED_ROWS_KEY],
            family_rows=[(family, f"{count:,}") for family, count in family_counts],
        )

    def _list_reached_limits(self) -> list[str]:
        limits = []
        if self._family_counts.total() > _MAX_BURST_COUNT:
            limits.append(f"{_MAX_BURST_COUNT:,} bursts are boxed")
        if len(self._alerts) == _MAX_ALERT_COUNT:
            limits.append(f"{_MAX_ALERT_COUNT:,} alerts are listed")
        if len(self._waterfalls) == _MAX_TUNING_COUNT:
            limits.append(f"{_MAX_TUNING_COUNT} tunings are drawn")
        return limits


def _format_alert_row(alert: Alert) -> tuple[str, ...]:
    no_frequency = "not reported" if "rf" in alert.sensors else "audio"
    frequency = format_frequency(alert.rf) if alert.rf else no_frequency
    reason = alert.reason + format_identity(alert.identity)
    return format_seconds(alert.offset_s), alert.label, alert.level, alert.origin, frequency, reason


class ReplayReport:
    """The report file. The constructor checks that it is writable, so that a long replay does not end in an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections_html: list[str] = []
        self._current_section: ReportSection | None = None
        if path.suffix.lower() not in (".html", ".htm"):
            raise OutputError(f"{path}: a report's name must end in .html, so that no recording is overwritten")
        validate_html_overwritable(path, _TITLE)
        self._write_text("", mode="a")

    def begin_section(self, name: str) -> ReportSection:
        """Finish the current section, and return a new one."""
        self._finish_section()
        self._current_section = ReportSection(name)
        return self._current_section

    def save(self) -> None:
        """Finish the current section, and write the file."""
        self._finish_section()
        html = render_html(TEMPLATE_DIRECTORY / "replay_report.html", title=_TITLE, sections_html=self._sections_html)
        self._write_text(html, mode="w")

    def _finish_section(self) -> None:
        if self._current_section:
            self._sections_html.append(self._current_section.render_html())
            self._current_section = None

    def _write_text(self, text: str, *, mode: str) -> None:
        try:
            with self._path.open(mode, encoding="utf-8", errors="replace") as file:
                file.write(text)
        except OSError as error:
            raise OutputError(f"cannot write the report {self._path}: {format_os_error(error)}") from None
