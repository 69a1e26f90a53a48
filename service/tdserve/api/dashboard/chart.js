// A plot under a caption that reads one of its points: the latest, or one picked by pointer, touch or arrow keys.

import { formatMeasured, plural } from "./format.js";
import { byId, setText, showRows } from "./page.js";
import { plot } from "./plot.js";

const atSteps = (steps) => `at ${plural(steps, "step")}`;

export class Chart {
  #figure;
  #svg;
  #content = { series: [], points: [] };
  #drawn = null;
  #picked = null; // stays as it is through refreshes
  #postponed = null; // content that came while a scrolling chart was being read

  constructor(figure) {
    figure.append(byId("chart").content.cloneNode(true));
    this.#figure = figure;
    const svg = (this.#svg = figure.querySelector("svg"));
    new ResizeObserver(() => this.#draw()).observe(svg);
    svg.addEventListener("pointerdown", (event) => this.#pickNear(event));
    svg.addEventListener("pointermove", (event) => this.#pickNear(event));
    // A finger leaves as soon as it is lifted, so its pick lasts until the next touch elsewhere.
    svg.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && this.#pick(null));
    addEventListener("pointerdown", ({ target }) => target !== svg && this.#pick(null));
    svg.addEventListener("keydown", (event) => this.#pickByKey(event));
    svg.addEventListener("blur", () => this.#pick(null));
  }

  /**
   * `series` are {label, color, dashed, faint, absent}, where `absent` is the text for a null.
   * `points` are {x, values}, with a value for each series, and `marks` are {x, label}.
   * A `fitted` axis need not reach 0. A chart that `scrolls` stands still while it is read.
   */
  show(content) {
    const identity = ({ subject, series }) => JSON.stringify([subject, series.map(({ label }) => label)]);
    if (identity(content) !== identity(this.#content) || !(this.#picked?.x <= content.points.at(-1)?.x))
      this.#picked = null;
    this.#postponed = content.scrolls && this.#picked ? content : null;
    if (this.#postponed || JSON.stringify(content) === JSON.stringify(this.#content)) return;
    this.#content = content;
    this.#svg.ariaLabel = `Chart of ${content.series.map(({ label }) => label).join(", ")}. The arrow keys read it.`;
    this.#draw();
  }

  #draw() {
    this.#drawn = plot(this.#svg, this.#content);
    this.#pick(this.#picked);
  }

  #pickNear({ clientX }) {
    if (!this.#drawn) return;
    const offset = clientX - this.#svg.getBoundingClientRect().left;
    const distance = (point) => Math.abs(this.#drawn.x.place(point.x) - offset);
    this.#pick(
      this.#content.points.reduce((nearest, point) => (distance(point) < distance(nearest) ? point : nearest)),
    );
  }

  #pickByKey(event) {
    const { points } = this.#content;
    const x = (this.#picked ?? points.at(-1))?.x;
    const next = {
      ArrowLeft: points.findLast((point) => point.x < x) ?? points[0],
      ArrowRight: points.find((point) => point.x > x) ?? null,
      Home: points[0],
      End: null,
      Escape: null,
    }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    this.#pick(next);
  }

  #pick(picked) {
    this.#picked = picked;
    if (!picked && this.#postponed) this.show(this.#postponed);
    const { series, points, describeX = atSteps, scrolls, digits } = this.#content;
    this.#svg.classList.toggle("picked", picked !== null);
    const caption = this.#figure.querySelector("figcaption");
    caption.hidden = !this.#drawn;
    caption.ariaLive = picked ? "polite" : "off";
    if (!this.#drawn) return;

    const point = picked ?? points.at(-1);
    this.#drawn.cursor.setAttribute("transform", `translate(${this.#drawn.x.place(point.x)})`);
    const entries = series.map((line, place) => ({ ...line, name: line.label, value: point.values[place] }));
    showRows(
      caption.querySelector("dl"),
      "legend-entry",
      entries,
      (row, { name, color, dashed, absent = "not yet", value }) => {
        row.dataset.color = color;
        row.classList.toggle("dashed", Boolean(dashed));
        setText(row.firstElementChild, name);
        setText(row.lastElementChild, value === null ? absent : formatMeasured(value, digits));
        row.lastElementChild.classList.toggle("muted", value === null);
      },
    );
    const notes = [describeX(point.x), this.#drawn.logarithmic && "log scale", scrolls && picked && "paused"];
    setText(caption.querySelector("p"), notes.filter(Boolean).join(" · "));
  }
}
