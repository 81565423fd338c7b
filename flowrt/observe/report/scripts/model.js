// The report's data. An item is a node of the plan or a group of them. A step is what ran, and may
// fuse several nodes. Every figure for a group is added up from steps, here.

function rowsOf({ length, columns }) {
  const rows = Array.from({ length }, () => ({}));
  for (const [key, { values, places }] of Object.entries(columns)) {
    rows.forEach((row, index) => (row[key] = values[places ? places[index] : index]));
  }
  return rows;
}

const data = JSON.parse(byId("data").textContent);
const [items, steps, removedNodes] = [data.items, data.steps, data.removed].map(rowsOf);
const root = items[0];
const allSeconds = sumOf(steps, "seconds");
const stepsAt = (places) => places.map((place) => steps[place]);

/** Complete a step or a group with the figures that follow from its sums. */
function withRates(row, boundedSeconds = row.seconds) {
  row.share = row.seconds / allSeconds || 0;
  row.rate = (row.seconds && row.flops / row.seconds / 1e9) || 0;
  row.nearness = row.leastSeconds / boundedSeconds || 0;
  return row;
}

function totalOf(members) {
  const sums = ["seconds", "flops", "bytes", "leastSeconds"].map((key) => [key, sumOf(members, key)]);
  const total = { ...Object.fromEntries(sums), steps: members, count: members.length };
  return withRates(total, sumOf(members.filter((step) => step.limit), "seconds"));
}

const groupRows = (groups) => groups.map((group) => ({ ...group, ...totalOf(stepsAt(group.steps)) }));
const [operators, scopes] = [data.operators, data.scopes].map(groupRows);

items.forEach((item, index) => {
  const parent = items[item.parent];
  const depth = parent ? parent.depth + 1 : 0;
  Object.assign(item, { index, parent, depth, children: [], owned: [], seconds: 0, modelled: 0 });
  item.step = steps[item.step];
  parent?.children.push(item);
});

function addUpwards(item, key, amount) {
  for (let holder = item; holder; holder = holder.parent) holder[key] += amount;
}

for (const step of steps) {
  withRates(step).item = items[step.item];
  step.item?.owned.push(step);
  addUpwards(step.item, "seconds", step.seconds);
}
for (const item of items) item.isSkipped = item.parent?.isSkipped || (item.kind === "subgraph" && !item.seconds);
for (const step of data.modelled) {
  const item = items[step.item];
  Object.assign(step, { item, name: item?.name ?? step.node, seconds: step.end - step.start });
  addUpwards(item, "modelled", step.seconds);
}

const isGroup = (item) => item.children.length > 0;
const inside = (item) => [item, ...item.children.flatMap(inside)];
const ancestors = (item) => (item.parent ? [item.parent, ...ancestors(item.parent)] : []);
const partitionOf = (item) => [item, ...ancestors(item)].find((each) => each.kind === "partition");
const isSimulator = (device) => data.simulated.includes(device);
const isSimulation = (step) => isSimulator(step.device) && step.op !== "Transfer";
const deviceColour = (device) => data.colours[device] ?? "#667085";
const slowestOf = (rows) =>
  rows.reduce((slowest, row) => (row.seconds > slowest.seconds ? row : slowest), rows[0]);

/** What a step's time leaves unsaid. */
const SUMMED = data.shards > 1 ? `summed over ${data.shards} shards` : "";

function heatColour(seconds, hottest) {
  const ramp = data.heat[theme()];
  return ramp[Math.round(Math.min(1, seconds / hottest || 0) * (ramp.length - 1))];
}
