// A simulated device's floorplans, one under another. Each kernel's rectangle names its nodes.
// Their labels are drawn here, at one size whatever the zoom.

const FLOORPLAN_SCALE = 1.1;
const HEADING_HEIGHT = 24;
const LABEL_FONT = "11px";
const LEAST_LABELLED = { width: 56, height: 14 };

const floorplan = { kernels: [], bounds: { x: 0, y: 0, width: 1, height: 0 }, limit: undefined };

const holds = (box, x, y) => x >= box.x && x <= box.x + box.width && y >= box.y && y <= box.y + box.height;

/** Add a back end's picture under the others. */
function addPicture({ partition, svg: markup }) {
  const { bounds } = floorplan;
  const picture = new DOMParser().parseFromString(markup, "image/svg+xml").documentElement;
  if (!(picture instanceof SVGSVGElement)) return;
  if (data.floorplans.length > 1) {
    bounds.height += HEADING_HEIGHT;
    byId("floorplan-scene").append(svg("text", { class: "heading", x: 20, y: bounds.height - 6 }, partition));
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
  for (const text of picture.querySelectorAll("text")) {
    const [x, y] = ["x", "y"].map((axis) => Number(text.getAttribute(axis)));
    if (kernels.some(({ box }) => holds(box, x, top + y))) text.remove();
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

function labelKernels() {
  const { x, y, scale, room } = viewNamed("floorplan").camera;
  const labels = floorplan.kernels.map((kernel) => kernelLabel(kernel, { x, y, scale, room }));
  byId("floorplan-labels").replaceChildren(...labels.filter(Boolean));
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
  const nodes = new Map(items.filter((item) => item.kind === "node").map((item) => [item.fileName || item.name, item]));
  for (const kernel of floorplan.kernels) {
    kernel.held = JSON.parse(kernel.shape.dataset.nodes).map((name) => nodes.get(name)).filter(Boolean);
    kernel.name = kernel.held[0]?.name ?? "";
    kernel.shape.addEventListener("click", () => select(kernel.held[0], "floorplan"));
  }
  const camera = new Camera(byId("floorplans"), byId("floorplan-scene"), 200, labelKernels);
  const fit = () => camera.centre(floorplan.bounds, camera.scaleToFit(floorplan.bounds));
  Object.assign(view, { camera, fit });
  const showLimit = () => showOnFloorplan(floorplan.limit ?? floorplan.bounds, FLOORPLAN_SCALE);
  onChange("limit", showLimit);
  onChange("search", markKernels);
  onChange("select", (source) => {
    markKernels();
    const kernel = floorplan.kernels.find(({ shape }) => shape.classList.contains("selected"));
    if (kernel && source !== "floorplan") camera.include(kernel.box);
  });
  showLimit();
}
