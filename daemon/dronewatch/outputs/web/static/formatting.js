// Text for quantities and alerts.

import { createElement, createMutedParagraph, createTag } from "./dom.js";

const BLE_BANDWIDTH_HZ = 79e6; // an adapter reports no channel, so its signal spans all of them
const STATUS_DESCRIPTIONS = new Map([
  ["ground", "on the ground"],
  ["emergency", "emergency"],
  ["failure", "Remote ID failure"],
]);

export function formatHz(hz, unit = "Hz") {
  const formatScaled = (scale, prefix) => `${Number((hz / scale).toFixed(1))} ${prefix}${unit}`;
  if (Math.abs(hz) >= 1e6) return formatScaled(1e6, "M");
  if (Math.abs(hz) >= 1e3) return formatScaled(1e3, "k");
  return formatScaled(1, "");
}

// Falsy details are omitted.
export const joinDetails = (details) => details.filter(Boolean).join(" · ");

export function getAlertTitle({ identity, label }) {
  const { manufacturer, model } = identity ?? {};
  if (model) return manufacturer && !model.startsWith(manufacturer) ? `${manufacturer} ${model}` : model;
  return manufacturer ? `${label} (${manufacturer})` : label;
}

// Returns any state other than normal flight.
export function describeStatus(identity) {
  return STATUS_DESCRIPTIONS.get(identity?.status ?? (identity?.airborne === false ? "ground" : null));
}

const formatPosition = (latitude, longitude) => latitude != null && `${latitude.toFixed(5)}, ${longitude.toFixed(5)}`;

function formatFrequency(rf) {
  return rf.snr_db == null && rf.bandwidth_hz === BLE_BANDWIDTH_HZ ? "Bluetooth" : formatHz(rf.center_hz);
}

export function formatAlertDetails({ rf, identity }) {
  return joinDetails([
    rf && formatFrequency(rf),
    identity?.height_m != null && `${identity.height_m} m up`,
    formatPosition(identity?.latitude, identity?.longitude),
  ]);
}

// Returns what the aircraft broadcasts beyond its reason and its position, and the warning that applies to all of it.
export function createIdentityDetails(identity) {
  if (!identity) return null;
  const course = identity.speed_m_s > 0 && identity.direction_deg != null ? `, course ${identity.direction_deg}°` : "";
  const rows = [
    ["Speed", identity.speed_m_s != null && `${identity.speed_m_s} m/s${course}`],
    ["Type", joinDetails([identity.aircraft_type, identity.category])],
    ["Registration", identity.registration],
    ["Operator ID", identity.operator_id],
    ["Operator at", formatPosition(identity.operator_latitude, identity.operator_longitude)],
    ["Took off at", formatPosition(identity.home_latitude, identity.home_longitude)],
    ["Description", identity.description],
  ].filter(([, value]) => value);
  const cells = rows.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement(
    "div",
    { class: "identity" },
    createElement("dl", {}, ...cells),
    createMutedParagraph("Not authenticated: anyone can broadcast any identity or position."),
  );
}

// A control link with one related alert may name either a known aircraft or a video link.
function describeRelation({ level, kind, related }) {
  const namesKnownAircraft = level === "possible" && (kind === "aircraft" || related.length > 1);
  return namesKnownAircraft ? "may be a known aircraft's" : "may share an aircraft with another alert";
}

export function createAlertTags(alert) {
  const status = describeStatus(alert.identity);
  return createElement(
    "span",
    {},
    createTag(alert.level),
    createTag(alert.kind),
    status && createTag(status, alert.identity.status === "emergency" ? "emergency" : "status"),
    alert.sensors.length > 1 && createTag("radio and sound"),
    alert.known && createTag("known", "ok"),
    alert.related?.length > 0 && createTag(describeRelation(alert)),
    alert.ignored_by && createTag(`ignored: ${alert.ignored_by}`, "ignored"),
    alert.origin !== "live" && createTag(alert.origin),
  );
}
