// Lay out each open group on its own, so that the cost follows what is in view, not the model.

const BOX_HEIGHT = 36;
const HEADER_HEIGHT = 26;
const PADDING = 10;
const LABEL_LENGTH = 34;
// Beyond this many edges in one group, dagre takes seconds. The rest are drawn straight.
const MOST_ROUTED_EDGES = 64;

const opened = new Set(data.open.map((index) => items[index]));
const layouts = new Map();

/** For each group, the edges among its children, with the types that they carry. */
const innerEdges = new Map();
for (const [from, to, types] of data.edges) {
  let [source, target] = [items[from], items[to]];
  while (source.parent !== target.parent) {
    if (source.depth >= target.depth) source = source.parent;
    else target = target.parent;
  }
  if (!innerEdges.has(source.parent)) innerEdges.set(source.parent, new Map());
  const [edges, key] = [innerEdges.get(source.parent), `${source.index} ${target.index}`];
  if (!edges.has(key)) edges.set(key, { source, target, types: new Set() });
  for (const type of types) edges.get(key).types.add(type);
}

function setOpen(group, open) {
  if (opened.has(group) === open) return;
  if (open) opened.add(group);
  else opened.delete(group);
  for (const changed of [group, ...ancestors(group)]) layouts.delete(changed);
}

const isModelled = (item) => isSimulator(item.device) && item.kind !== "transfer";
/** The time to simulate a node says nothing of the device, so its box has the modelled time. */
const shownSeconds = (item) => (isModelled(item) ? item.modelled : item.seconds);

/** A box's two lines. An open group shows them side by side. */
function captionOf(item) {
  const label = shorten(item.label, LABEL_LENGTH);
  const time = shownSeconds(item) ? `${formatSeconds(shownSeconds(item))}${isModelled(item) ? " modelled" : ""}` : "";
  if (isGroup(item)) {
    const title = item.kind === "partition" ? `${label} on ${item.device}` : label;
    const isEnd = item.kind === "input" || item.kind === "output";
    const size = item.kind === "repeat" ? item.detail : counted(item.count, isEnd ? item.kind : "node");
    const isOpen = opened.has(item);
    return [`${isOpen ? "−" : "+"} ${title}`, joined(!isOpen && shorten(size, LABEL_LENGTH), time)];
  }
  const detail = shorten(item.detail, LABEL_LENGTH);
  if (item.kind === "transfer") return [formatBytes(item.step?.bytes ?? 0), `→ ${item.device}`];
  if (item.kind !== "node") return [label, detail];
  const isFused = isModelled(item) || (item.step && item.step.item !== item);
  return [label, joined(detail !== label && detail, time || (isFused ? "fused" : item.step ? formatSeconds(0) : "no step"))];
}

function sizeOf(item) {
  const [title, subtitle] = captionOf(item);
  const widths = [textWidth(title, "600 12px"), textWidth(subtitle, "11px")];
  if (!opened.has(item)) return { width: Math.max(...widths) + 2 * PADDING, height: BOX_HEIGHT };
  const { width, height } = layoutOf(item);
  return {
    width: Math.max(width, widths[0] + widths[1] + PADDING) + 2 * PADDING,
    height: height + HEADER_HEIGHT + PADDING,
  };
}

/** The largest type that an edge carries, and how many others. */
function edgeLabel({ source, target, types }) {
  if (source.kind === "transfer" || target.kind === "transfer" || !types.size) return "";
  const elements = (type) => (type.match(/(?<=[[,])\d+/g) ?? []).reduce((count, size) => count * size, 1);
  const largest = [...types].reduce((best, type) => (elements(type) > elements(best) ? type : best));
  return shorten(largest.replace(/^float32/, ""), 26) + (types.size > 1 ? ` +${types.size - 1}` : "");
}

/** The boxes and edges inside a group, relative to its contents' top left corner. */
function layoutOf(group) {
  if (!layouts.has(group)) layouts.set(group, arrange(group));
  return layouts.get(group);
}

function arrange(group) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ ranksep: 16, nodesep: 14, edgesep: 8 });
  for (const child of group.children) graph.setNode(`${child.index}`, sizeOf(child));

  const reach = (edge) => Math.abs(edge.target.index - edge.source.index);
  const edges = [...(innerEdges.get(group)?.values() ?? [])].sort((a, b) => reach(a) - reach(b));
  const routes = edges.slice(0, MOST_ROUTED_EDGES).map((edge) => {
    const label = edgeLabel(edge);
    const route = label ? { label, width: textWidth(label, "11px"), height: 11, labeloffset: 5 } : {};
    graph.setEdge(`${edge.source.index}`, `${edge.target.index}`, route);
    return route;
  });
  dagre.layout(graph);

  const boxOf = (item) => graph.node(`${item.index}`);
  const straight = edges.slice(MOST_ROUTED_EDGES).map(({ source, target }) => ({
    points: [[boxOf(source), 1], [boxOf(target), -1]].map(([box, side]) => (
      { x: box.x, y: box.y + (side * box.height) / 2 }
    )),
  }));
  const { width, height } = graph.graph();
  return { width, height, boxOf, routes: [...routes, ...straight] };
}
