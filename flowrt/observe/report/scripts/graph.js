// The graph: pan, zoom, fold and click.

const scene = byId("scene");
const graphCamera = new Camera(byId("graph"), scene, 3, nameEnclosingGroups);
/** The items in view, each with its element and its place in the scene. */
const drawn = new Map();

// The smallest text is then 10 pixels high.
const READABLE_SCALE = 0.92;

const graphBounds = () => ({ x: 0, y: 0, width: layoutOf(root).width, height: layoutOf(root).height });

function fitGraph(least = 0) {
  graphCamera.centre(graphBounds(), clamp(graphCamera.scaleToFit(graphBounds()), least, 1.1));
}

/** Name the open groups whose headers have left the top of the view. */
function nameEnclosingGroups() {
  const { x, y, scale, room } = graphCamera;
  const top = { x: (room.width / 2 - x) / scale, y: -y / scale };
  const around = [...drawn].filter(([item, box]) => opened.has(item) && holds(box, top.x, top.y));
  byId("enclosing").textContent = around.map(([item]) => shorten(item.label, LABEL_LENGTH)).join(" › ");
}

function curve(points) {
  const at = ({ x, y }) => `${x} ${y}`;
  const bends = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${at(point)} ${at({ x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 })}`;
  });
  return `M${at(points[0])}${bends.join("")}L${at(points.at(-1))}`;
}

function drawContents(group, left, top, hottest) {
  const { boxOf, routes } = layoutOf(group);
  const edges = svg("g", { transform: `translate(${left} ${top})` }, routes.flatMap((route) => [
    svg("path", { class: "edge", d: curve(route.points) }),
    route.label && svg("text", { class: "shape", x: route.x - route.width / 2, y: route.y + 4 }, route.label),
  ]));
  scene.append(edges);
  for (const item of group.children) {
    const { x, y, width, height } = boxOf(item);
    const place = { x: left + x - width / 2, y: top + y - height / 2, width, height };
    const element = scene.appendChild(drawItem(item, place, hottest));
    drawn.set(item, { ...place, element });
    if (opened.has(item)) {
      drawContents(item, place.x + (width - layoutOf(item).width) / 2, place.y + HEADER_HEIGHT, hottest);
    }
  }
}

function drawItem(item, { x, y, width, height }, hottest) {
  const [title, subtitle] = captionOf(item);
  const [isOpen, fill] = [opened.has(item), heatColour(shownSeconds(item), hottest)];
  const middle = { x: width / 2, "text-anchor": "middle" };
  const parts = isOpen
    ? [
        svg("rect", { class: "box", width, height, rx: 8 }),
        svg("rect", { class: "header", width, height: HEADER_HEIGHT - 2, rx: 8 }),
        svg("text", { class: "title", x: PADDING, y: 17 }, title),
        svg("text", { class: "subtitle", x: width - PADDING, y: 17, "text-anchor": "end" }, subtitle),
      ]
    : [
        isGroup(item) && svg("rect", { x: 3, y: 3, width, height, rx: 6, fill }),
        svg("rect", { class: "box", width, height, rx: 6, fill }),
        svg("text", { class: "title", y: 15, ...middle }, title),
        svg("text", { class: "subtitle", y: 29, ...middle }, subtitle),
      ];
  return svg("g", {
    class: `item ${item.kind} ${isOpen ? "open" : isGroup(item) ? "folded" : "leaf"}`,
    transform: `translate(${x} ${y})`,
    style: `--device: ${deviceColour(item.device)}`,
    role: "button",
    "data-name": item.name,
    "aria-expanded": isGroup(item) ? isOpen : undefined,
    onclick: (event) => (!isOpen || event.target.matches(".header")) && activate(item),
    onkeydown: (event) => ["Enter", " "].includes(event.key) && activate(item),
  }, svg("title", {}, item.name), parts);
}

const boxesInView = (group) =>
  group.children.flatMap((item) => (opened.has(item) ? boxesInView(item) : [item]));

function drawGraph() {
  drawn.clear();
  scene.replaceChildren();
  drawContents(root, 0, 0, Math.max(...boxesInView(root).map(shownSeconds)));
  markGraph();
}

function markGraph() {
  const { item: chosen } = selection;
  const shown = chosen && [chosen, ...ancestors(chosen)].find((item) => drawn.has(item));
  for (const [item, { element }] of drawn) {
    element.classList.toggle("selected", item === shown);
    element.classList.toggle("unmatched", isUnmatched(item));
  }
  setTabStop([...drawn.values()].map(({ element }) => element), drawn.get(shown)?.element);
}

/** Select an item. A group also folds or opens, and stays where it was as far as that is in view. */
function activate(item) {
  if (isGroup(item)) {
    const before = drawn.get(item);
    setOpen(item, !opened.has(item));
    drawGraph();
    const after = drawn.get(item);
    const [dx, dy] = [before.x - after.x + (before.width - after.width) / 2, before.y - after.y];
    graphCamera.move(graphCamera.x + dx * graphCamera.scale, graphCamera.y + dy * graphCamera.scale);
    graphCamera.include(after);
    after.element.focus({ preventScroll: true });
  }
  select(item, "graph");
}

function reveal(item) {
  for (const group of ancestors(item)) setOpen(group, true);
  drawGraph();
  graphCamera.centre(drawn.get(item), Math.max(graphCamera.scale, READABLE_SCALE));
  graphCamera.cover(graphBounds());
}

function foldAll() {
  for (const group of [...opened]) setOpen(group, group === root);
  drawGraph();
  fitGraph(READABLE_SCALE);
}

/** Fold the lightest groups until the graph is narrow enough to read, and show its slowest box. */
function showFirstView() {
  for (const index of data.open.slice(1).reverse()) {
    if (layoutOf(root).width * READABLE_SCALE <= graphCamera.room.width) break;
    setOpen(items[index], false);
  }
  drawGraph();
  fitGraph(READABLE_SCALE);
  const [slowest] = boxesInView(root).sort((a, b) => shownSeconds(b) - shownSeconds(a));
  graphCamera.centre(drawn.get(slowest), graphCamera.scale);
  graphCamera.cover(graphBounds());
}

const legendKey = (text, look, extra = "") =>
  html("span", {}, html("i", { class: `swatch ${extra}`, style: `background: ${look}` }), text);

function drawLegend() {
  byId("legend").replaceChildren(
    ...Object.entries(data.colours).map(([device, colour]) => legendKey(device, colour)),
    legendKey(joined("time", SUMMED), `linear-gradient(to right, ${data.heat[theme()]})`, "ramp"),
  );
}

function startGraph() {
  if (!isGroup(root)) return;
  Object.assign(viewNamed("graph"), { camera: graphCamera, fit: fitGraph });
  byId("fold-all").onclick = foldAll;
  const placeOf = (element) => [...drawn.values()].find((place) => place.element === element);
  onArrows(scene, ".item", (element) => graphCamera.include(placeOf(element)));
  onChange("search", markGraph);
  onChange("select", (source) => (source !== "graph" && selection.item ? reveal(selection.item) : markGraph()));
  onChange("theme", drawLegend);
  onChange("theme", drawGraph);
  drawLegend();
  showFirstView();
}
