// A line chart against steps, in SVG.

import { formatCompact, formatNumber, plural } from "./page.js";

const MARGIN = { top: 10, right: 20, bottom: 24, left: 56 };
const LOG_SCALE_RATIO = 100;
const CHARTED_SIZE = 1e300; // larger values would overflow the axis

export class Chart {
  #points = [];

  /** `labels` has a label for each field of a point that gets a line. */
  constructor(figure, labels) {
    this.labels = labels;
    this.caption = figure.appendChild(document.createElement("figcaption"));
    this.svg = addShape(figure, "svg", { role: "img", "aria-label": `${Object.values(labels).join(", ")} by step` });
    new ResizeObserver(() => this.draw(this.#points)).observe(figure);
  }

  draw(points) {
    this.#points = points;
    const { width, height } = this.svg.getBoundingClientRect();
    const charted = (field) => points.filter((point) => point[field] !== null && Math.abs(point[field]) < CHARTED_SIZE);
    const lines = Object.keys(this.labels)
      .map((field) => ({ field, points: charted(field) }))
      .filter((line) => line.points.length > 0);
    this.svg.replaceChildren();
    this.caption.replaceChildren();
    this.svg.onpointermove = this.svg.onpointerleave = null;
    if (lines.length === 0) {
      addShape(this.svg, "text", { x: "50%", y: "50%", class: "middle" }, "Nothing to draw yet");
      return;
    }

    const values = lines.flatMap((line) => line.points.map((point) => point[line.field]));
    const x = linearAxis(0, Math.max(points.at(-1).steps, 5), MARGIN.left, width - MARGIN.right);
    const y = valueAxis(Math.min(...values), Math.max(...values), height - MARGIN.bottom, MARGIN.top);
    for (const tick of x.ticks) {
      addShape(this.svg, "text", { x: x.place(tick), y: height - 6, class: "middle" }, formatCompact(tick));
    }
    for (const tick of y.ticks) {
      const level = y.place(tick);
      addShape(this.svg, "line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: level, y2: level, class: "grid" });
      addShape(this.svg, "text", { x: MARGIN.left - 8, y: level + 4, class: "end" }, formatNumber(tick));
    }
    for (const line of lines) {
      const corners = line.points.map((point) => `${x.place(point.steps)},${y.place(point[line.field])}`);
      // "h0" makes a single point visible.
      addShape(this.svg, "path", { d: `M${corners.join("L")}h0`, "data-field": line.field });
    }

    const cursor = addShape(this.svg, "line", { y1: MARGIN.top, y2: height - MARGIN.bottom, class: "cursor" });
    const pointAt = (point) => {
      cursor.setAttribute("transform", `translate(${x.place(point.steps)})`);
      this.#describe(point, lines, y.logarithmic);
    };
    this.svg.onpointermove = ({ offsetX }) => {
      const distance = (point) => Math.abs(x.place(point.steps) - offsetX);
      pointAt(points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest)));
    };
    this.svg.onpointerleave = () => pointAt(points.at(-1));
    pointAt(points.at(-1));
  }

  #describe(point, lines, logarithmic) {
    this.caption.replaceChildren();
    const addEntry = (textContent) =>
      this.caption.appendChild(Object.assign(document.createElement("span"), { textContent }));
    for (const { field } of lines) addEntry(`${this.labels[field]} ${formatNumber(point[field])}`).dataset.field = field;
    addEntry(`at ${plural(point.steps, "step")}${logarithmic ? " · log scale" : ""}`).className = "muted";
  }
}

function addShape(parent, tag, attributes, text = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return parent.appendChild(shape);
}

/** Logarithmic where the values are positive and far apart; otherwise linear, with zero on it. */
function valueAxis(low, high, from, to) {
  if (low > 0 && high > LOG_SCALE_RATIO * low) {
    const powers = linearAxis(Math.log10(low), Math.log10(high), from, to, 1);
    const place = (value) => powers.place(Math.log10(value));
    return { place, ticks: powers.ticks.map((power) => 10 ** power), logarithmic: true };
  }
  return linearAxis(Math.min(low, 0), low === 0 && high === 0 ? 1 : Math.max(high, 0), from, to);
}

/** Round ticks that cover low to high, and the place of a value between the pixels `from` and `to`. */
function linearAxis(low, high, from, to, smallestGap = 1 / CHARTED_SIZE) {
  const rough = Math.max((high - low) / (Math.abs(to - from) > 150 ? 6 : 3), smallestGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10, 20].find((factor) => factor * power >= rough);
  const first = Math.floor(low / gap);
  const gaps = Math.ceil(high / gap) - first;
  return {
    ticks: Array.from({ length: gaps + 1 }, (_, index) => (first + index) * gap),
    place: (value) => from + ((to - from) * (value / gap - first)) / gaps,
  };
}
