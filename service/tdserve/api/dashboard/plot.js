// Draws lines, with their axes and marks, in an SVG element.

import { linearAxis, valueAxis } from "./axes.js";
import { formatCompact, formatNumber, LARGEST_MEASURED } from "./format.js";

const MARGIN = { top: 22, right: 18, bottom: 24 };
const CHARACTER_WIDTH = 7;
const TICK_SPACING = { x: 90, y: 32 };

/** Returns the x axis and whether the other is logarithmic, with a cursor to move; or null if nothing is drawn. */
export function plot(svg, { series, points, marks = [], fitted }) {
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const isMeasured = (value) => value !== null && Math.abs(value) < LARGEST_MEASURED;
  const values = points.flatMap((point) => point.values).filter(isMeasured);
  const offScale = points.find((point) => point.values.some((value) => value !== null && !isMeasured(value)));
  if (values.length === 0 && !offScale) {
    addShape(svg, "text", { x: "50%", y: "50%", class: "middle" }, "Nothing to draw yet");
    return null;
  }

  const box = { top: MARGIN.top, bottom: height - MARGIN.bottom, right: width - MARGIN.right };
  const vertical = [box.bottom, box.top, Math.max((box.bottom - box.top) / TICK_SPACING.y, 2)];
  const y = fitted ? linearAxis(Math.min(...values), Math.max(...values), ...vertical) : valueAxis(values, ...vertical);
  const labels = y.ticks.map((tick) => formatNumber(tick, 12));
  box.left = 12 + CHARACTER_WIDTH * Math.max(4, ...labels.map((label) => label.length));
  const columns = Math.max((box.right - box.left) / TICK_SPACING.x, 3);
  const x = linearAxis(Math.min(points[0].x, 0), points.at(-1).x, box.left, box.right, columns, 1);

  for (const tick of x.ticks)
    addShape(svg, "text", { x: x.place(tick), y: height - 6, class: "middle" }, formatCompact(tick));
  y.ticks.forEach((tick, index) => {
    const level = y.place(tick);
    addShape(svg, "line", { x1: box.left, x2: box.right, y1: level, y2: level, class: "grid" });
    addShape(svg, "text", { x: box.left - 8, y: level + 4, class: "end" }, labels[index]);
  });
  const allMarks = offScale ? [...marks, { x: offScale.x, label: "off the scale" }] : marks;
  addMarks(
    svg,
    box,
    x,
    allMarks.filter((mark) => mark.x <= points.at(-1).x),
  );
  for (const [place, line] of [...series.entries()].sort(([, one], [, other]) => !one.faint - !other.faint)) {
    const corner = (point) =>
      isMeasured(point.values[place]) ? [x.place(point.x), y.place(point.values[place])] : null;
    addLine(svg, line, points.map(corner));
  }
  const cursor = addShape(svg, "line", { y1: box.top, y2: box.bottom, class: "cursor" });
  return { x, cursor, logarithmic: y.logarithmic };
}

/** It has a gap at each null. */
function addLine(svg, { label, color, dashed, faint }, corners) {
  // "h0" makes a lone point visible.
  const path = corners.map((corner, at) => corner && (corners[at - 1] ? `L${corner}` : `M${corner}h0`)).join("");
  const style = [dashed && "dashed", faint && "faint"].filter(Boolean).join(" ");
  addShape(svg, "path", { d: path, class: `line ${style}`, "data-color": color, "data-series": label });
}

/** From the latest back, each is labelled if there is room. */
function addMarks(svg, box, axis, marks) {
  let free = box.right + MARGIN.right;
  for (const mark of marks.toReversed()) {
    const x = axis.place(mark.x);
    addShape(svg, "line", { x1: x, x2: x, y1: box.top - 4, y2: box.bottom, class: "mark" });
    const half = (CHARACTER_WIDTH * mark.label.length) / 2;
    const middle = Math.max(Math.min(x, box.right + MARGIN.right - half), half);
    if (middle + half > free) continue;
    addShape(svg, "text", { x: middle, y: box.top - 9, class: "middle mark" }, mark.label);
    free = middle - half;
  }
}

function addShape(parent, tag, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return parent.appendChild(shape);
}
