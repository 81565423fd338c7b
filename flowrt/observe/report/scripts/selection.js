// The selection, which all views share. It is an item, a set of steps, or a node that was removed.

const selection = { items: new Set(), steps: new Set() };

/** `source` names the view that was used, which need not scroll to what it already shows. */
function setSelection(chosen, source) {
  const nothing = { item: undefined, step: undefined, group: undefined, removed: undefined };
  Object.assign(selection, nothing, { items: new Set(), steps: new Set() }, chosen);
  announce("select", source);
}

function select(item, source, step = item?.step) {
  const held = item ? inside(item) : [];
  const ran = item && isGroup(item) ? held.flatMap((each) => each.owned) : [step].filter(Boolean);
  setSelection({ item, step, items: new Set(held), steps: new Set(ran) }, source);
}

const selectStep = (step, source) => select(step.item, source, step);
const selectRemoved = (removed, source) => setSelection({ removed }, source);

const adviceGroups = data.advice.map(({ title, steps: places }) => ({ name: title, ...totalOf(stepsAt(places)) }));
/** The sets of steps that can be selected, by their kind. */
const GROUPS = { scope: scopes, operator: operators, advice: adviceGroups };

/** A scope's boxes: one in each partition that it reaches into, unless it has one node there. */
const boxesOfScope = (name) =>
  items.filter((item) => item.kind === "scope" && item.name === name && !ancestors(item).some((a) => a.name === name));

/** Select a row of `GROUPS`. The graph shows its slowest part. */
function selectGroup(kind, row, source) {
  const boxes = kind === "scope" ? boxesOfScope(row.name) : [];
  const owners = row.steps.map((step) => step.item).filter(Boolean);
  setSelection({
    group: { kind, row },
    item: slowestOf(boxes.length ? boxes : owners),
    items: new Set([...boxes.flatMap(inside), ...owners]),
    steps: new Set(row.steps),
  }, source);
}
