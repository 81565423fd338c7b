// The report's data, and the selection and search that all views share.
// An item is a node of the plan or a group of them. A step is what ran, and may fuse several.

function rowsOf(columns) {
  const keys = Object.keys(columns);
  return (columns.name ?? []).map((_, index) => {
    const row = {};
    for (const key of keys) row[key] = columns[key][index];
    return row;
  });
}

const data = JSON.parse(byId("data").textContent);
const [items, steps] = [data.items, data.steps].map(rowsOf);
const root = items[0];

items.forEach((item, index) => {
  const parent = items[item.parent];
  const depth = parent ? parent.depth + 1 : 0;
  Object.assign(item, { index, parent, depth, children: [], step: steps[item.step] });
  parent?.children.push(item);
});
for (const step of steps) step.item = items[step.item];
for (const step of data.modelled) {
  Object.assign(step, { item: items[step.item], name: step.node, seconds: step.end - step.start });
}

const isGroup = (item) => item.children.length > 0;
const inside = (item) => [item, ...item.children.flatMap(inside)];
const ancestors = (item) => (item.parent ? [item.parent, ...ancestors(item.parent)] : []);
const isSimulator = (device) => data.simulated.includes(device);
const deviceColour = (device) => data.colours[device] ?? "#667085";
const heatColour = (seconds, hottest) =>
  data.heat[Math.round(Math.min(1, seconds / hottest || 0) * (data.heat.length - 1))];
const slowestOf = (rows) =>
  rows.reduce((slowest, row) => (row.seconds > slowest.seconds ? row : slowest), rows[0]);

const changes = new EventTarget();
const onChange = (kind, listener) => changes.addEventListener(kind, (e) => listener(e.detail));
const announce = (kind, detail) => changes.dispatchEvent(new CustomEvent(kind, { detail }));

const selection = { item: undefined, step: undefined, items: new Set(), steps: new Set() };

/** `source` names the view that was used, which need not scroll to what it already shows. */
function select(item, source, step = item?.step) {
  const held = new Set(item ? inside(item) : []);
  const ran = item && isGroup(item) ? steps.filter((each) => held.has(each.item)) : [step];
  Object.assign(selection, { item, step, items: held, steps: new Set(ran.filter(Boolean)) });
  announce("select", source);
}

const selectStep = (step, source) => select(step.item, source, step);

const search = { query: "", found: [], holders: new Set() };

/** Whether an item or a row of the table matches the search. */
function matches(thing) {
  if (!search.query) return true;
  const { name, op, detail, device, origins } = thing;
  thing.searchText ??= [name, op, detail, device, ...(origins ?? [])].join("\0").toLowerCase();
  return thing.searchText.includes(search.query);
}

function find(text) {
  search.query = text.trim().toLowerCase();
  const found = search.query ? items.filter((item) => !isGroup(item) && matches(item)) : [];
  const isExact = (item) => item.name.toLowerCase() === search.query;
  search.found = [...found.filter(isExact), ...found.filter((item) => !isExact(item))];
  search.holders = new Set(found);
  // A set's loop also visits what is added during it, so this climbs to the root.
  for (const { parent } of search.holders) if (parent) search.holders.add(parent);
  announce("search");
}

const isUnmatched = (item) => Boolean(search.query) && !search.holders.has(item);
