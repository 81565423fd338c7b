// A simulated device's floorplans, one under another. Each kernel's rectangle names its nodes.
// All text is drawn here, at one size whatever the zoom.

const HEADING_HEIGHT = 24;
const LABEL_FONT = "11px";
const LEAST_LABELLED = { width: 56, height: 14 };

const floorplan = { kernels: [], titles: [], keys: new Map(), bounds: { x: 0, y: 0, width: 1, height: 0 }, limit: undefined };

/** Add a back end's picture under the others. */
function addPicture({ partition, svg: markup }) {
  const { bounds } = floorplan;
  const picture = new DOMParser().parseFromString(markup, "image/svg+xml").documentElement;
  if (!(picture instanceof SVGSVGElement)) return;
  if (data.floorplans.length > 1) {
    bounds.height += HEADING_HEIGHT;
    floorplan.titles.push({ text: partition, x: 20, y: bounds.height - 6 });
  }
  const { width, height } = picture.viewBox.baseVal?.width ? picture.viewBox.baseVal : { width: 600, height: 400 };
  const top = bounds.height;
  byId("floorplan-scene").append(filled(picture, { y: top, width, height }, []));
  Object.assign(bounds, { width: Math.max(bounds.width, width), height: top + height });

  const boxOf = (shape) => {
    const { x, y, width: across, height: down } = shape.getBBox();
    return { x, y: top + y, width: across, height: down };
  };
  const kernels = [...picture.querySelectorAll("[data-nodes]")].map((shape) => ({ shape, box: boxOf(shape) }));
  for (const swatch of picture.querySelectorAll("[data-key]")) {
    const [fill, stroke] = ["fill", "stroke"].map((name) => swatch.getAttribute(name));
    floorplan.keys.set(swatch.dataset.key, fill === "none" ? stroke : fill);
    swatch.remove();
  }
  for (const element of picture.querySelectorAll("text")) {
    const [x, y] = ["x", "y"].map((axis) => Number(element.getAttribute(axis)));
    const text = element.textContent;
    const isLabel = floorplan.keys.has(text) || kernels.some(({ box }) => holds(box, x, top + y));
    if (text && !isLabel) floorplan.titles.push({ text, x, y: top + y });
    element.remove();
  }
  floorplan.kernels.push(...kernels);
  const limit = picture.querySelector("[data-limit]");
  const isTightest = data.bottleneck.some((index) => items[index].partition === partition);
  if (limit && (isTightest || !floorplan.limit)) floorplan.limit = boxOf(limit);
}

function kernelLabel({ box, name }, { x, y, scale, room }) {
  const [left, top] = [Math.max(0, x + box.x * scale), Math.max(0, y + box.y * scale)];
  const width = Math.min(room.width, x + (box.x + box.width) * scale) - left;
  const height = Math.min(room.height, y + (box.y + box.height) * scale) - top;
  const isUpright = width < 2 * LEAST_LABELLED.width && height > width;
  const [along, across] = isUpright ? [height, width] : [width, height];
  if (along < LEAST_LABELLED.width || across < LEAST_LABELLED.height) return undefined;
  const text = fitPath(name, along - 8, LABEL_FONT);
  if (textWidth(text, LABEL_FONT) > along - 4) return undefined;
  const transform = isUpright ? `translate(${left + 3} ${top + 4}) rotate(90)` : `translate(${left + 4} ${top + 12})`;
  return svg("text", { transform }, text);
}

/** The titles in view, but none that would cover the one before it. */
function titleLabels({ x, y, scale, room }) {
  const shown = [];
  for (const title of floorplan.titles) {
    const [left, base] = [x + title.x * scale, y + title.y * scale];
    const covers = (other) => left < other.right && Math.abs(base - other.base) < LEAST_LABELLED.height;
    if (base < 0 || base > room.height + 2 * MARGIN || shown.some(covers)) continue;
    shown.push({ text: title.text, left, base, right: left + textWidth(title.text, LABEL_FONT) });
  }
  return shown.map(({ text, left, base }) => svg("text", { x: left, y: base }, text));
}

function labelFloorplans() {
  const { x, y, scale, room } = viewNamed("floorplan").camera;
  const view = { x, y, scale, room };
  const labels = floorplan.kernels.map((kernel) => kernelLabel(kernel, view));
  byId("floorplan-labels").replaceChildren(...titleLabels(view), ...labels.filter(Boolean));
}

function markKernels() {
  for (const { shape, held } of floorplan.kernels) {
    shape.classList.toggle("selected", held.some((item) => selection.items.has(item)));
    shape.classList.toggle("unmatched", held.every(isUnmatched));
  }
}

function showOnFloorplan(box, scale) {
  const { camera } = viewNamed("floorplan");
  camera.centre(box, scale);
  camera.cover(floorplan.bounds);
}

function startFloorplans() {
  const view = viewNamed("floorplan");
  if (!view) return;
  data.floorplans.forEach(addPicture);
  byId("floorplan-legend").append(...[...floorplan.keys].map(([name, look]) => legendKey(name, look)));
  const nodes = new Map(items.filter((item) => item.kind === "node").map((item) => [item.fileName || item.name, item]));
  for (const kernel of floorplan.kernels) {
    kernel.held = JSON.parse(kernel.shape.dataset.nodes).map((name) => nodes.get(name)).filter(Boolean);
    kernel.name = kernel.held[0]?.name ?? "";
    kernel.shape.addEventListener("click", () => select(kernel.held[0], "floorplan"));
  }
  const camera = new Camera(byId("floorplans"), byId("floorplan-scene"), 200, labelFloorplans);
  const fit = () => camera.centre(floorplan.bounds, camera.scaleToFit(floorplan.bounds));
  Object.assign(view, { camera, fit });
  const showLimit = (scale) => showOnFloorplan(floorplan.limit ?? floorplan.bounds, scale);
  onChange("limit", () => showLimit(Math.max(camera.scale, 1)));
  onChange("search", markKernels);
  onChange("select", (source) => {
    markKernels();
    const kernel = floorplan.kernels.find(({ shape }) => shape.classList.contains("selected"));
    if (kernel && source !== "floorplan") camera.include(kernel.box);
  });
  // The whole, unless it is so tall that it would fill little of the panel's width.
  showLimit(Math.max(camera.scaleToFit(floorplan.bounds), camera.room.width / floorplan.bounds.width / 2));
}
