// The panel that describes the selection.

const MOST_LISTED = 12;

const strong = (text) => text && html("b", {}, text);
const stepLink = (step) => link(step.name, () => selectStep(step, "details"));
const distinct = (things, key) => [...new Set(things.map((thing) => thing[key]).filter(Boolean))];

function listed(things, show = (text) => text) {
  const lines = things.slice(0, MOST_LISTED).map((thing) => html("div", {}, show(thing)));
  const others = things.length - lines.length;
  return others ? [...lines, html("div", {}, `and ${others.toLocaleString("en")} more`)] : lines;
}

function describeLimit({ nearness, limit, dtype }) {
  const what = limit === "arithmetic" ? `the ${dtype} peak` : limit ? `the ${limit}'s bandwidth` : "the limit";
  return nearness ? `${formatPercent(nearness)} of ${what}` : "";
}

/** For a step, or a total of several. */
function timeRows(row, isSimulated) {
  const remarks = joined(
    SUMMED,
    formatShare(row.share),
    row.spread !== undefined && formatSpread(row.spread),
    row.calls > 1 && `in ${counted(row.calls, "call")}`,
    row.critical && "on the critical path",
  );
  const rate = row.flops && !isSimulated && `${row.rate.toFixed(1)} GFLOP/s`;
  const skipping = row.flopsDone && `its method does only ${formatFlops(row.flopsDone)}`;
  const above = row.nearness > 1 && "it skips work, or the machine was busy while its limits were measured";
  return [
    [isSimulated ? "Simulator's time" : "Time", [strong(formatSeconds(row.seconds)), note(remarks)]],
    [row.op === "Transfer" ? "Moves" : "Work", joined(row.flops && formatFlops(row.flops), rate, row.bytes && formatBytes(row.bytes))],
    ["Limit", [describeLimit(row), note(joined(skipping, above))]],
  ];
}

const whyNoStep = (item) =>
  item.isSkipped ? "none: its subgraph did not run" : "none: it follows from the shapes, or costs nothing";

const isControl = (item) => item.parent.kind === "control" && item.kind === "node";

function nodeRows(item, step) {
  const typed = ([name, type]) => [type, note(name)];
  const isRenamed = step && step.op !== item.detail.split(".").at(-1);
  const { kernel, kernelReason } = step ?? item;
  const others = item.owned.filter((each) => each !== step);
  return [
    ["Operator", [item.detail, isRenamed && note(`runs as ${step.op}`), item.isMadeUp && !item.source && note("added by a rewrite")]],
    ["Modelled time", strong(item.modelled && formatSeconds(item.modelled))],
    ["With subgraphs", isControl(item) && step && [link(formatSeconds(item.parent.seconds), () => select(item.parent, "details")), note("its own time is what passes between their steps, tracing included")]],
    ["Fused into", step && step.item !== item && stepLink(step)],
    ...(step ? timeRows(step, isSimulation(step)) : [["Time", whyNoStep(item)]]),
    ["Other steps", listed(others, (each) => [stepLink(each), note(joined(each.op, formatSeconds(each.seconds)))])],
    ["With them", others.length && formatSeconds(item.seconds)],
    ["Device", [item.source && `${item.source} → `, item.device, note(item.partition)]],
    ["Why there", strong(item.reason)],
    ["Kernel", [kernel, note(kernelReason)]],
    ["Reads", listed(item.reads, typed)],
    ["Writes", listed(item.writes, typed)],
    ["Name in the file", !item.isMadeUp && item.fileName],
    ["Model's nodes", listed(step?.origins ?? item.origins ?? [])],
  ];
}

function totalRows(total) {
  const slowest = slowestOf(total.steps);
  if (!slowest) return [["Time", "none: no step of it ran"]];
  const parts = [...Map.groupBy(total.steps, (step) => step.partition)];
  const part = ([name, held]) => [formatSeconds(sumOf(held, "seconds")), note(`${name} on ${held[0].device}`)];
  return [
    ...timeRows(total, total.steps.some(isSimulation)),
    ["Of which", parts.length > 1 && listed(parts, part)],
    ["Steps", total.count.toLocaleString("en")],
    ["Slowest", [stepLink(slowest), note(formatSeconds(slowest.seconds))]],
    ["Slow kernels", listed(distinct(total.steps, "kernelReason"))],
  ];
}

function boxRows(box) {
  const nodes = inside(box).filter((item) => item.reason);
  const total = totalOf([...selection.steps]);
  const whole = box.kind === "scope" && scopes.find((row) => row.name === box.name && row.count > total.count);
  const toWhole = () => selectGroup("scope", whole, "details");
  return [
    ["Holds", joined(counted(nodes.length || box.count, nodes.length ? "node" : "value"), box.detail)],
    ["Part of", whole && [link("the whole scope", toWhole), note(`${formatSeconds(whole.seconds)}; this box is in ${partitionOf(box).name}`)]],
    ["Modelled time", box.modelled && [strong(formatSeconds(box.modelled)), note("summed over its kernels")]],
    ...(nodes.length ? totalRows(total) : []),
    ["Device", distinct(nodes, "device").join(", ")],
    ["Why there", listed(distinct(nodes, "reason"), strong)],
  ];
}

/** Its title and its rows, or nothing. */
function describeSelection() {
  const { item, step, group, removed } = selection;
  if (removed) return [removed.name, [["Operator", removed.op], ["Removed", strong(removed.why)]]];
  if (group) return [group.row.name, totalRows(group.row)];
  if (item && isGroup(item)) return [item.name, boxRows(item)];
  if (item?.reason) return [item.name, nodeRows(item, step)];
  if (item) return [item.name, [[`The model's ${item.kind}`, item.detail]]];
  if (step) return [step.name, [["Operator", step.op], ["Device", step.device], ...timeRows(step, isSimulation(step))]];
  return [];
}

function drawDetails() {
  const [title, rows] = describeSelection();
  const back = html("button", { class: "link back", onclick: () => select(undefined, "details") }, "Advice (Esc)");
  const parts = rows ? [back, html("h3", {}, title), definitions(rows)] : overview();
  byId("details").replaceChildren(...parts.filter(Boolean));
  byId("details").scrollTop = 0;
}

function startDetails() {
  onChange("select", drawDetails);
  drawDetails();
}
