// The header and the summary, and the start of every view.

// A wafer's run is mostly simulation, whose overheads are no headline.
const HEADLINE_FACTS = data.modelled.length
  ? ["Run"]
  : ["Run", "Scheduling overhead", "Critical path", "Parallelism", "Peak memory"];

function cardLines({ label, figure, note: remark }) {
  return [
    html("span", { class: "label clip" }, label),
    html("span", { class: "figure clip tail" }, html("bdi", { dir: "ltr" }, figure)),
    html("span", { class: "note clip" }, remark.split(";")[0]),
  ];
}

function slowestCard() {
  const step = slowestOf(steps);
  if (!step) return html("div", { class: "card" }, "No node runs: the outputs are inputs or constants.");
  const isSimulated = isSimulator(step.device);
  const lines = cardLines({
    label: isSimulated ? "Slowest layer to simulate" : "Slowest layer",
    figure: step.name,
    note: joined(formatSeconds(step.seconds), formatShare(step.share), `${step.op} on ${step.device}`),
  });
  const onclick = () => selectStep(step, "summary");
  return html("button", { id: "slowest", class: "card", title: step.name, onclick }, lines);
}

function slowestModelledCard() {
  const { node, item, seconds } = slowestOf(data.modelled);
  const lines = cardLines({
    label: "Slowest layer on the wafer",
    figure: node,
    note: `${formatSeconds(seconds)} a sample, modelled`,
  });
  const onclick = () => select(item, "summary");
  return html("button", { id: "slowest-modelled", class: "card", title: node, onclick }, lines);
}

function startSummary() {
  const count = (kind) => counted(items.filter((item) => item.kind === kind).length, kind);
  const shards = data.facts.find((fact) => fact.label === "Shards").figure;
  const counts = [...["node", "partition", "transfer"].map(count), counted(Number(shards), "shard")];
  byId("about").append(printable(joined(counts.join(", "), data.sizes, `flowrt ${data.version}`)));
  const facts = data.facts.filter((fact) => HEADLINE_FACTS.includes(fact.label));
  byId("summary").append(
    ...(data.modelled.length ? [slowestModelledCard()] : []),
    slowestCard(),
    ...facts.map((fact) => html("div", { class: "card", title: fact.note }, cardLines(fact))),
  );
}

function showFound() {
  const { query, found } = search;
  const place = found.indexOf(selection.item) + 1;
  const total = found.length.toLocaleString("en");
  const text = place ? `${place} of ${total}` : `${total} found${found.length ? ": press Enter" : ""}`;
  byId("found").value = query ? text : "";
}

function startSearch() {
  const box = byId("search");
  box.oninput = () => find(box.value);
  box.onkeydown = ({ key, shiftKey }) => {
    const { found } = search;
    if (key !== "Enter" || !found.length) return;
    const place = found.indexOf(selection.item);
    select(found.at(shiftKey ? Math.max(place, 0) - 1 : (place + 1) % found.length), "search");
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape") select(undefined, "keyboard");
    if (event.key === "/" && event.target !== box) {
      event.preventDefault();
      box.focus();
    }
  };
  onChange("search", showFound);
  onChange("select", showFound);
}

startSummary();
startSearch();
startFloorplans();
startTimeline();
startDetails();
startTable();
// Last, since it fits itself to the room that the others leave.
startGraph();
