// Putting text and numbers on the page. What comes from the server is only ever set as text.

export const byId = (id) => document.getElementById(id);

/** Text that has not changed is left alone, so that it stays selected. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setStatus(element, status) {
  setText(element, status);
  element.dataset.status = status;
}

/** Keep one copy of a template for each item. Copies are reused, so that a refresh keeps focus and scrolling. */
export function showRows(container, templateId, items, fill) {
  while (container.children.length > items.length) container.lastElementChild.remove();
  items.forEach((item, index) => {
    const template = byId(templateId).content.firstElementChild;
    fill(container.children[index] ?? container.appendChild(template.cloneNode(true)), item);
  });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatCount = (count) => count?.toLocaleString("en") ?? "–";
export const formatCompact = (count) => compact.format(count);
export const formatRate = (rate) => (rate ? `${formatCompact(rate)}/s` : rate === 0 ? "idle" : "–");
export const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatNumber(value) {
  if (!Number.isFinite(value)) return "–";
  const rounded = Number(value.toPrecision(4));
  const size = Math.abs(rounded);
  return size >= 1e6 || (size > 0 && size < 1e-3) ? rounded.toExponential() : String(rounded);
}
