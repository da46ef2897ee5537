// The banner, the cards of the active alerts, and the health section.

import { createElement, createMutedParagraph, createTag, getElement, renderIfChanged } from "./dom.js";
import {
  createAlertTags,
  createIdentityDetails,
  describeStatus,
  formatAlertDetails,
  formatHz,
  getAlertTitle,
  joinDetails,
} from "./formatting.js";

const TREND_POINT_COUNT = 60;
// A collision can only lower a measured strength, so each point is the maximum of this many measurements.
const TREND_WINDOW_LENGTH = 4;
const TREND_MIN_RANGE_DB = 10;
// In the units of the SVG's viewBox.
const TREND_WIDTH = 70;
const TREND_HEIGHT = 24;
const TREND_LINE_HEIGHT = 20;
const MIN_SHOWN_CLIPPED_FRACTION = 0.001;
const MIN_SHOWN_QUEUE_LENGTH = 3;
const MAX_BANNER_TITLES = 5;
const PAST_PARTICIPLE_STATES = ["failed", "ended"];

export function setBanner(state, heading, summary) {
  getElement("banner").dataset.state = state;
  renderIfChanged("state", heading, () => [heading]);
  renderIfChanged("summary", summary, () => [summary]);
  document.title = `${heading} · ${getElement("node").textContent || "dronewatch"}`;
}

function formatSourceState({ source, state }) {
  return `${source} ${PAST_PARTICIPLE_STATES.includes(state) ? "has" : "is"} ${state}`;
}

function listProblems(health) {
  if (!health) return [];
  return [
    ...health.sources.filter(({ state }) => state !== "running").map(formatSourceState),
    ...health.outputs.filter(({ error }) => error).map(({ output }) => `${output} is failing`),
    ...(health.status === "degraded" ? health.warnings : []),
  ];
}

function formatBannerTitle(alert) {
  const notes = [alert.known && "known", describeStatus(alert.identity)].filter(Boolean);
  return getAlertTitle(alert) + (notes.length ? ` (${notes.join(", ")})` : "");
}

function setAlertBanner(alerts, problems) {
  const titles = alerts.slice(0, MAX_BANNER_TITLES).map(formatBannerTitle);
  if (alerts.length > MAX_BANNER_TITLES) titles.push(`${alerts.length - MAX_BANNER_TITLES} more`);
  const origins = [...new Set(alerts.map((alert) => alert.origin))].filter((origin) => origin !== "live");
  const isConfirmed = alerts.some((alert) => alert.level === "confirmed" && !alert.known);
  const heading = origins.length ? `Alert (${origins.join(", ")})` : "Alert";
  setBanner(isConfirmed ? "alert" : "possible", heading, [titles.join(", "), ...problems].join("; "));
}

export function renderBanner({ alerts, health, is_stale: isStale, panels, packet_sources: packetSources }) {
  const problems = listProblems(health);
  if (isStale) setBanner("offline", "Not responding", "The node has stopped reporting. Nothing is being monitored.");
  else if (alerts.length) setAlertBanner(alerts.map(({ alert }) => alert), problems);
  else if (problems.length) setBanner("degraded", "Degraded", problems.join("; "));
  else if (health) setBanner("clear", "Clear", "No drone detected");
  else if (panels.length || packetSources.length) setBanner("clear", "Clear", "No drone so far in this recording");
  else setBanner("idle", "Idle", "Nothing is playing");
}

function createTrend(strengthsDb, unit) {
  const valuesDb = strengthsDb
    .map((_, index) => Math.max(...strengthsDb.slice(Math.max(0, index + 1 - TREND_WINDOW_LENGTH), index + 1)))
    .slice(-TREND_POINT_COUNT);
  if (!valuesDb.length) return null;
  const minDb = Math.min(...valuesDb);
  const maxDb = Math.max(...valuesDb);
  const rangeDb = Math.max(TREND_MIN_RANGE_DB, maxDb - minDb);
  const points = valuesDb.map((valueDb, index) => {
    const x = (TREND_WIDTH * index) / Math.max(1, valuesDb.length - 1);
    const y = TREND_HEIGHT / 2 - (TREND_LINE_HEIGHT * (valueDb - (minDb + maxDb) / 2)) / rangeDb;
    return `${x},${y}`;
  });
  const line = createElement("polyline", { points: points.join(" ") });
  return createElement(
    "span",
    { class: "trend", title: "Signal strength" },
    createElement("svg", { viewBox: `0 0 ${TREND_WIDTH} ${TREND_HEIGHT}` }, line),
    `${Math.round(valuesDb.at(-1))} ${unit}`,
  );
}

