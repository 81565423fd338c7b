// The panel that describes the selection, or the whole run while there is none.

const MOST_LISTED = 12;

const note = (text) => html("span", { class: "note" }, text);
const stepLink = (step) =>
  html("button", { class: "link", onclick: () => selectStep(step, "details") }, step.name);

function listed(things, show = (text) => text) {
  const lines = things.slice(0, MOST_LISTED).map((thing) => html("div", {}, show(thing)));
  const others = things.length - lines.length;
  return others ? [...lines, html("div", {}, `and ${others.toLocaleString("en")} more`)] : lines;
}

function timeRows(step) {
  const figures = joined(formatShare(step.share), formatSpread(step.spread), step.critical && "on the critical path");
  const isSimulated = isSimulator(step.device) && step.op !== "Transfer";
  return [
    [isSimulated ? "Simulating it" : "Time", [html("b", {}, formatSeconds(step.seconds)), note(figures)]],
    ["Work", joined(
      step.flops && formatFlops(step.flops),
      step.flops && !isSimulated && `${step.rate.toFixed(1)} GFLOP/s`,
      formatBytes(step.bytes),
    )],
  ];
}

function nodeRows(item, step) {
  const typed = ([name, type]) => [type, note(name)];
  const modelled = data.modelled.find((each) => each.item === item);
  const origins = step?.origins ?? item.origins;
  const isRenamed = step && (step.name !== item.name || step.op !== item.detail.split(".").at(-1));
  return [
    ["Operator", [item.detail, isRenamed && note(`runs as ${step.op}`)]],
    ["Device", [item.source && `${item.source} → `, item.device, note(item.partition)]],
    ["Why there", html("b", {}, item.reason)],
    ["Kernel", [item.kernel, item.kernel_reason && note(item.kernel_reason)]],
    ["Modelled time", modelled && html("b", {}, formatSeconds(modelled.seconds))],
    ["Fused into", step && step.name !== item.name && stepLink(step)],
    ...(step ? timeRows(step) : [["Time", "none of its own"]]),
    ["Reads", listed(item.reads, typed)],
    ["Writes", listed(item.writes, typed)],
    ["Model's nodes", (origins.length > 1 || origins[0] !== item.name) && listed(origins)],
  ];
}

function groupRows(group) {
  const nodes = inside(group).filter((item) => item.reason);
  const distinct = (key) => [...new Set(nodes.map((node) => node[key]))];
  const slowest = slowestOf([...selection.steps]);
  const share = `${formatShare(group.seconds / root.seconds)} of all nodes`;
  return [
    ["Holds", joined(counted(nodes.length || group.count, nodes.length ? "node" : "value"), group.detail)],
    ["Device", distinct("device").join(", ")],
    ["Why there", listed(distinct("reason"), (reason) => html("b", {}, reason))],
    ["Slow kernels", listed(distinct("kernel_reason").filter(Boolean))],
    ["Time", group.seconds && [html("b", {}, formatSeconds(group.seconds)), note(share)]],
    ["Work", group.flops && formatFlops(group.flops)],
    ["Slowest", slowest && [stepLink(slowest), note(formatSeconds(slowest.seconds))]],
  ];
}

function describeSelection() {
  const { item, step } = selection;
  if (item && isGroup(item)) return [item.name, groupRows(item)];
  if (item?.reason) return [item.name, nodeRows(item, step)];
  if (item) return [item.name, [[`The model's ${item.kind}`, item.detail]]];
  if (step) return [step.name, [["Operator", step.op], ["Device", step.device], ...timeRows(step)]];
  return ["The whole run", data.facts.map((fact) => [fact.label, [fact.figure, note(fact.note)]])];
}

function drawDetails() {
  const [title, rows] = describeSelection();
  const entries = rows
    .filter(([, value]) => [value].flat().some(Boolean))
    .flatMap(([label, value]) => [html("dt", {}, label), html("dd", {}, value)]);
  byId("details").replaceChildren(html("h3", {}, title), html("dl", {}, entries));
  byId("details").scrollTop = 0;
}

function startDetails() {
  onChange("select", drawDetails);
  drawDetails();
}
