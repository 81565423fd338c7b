// What the details panel shows while nothing is selected: advice, and the figures of the whole run.

const note = (text) => text && html("span", { class: "note" }, text);
const link = (text, onclick) => html("button", { class: "link", onclick }, text);

/** A list of labels with their values. Those with nothing to say are left out. */
function definitions(rows) {
  const shown = rows.filter(([, value]) => [value].flat().some(Boolean));
  return html("dl", {}, shown.flatMap(([label, value]) => [html("dt", {}, label), html("dd", {}, value)]));
}

/** What stands between backquotes is a command. */
const withCode = (text) => text.split("`").map((part, place) => (place % 2 ? html("code", {}, part) : part));

function adviceEntry({ title, evidence, option, saving }, place) {
  const group = adviceGroups[place];
  const heading = group.count ? link(title, () => selectGroup("advice", group, "details")) : html("span", {}, title);
  return html("div", { class: "advice" }, [
    heading,
    note(saving && `saves ${saving}`),
    html("p", { class: "evidence" }, evidence),
    html("p", {}, withCode(option)),
  ]);
}

function overview() {
  const nothing = html("p", {}, "No option is likely to save more than a few per cent.");
  return [
    data.noise && html("p", { class: "warning", role: "alert" }, data.noise),
    html("h3", {}, "What would save most"),
    ...(data.advice.length ? data.advice.map(adviceEntry) : [nothing]),
    ...data.placement.flatMap(([title, lines]) => [
      html("h3", {}, title),
      ...lines.map((line) => html("p", {}, line)),
    ]),
    html("h3", {}, "The whole run"),
    definitions(data.facts.map((fact) => [fact.label, [fact.figure, note(fact.note)]])),
  ];
}
