// Elements whose text is never read as markup, and the pointer's and the keyboard's gestures.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? printable(child) : child);
  }
  return element;
}

const byId = (id) => document.getElementById(id);
const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);

const changes = new EventTarget();
const onChange = (kind, listener) => changes.addEventListener(kind, (e) => listener(e.detail));
const announce = (kind, detail) => changes.dispatchEvent(new CustomEvent(kind, { detail }));

/** Follow drags on an element. A press that hardly moves is left to be a click. */
function onDrag(element, moved) {
  let last = null;
  let dragged = false;
  element.addEventListener("pointerdown", (event) => {
    [last, dragged] = [event, false];
  });
  element.addEventListener("pointermove", (event) => {
    if (!last || !event.buttons) return;
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    if (!dragged && Math.hypot(dx, dy) < 4) return;
    element.setPointerCapture(event.pointerId);
    [last, dragged] = [event, true];
    moved(dx, dy);
  });
  element.addEventListener("pointerup", () => (last = null));
  element.addEventListener("click", (event) => dragged && event.stopImmediatePropagation(), true);
}

/** `wanted` tells a turn of the wheel that zooms from one that is left to scroll. */
function onZoom(element, zoomed, wanted = () => true) {
  element.addEventListener("wheel", (event) => {
    if (!wanted(event)) return;
    event.preventDefault();
    const bounds = element.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 4 : 1);
    const factor = Math.exp(-clamp(pixels, -300, 300) / 400);
    zoomed(factor, event.clientX - bounds.left, event.clientY - bounds.top);
  }, { passive: false });
}

/** Where a key moves to in a list, or undefined if it is not such a key. */
function placeAfter(key, place, count, page = 10) {
  const moves = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: page, PageUp: -page };
  const next = { Home: 0, End: count - 1 }[key] ?? place + moves[key];
  return count && !Number.isNaN(next) ? clamp(next, 0, count - 1) : undefined;
}

/** Make `stop` the only one of these controls that the Tab key reaches. */
function setTabStop(controls, stop = controls[0]) {
  for (const control of controls) control.setAttribute("tabindex", control === stop ? 0 : -1);
}

/** Let the arrow keys move among a container's controls, which count as one stop for Tab. */
function onArrows(container, selector, arrived) {
  const controls = () => [...container.querySelectorAll(`${selector}:not([hidden])`)];
  container.addEventListener("keydown", (event) => {
    const all = controls();
    const next = all[placeAfter(event.key, all.indexOf(event.target), all.length)];
    if (!next) return;
    event.preventDefault();
    setTabStop(all, next);
    next.focus({ preventScroll: true });
    arrived?.(next);
  });
  setTabStop(controls());
}

/** Fill a tab list. Returns a function that marks one of the tabs as chosen. */
function makeTabs(list, tabs, chosen) {
  const buttons = tabs.map((tab) => html("button", { role: "tab", onclick: () => chosen(tab) }, tab.title));
  list.append(...buttons);
  onArrows(list, "button", (button) => button.click());
  return (tab) => {
    buttons.forEach((button, place) => button.setAttribute("aria-selected", tabs[place] === tab));
    setTabStop(buttons, buttons[tabs.indexOf(tab)]);
  };
}

function showTooltip({ clientX, clientY }, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.textContent = lines.filter(Boolean).map(printable).join("\n");
  tooltip.style.left = `${clamp(clientX + 12, 0, innerWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${clientY - tooltip.offsetHeight - 12}px`;
}