function createAlertCard({ alert, strengths_db: strengthsDb, strength_unit: strengthUnit }) {
  return createElement(
    "div",
    { class: `alert ${alert.level}` },
    createElement("h3", {}, getAlertTitle(alert)),
    createTrend(strengthsDb, strengthUnit),
    createElement("p", {}, createAlertTags(alert)),
    createElement("p", {}, alert.reason),
    createMutedParagraph(formatAlertDetails(alert)),
    createIdentityDetails(alert.identity),
  );
}

export function renderActiveAlerts(alerts) {
  getElement("active-section").hidden = !alerts.length;
  renderIfChanged("active", alerts, () => alerts.map(createAlertCard));
}

function createHealthRow({ name, state, isOk, details }) {
  return createElement(
    "div",
    { class: "health-row" },
    createElement("strong", {}, name),
    createTag(state, isOk ? "ok" : "error"),
    createMutedParagraph(joinDetails(details)),
  );
}

const formatCount = (count, text) => `${(count ?? 0).toLocaleString()} ${text}`;

function describeSource(source, isPacketSource) {
  const { frames, drone_frames: droneFrames, packets_lost: packetsLost } = source.counts;
  const packetDetails = [
    formatCount(frames, "frames"),
    formatCount(droneFrames, "from drones"),
    formatCount(packetsLost, "lost"),
  ];
  const sampleDetails = [
    source.sample_rate && formatHz(source.sample_rate, "S/s"),
    source.noise_floor_dbfs != null && `noise ${Math.round(source.noise_floor_dbfs)} dBFS`,
    source.clipped_share > MIN_SHOWN_CLIPPED_FRACTION && `${(100 * source.clipped_share).toFixed(1)}% clipped`,
    (source.sample_rate || source.samples_lost) && formatCount(source.samples_lost, "samples lost"),
  ];
  const details = [source.error, ...(isPacketSource ? packetDetails : sampleDetails)];
  return { name: source.source, state: source.state, isOk: source.state === "running", details };
}

function describeOutput(output) {
  const details = [
    output.error,
    output.queued >= MIN_SHOWN_QUEUE_LENGTH && `${output.queued} queued`,
    output.counts.lost && `${output.counts.lost} lost`,
  ];
  return { name: output.output, state: output.error ? "failing" : "working", isOk: !output.error, details };
}

function createHealthRows([health, packetSources]) {
  if (!health) return [createMutedParagraph("A node reports its health here; a replay has none.")];
  const activeRules = health.ignored.filter(({ active }) => active);
  return [
    ...health.sources.map((source) => describeSource(source, packetSources.includes(source.source))),
    ...health.outputs.map(describeOutput),
    ...health.warnings.map((warning) => ({ name: "node", state: "warning", isOk: false, details: [warning] })),
    ...activeRules.map((rule) => ({ name: rule.rule, state: "ignoring", isOk: true, details: [rule.last_label] })),
  ].map(createHealthRow);
}

export function renderHealth({ health, detectable, undetectable, packet_sources: packetSources }) {
  renderIfChanged("health", [health, packetSources], createHealthRows);
  getElement("coverage").firstChild.textContent = `What this node cannot detect (${undetectable.length})`;
  renderIfChanged("detectable", detectable, () => [
    createElement("strong", {}, "Can detect: "),
    detectable.join("; ") || "nothing",
  ]);
  renderIfChanged("undetectable", undetectable, () => [
    createElement("strong", {}, "Cannot detect: "),
    undetectable.join("; "),
  ]);
}
