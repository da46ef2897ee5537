// The list of stored alerts, and the dialog that shows an alert's evidence.

import { createElement, createMutedParagraph, getElement, renderIfChanged } from "./dom.js";
import {
  createAlertTags,
  createIdentityDetails,
  describeStatus,
  formatAlertDetails,
  getAlertTitle,
  joinDetails,
} from "./formatting.js";

const INITIAL_LIMIT = 12;
const LIMIT_GROWTH_FACTOR = 4;
const MAX_LIMIT = 1000; // the largest `limit` that /api/alerts accepts
const REQUEST_TIMEOUT_MS = 5000;
const MINUTES_THRESHOLD_S = 120; // longer durations are shown in minutes
const SHORT_ID_LENGTH = 8;
const TIME_FORMAT = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" };
const SPECTROGRAM_DESCRIPTIONS = { "radio.png": "RF spectrogram", "sound.png": "Audio spectrogram" };

let limit = INITIAL_LIMIT;
let selectedId = null;

const formatStartTime = (alert) => new Date(alert.started).toLocaleString([], TIME_FORMAT);

function formatDuration(alert) {
  if (alert.state !== "end") return "now";
  const seconds = Math.max(0, Math.round((new Date(alert.time) - new Date(alert.started)) / 1000));
  const duration = seconds < MINUTES_THRESHOLD_S ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  return alert.interrupted ? `${duration}, interrupted` : duration;
}

function createEvidenceContent(alert) {
  const shortId = alert.id.slice(0, SHORT_ID_LENGTH);
  const getUrl = (fileName) => `evidence/${alert.id}/${fileName}`;
  const media = Object.entries(SPECTROGRAM_DESCRIPTIONS)
    .filter(([fileName]) => alert.evidence.includes(fileName))
    .map(([fileName, description]) => createElement("img", { src: getUrl(fileName), alt: description }));
  if (alert.evidence.includes("sound.wav")) {
    media.push(createElement("audio", { controls: "", src: getUrl("sound.wav") }));
  }
  const downloadLinks = alert.evidence.map((fileName) =>
    createElement("a", { href: getUrl(fileName), download: `${shortId}-${fileName}` }, fileName),
  );
  const details = [formatStartTime(alert), alert.source, formatAlertDetails(alert), `id ${shortId}`];
  const downloadText = downloadLinks.length ? "Download: " : "No evidence is kept for this alert.";
  return [
    createElement("h3", {}, getAlertTitle(alert)),
    createAlertTags(alert),
    createElement("p", {}, alert.reason),
    createMutedParagraph(joinDetails(details)),
    createIdentityDetails(alert.identity),
    ...media,
    createElement("p", {}, downloadText, ...downloadLinks),
  ].filter(Boolean);
}

function renderEvidence(alert) {
  renderIfChanged("evidence-content", [alert.id, alert.evidence], () => createEvidenceContent(alert));
}

function createHistoryRow(alert) {
  const button = createElement(
    "button",
    { class: "entry" },
    createElement("span", { class: "muted" }, formatStartTime(alert)),
    createElement("strong", {}, getAlertTitle(alert)),
    createAlertTags(alert),
    createElement("span", { class: "muted" }, formatDuration(alert)),
  );
  button.onclick = () => {
    selectedId = alert.id;
    renderEvidence(alert);
    getElement("evidence-dialog").showModal();
  };
  return button;
}

// The values whose change makes it necessary to render an alert's row again.
function getSignificantValues(alert) {
  const hasEnded = alert.state === "end";
  const texts = [getAlertTitle(alert), describeStatus(alert.identity)];
  return [alert.id, hasEnded, alert.level, alert.known, alert.related, alert.evidence, ...texts];
}

export async function refreshHistory() {
  const response = await fetch(`api/alerts?limit=${limit}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  const alerts = response.ok ? await response.json() : [];
  const placeholder = response.ok ? "No alerts yet." : "The history cannot be read.";
  renderIfChanged("history", [alerts.map(getSignificantValues), placeholder], () =>
    alerts.length ? alerts.map(createHistoryRow) : [createMutedParagraph(placeholder)],
  );
  getElement("older").hidden = alerts.length < limit || limit === MAX_LIMIT;
  const selectedAlert = alerts.find((alert) => alert.id === selectedId);
  if (selectedAlert) renderEvidence(selectedAlert);
}

getElement("older").onclick = () => {
  limit = Math.min(LIMIT_GROWTH_FACTOR * limit, MAX_LIMIT);
  refreshHistory();
};
getElement("close").onclick = () => getElement("evidence-dialog").close();
getElement("evidence-dialog").onclose = () => getElement("evidence-content").querySelector("audio")?.pause();
