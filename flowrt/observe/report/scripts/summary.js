// The header, and the cards under it.

const factNamed = (label) => data.facts.find((fact) => fact.label === label);

function card({ label, figure, note: remark }, attributes = {}) {
  return html(
    attributes.onclick ? "button" : "div",
    { class: "card", title: remark, ...attributes },
    html("span", { class: "label clip" }, label),
    html("span", { class: "figure clip" }, figure),
    html("span", { class: "note clip" }, remark.split(";")[0]),
  );
}

/** A card whose figure is a name, which is cut to fit it. */
function namedCard(fact, id, onclick) {
  const element = card(fact, { id, class: "card named", title: fact.figure, onclick });
  const figure = element.querySelector(".figure");
  const fit = () => (figure.textContent = fitPath(fact.figure, figure.clientWidth, "600 13px"));
  new ResizeObserver(fit).observe(figure);
  return element;
}

function measuredCards() {
  const step = slowestOf(steps);
  if (!step) return [html("div", { class: "card" }, "No node runs: the outputs are inputs or constants.")];
  const remark = joined(formatSeconds(step.seconds), SUMMED, formatShare(step.share), `${step.op} on ${step.device}`);
  const slowest = { label: "Slowest layer", figure: step.name, note: remark };
  const facts = ["Run", "Of the limit", "Scheduling overhead", "Parallelism", "Peak memory"].map(factNamed);
  return [
    namedCard(slowest, "slowest", () => selectStep(step, "summary")),
    ...facts.filter(Boolean).map((fact) => card(fact)),
  ];
}

function modelledCards() {
  const throughput = factNamed("Modelled throughput");
  const showLimit = () => {
    select(items[data.bottleneck[0]], "summary");
    announce("limit");
  };
  return [
    card(factNamed("Modelled latency")),
    namedCard(factNamed("Modelled bottleneck"), "bottleneck", showLimit),
    ...(throughput ? [card(throughput)] : []),
    card(factNamed("Simulator's time"), { class: "card aside" }),
  ];
}

function startSummary() {
  const count = (kind) => counted(items.filter((item) => item.kind === kind).length, kind);
  const counts = [...["node", "partition", "transfer"].map(count), counted(data.shards, "shard")];
  const about = printable(joined(counts.join(", "), data.sizes, `flowrt ${data.version}`));
  Object.assign(byId("about"), { textContent: about, title: about });
  byId("summary").append(...(factNamed("Run") ? measuredCards() : modelledCards()));
}
