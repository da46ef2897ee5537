// The positions of aircraft and operators relative to the node, with north up and no base map.

import { createElement, getElement, renderIfChanged } from "./dom.js";
import { describeStatus, getAlertTitle } from "./formatting.js";

const METRES_PER_DEGREE = 111195;
const MIN_RANGE_M = 40;
// A position beyond any receiver's range is drawn on the outer ring, and sets the scale only if all others are too.
const MAX_PLAUSIBLE_RANGE_M = 50000;
const RANGE_MANTISSAS = [1, 2, 3, 4, 6, 8, 10]; // the outer ring's range is one of these times a power of ten
// In the units of the SVG's viewBox.
const OUTER_RING_RADIUS = 118;
const VIEW_WIDTH = 320;
const CHARACTER_WIDTH = 6.2;
const LINE_HEIGHT = 12;
const MAX_LABEL_SHIFTS = 3;

function formatDistance(metres) {
  return metres < 1000 ? `${Math.round(metres)} m` : `${Number((metres / 1000).toFixed(1))} km`;
}

// Each target has its [latitude, longitude] positions, oldest first.
function listTargets(alerts) {
  const targets = [];
  for (const { alert, positions } of alerts) {
    const identity = alert.identity ?? {};
    if (identity.operator_latitude != null) {
      const position = [identity.operator_latitude, identity.operator_longitude];
      targets.push({ kind: "operator", name: "operator", positions: [position] });
    } else if (identity.home_latitude != null) {
      const position = [identity.home_latitude, identity.home_longitude];
      targets.push({ kind: "operator", name: "take-off point", positions: [position] });
    }
    if (identity.latitude != null) {
      const status = describeStatus(identity);
      targets.push({ kind: "aircraft", name: getAlertTitle(alert) + (status ? ` (${status})` : ""), positions });
    }
  }
  return targets;
}

// Returns the offset in metres, by equirectangular projection.
function computeOffset([latitude, longitude], [originLatitude, originLongitude]) {
  const longitudeDifference = ((longitude - originLongitude + 540) % 360) - 180;
  const east = longitudeDifference * METRES_PER_DEGREE * Math.cos((originLatitude * Math.PI) / 180);
  const north = (latitude - originLatitude) * METRES_PER_DEGREE;
  return { east, north, distance: Math.hypot(east, north) };
}

function roundRangeUp(distanceM) {
  const decade = 10 ** Math.floor(Math.log10(distanceM));
  return decade * RANGE_MANTISSAS.find((mantissa) => mantissa * decade >= distanceM);
}

function createRangeRings(rangeM) {
  return [0.5, 1].flatMap((fraction) => [
    createElement("circle", { class: "ring", r: fraction * OUTER_RING_RADIUS }),
    createElement("text", { x: -fraction * OUTER_RING_RADIUS + 3, y: -3 }, formatDistance(fraction * rangeM)),
  ]);
}

// Returns the label's box, which it adds to `labelBoxes`. It moves in `direction` past the labels that it overlaps.
function addLabelBox(label, { x, y }, direction, labelBoxes) {
  const halfWidth = (CHARACTER_WIDTH * label.length) / 2;
  const maxX = Math.max(0, VIEW_WIDTH / 2 - halfWidth);
  const box = { x: Math.min(Math.max(x, -maxX), maxX), y: y + (direction < 0 ? -10 : 18), halfWidth };
  const overlapsBox = (other) =>
    Math.abs(other.y - box.y) < LINE_HEIGHT && Math.abs(other.x - box.x) < other.halfWidth + halfWidth;
  for (let count = 0; count < MAX_LABEL_SHIFTS && labelBoxes.some(overlapsBox); count++) {
    box.y += direction * LINE_HEIGHT;
  }
  labelBoxes.push(box);
  return box;
}

// `points` are the target's positions in SVG coordinates. Its label is on the side that faces away from `meanY`.
function createTargetShapes({ kind, name, points }, meanY, labelBoxes) {
  const { x, y, distance } = points.at(-1);
  const label = distance ? `${name}, ${formatDistance(distance)}` : name;
  const box = addLabelBox(label, { x, y }, y < meanY ? -1 : 1, labelBoxes);
  const labelAttributes = { class: kind, x: box.x, y: box.y, "text-anchor": "middle" };
  return [
    createElement("polyline", { class: "track", points: points.map((point) => `${point.x},${point.y}`).join(" ") }),
    createElement("circle", { class: kind, cx: x, cy: y, r: 5 }),
    createElement("text", labelAttributes, label),
  ];
}

function createMapShapes(targets, origin, isNodeAtOrigin) {
  const distances = targets.flatMap(({ positions }) =>
    positions.map((position) => computeOffset(position, origin).distance),
  );
  const plausibleDistances = distances.filter((distance) => distance <= MAX_PLAUSIBLE_RANGE_M);
  const rangeM = roundRangeUp(Math.max(MIN_RANGE_M, ...(plausibleDistances.length ? plausibleDistances : distances)));
  const projectPosition = (position) => {
    const { east, north, distance } = computeOffset(position, origin);
    const scale = OUTER_RING_RADIUS / Math.max(rangeM, distance);
    return { x: scale * east, y: -scale * north, distance };
  };
  const projectedTargets = targets.map((target) => ({ ...target, points: target.positions.map(projectPosition) }));
  const meanY = projectedTargets.reduce((sum, { points }) => sum + points.at(-1).y, 0) / targets.length;
  const shapes = [
    ...createRangeRings(rangeM),
    createElement("text", { y: -OUTER_RING_RADIUS - 3, "text-anchor": "middle" }, "N"),
  ];
  if (isNodeAtOrigin) shapes.push(createElement("rect", { class: "node-position", x: -4, y: -4, width: 8, height: 8 }));
  const labelBoxes = [];
  return [...shapes, ...projectedTargets.flatMap((target) => createTargetShapes(target, meanY, labelBoxes))];
}

export function renderMap(node, alerts) {
  const targets = listTargets(alerts);
  getElement("map-section").hidden = !targets.length;
  if (!targets.length) return;
  const hasNodePosition = node.latitude != null;
  const origin = hasNodePosition ? [node.latitude, node.longitude] : targets[0].positions.at(-1);
  getElement("map-note").textContent = hasNodePosition
    ? "as broadcast by the aircraft"
    : `from the ${targets[0].kind === "aircraft" ? "aircraft" : targets[0].name}; the node has no position`;
  renderIfChanged("map", targets, () => createMapShapes(targets, origin, hasNodePosition));
}
