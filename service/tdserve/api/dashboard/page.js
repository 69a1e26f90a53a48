// Putting things on the page. What comes from the server is only ever set as text.

export const byId = (id) => document.getElementById(id);

/** Ask for the page to be drawn again from what is known now. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** Text that has not changed is left alone, so that it stays selected. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setStatus(element, status) {
  setText(element, status);
  element.dataset.status = status;
}

/**
 * Keep a copy of a template for each item, in their order. A copy stays with its item's `name`, and the one that holds
 * the focus is never moved, since that would lose it.
 */
export function showRows(container, templateId, items, fill) {
  const template = byId(templateId).content.firstElementChild;
  const old = new Map([...container.children].map((row) => [row.dataset.name, row]));
  const rows = items.map((item) => {
    const row = old.get(item.name) ?? template.cloneNode(true);
    old.delete(item.name);
    row.dataset.name = item.name;
    fill(row, item);
    return row;
  });
  for (const row of old.values()) row.remove();
  if (rows.every((row, place) => row === container.children[place])) return;
  const focused = rows.findIndex((row) => row.contains(document.activeElement));
  container.prepend(...rows.slice(0, Math.max(focused, 0)));
  container.append(...rows.slice(focused + 1));
}

/** Facts are [name, value, explanation]. Those that are false are left out. */
export function showFacts(list, facts) {
  const items = facts
    .filter(Boolean)
    .map(([name, value, explanation = ""]) => ({ name, texts: [name, value, explanation] }));
  showRows(list, "fact", items, (row, { texts }) => texts.forEach((text, place) => setText(row.children[place], text)));
}
