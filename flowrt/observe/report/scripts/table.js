// The sortable table. Only the rows in view exist as elements.

const ROW_HEIGHT = 26;
const SPARE_ROWS = 6;

const FIGURES = [
  { key: "seconds", title: "Time", show: formatSeconds },
  { key: "share", title: "Share", show: formatShare },
  { key: "spread", title: "Spread", show: formatSpread },
  { key: "rate", title: "GFLOP/s", show: (rate) => (rate ? rate.toFixed(1) : "") },
  { key: "bytes", title: "Bytes", show: formatBytes },
];
const nameColumn = (title) => ({ key: "name", title, isText: true });
const COUNT_COLUMN = { key: "nodes", title: "Nodes", show: String };

const TABS = [
  {
    title: "Nodes",
    rows: steps,
    columns: [
      nameColumn("Node"),
      { key: "op", title: "Operator", isText: true },
      { key: "kernel", title: "Kernel", isText: true },
      ...FIGURES,
    ],
    choose: (step) => selectStep(step, "table"),
    isSelected: (step) => selection.steps.has(step),
  },
  {
    title: "Operators",
    rows: rowsOf(data.operators),
    columns: [nameColumn("Operator"), COUNT_COLUMN, ...FIGURES],
    choose: ({ name }) => selectStep(slowestOf(steps.filter((step) => step.op === name)), "table"),
    isSelected: ({ name }) => selection.step?.op === name,
  },
  {
    title: "Scopes",
    rows: rowsOf(data.scopes),
    columns: [nameColumn("Scope"), COUNT_COLUMN, ...FIGURES],
    choose: ({ name }) => select(itemForScope(name), "table"),
    isSelected: ({ name }) => isInScope(selection.item?.name ?? "", name),
  },
  data.modelled.length && {
    title: "Wafer kernels, modelled",
    rows: data.modelled,
    columns: [
      nameColumn("Node"),
      { key: "epoch", title: "Epoch", show: String },
      { key: "start", title: "Start", show: formatSeconds },
      FIGURES[0],
    ],
    choose: ({ item }) => select(item, "table"),
    isSelected: ({ item }) => selection.items.has(item),
  },
].filter(Boolean);

const table = { tab: TABS[0], key: "seconds", descending: true, rows: [] };
const tableBody = byId("table-body");

function isInScope(name, scope) {
  return name === scope || name.startsWith(`${scope}/`) || name.startsWith(`${scope}.`);
}

/** A scope may be cut by partitions, or be too small to have a box. Take its slowest part. */
function itemForScope(scope) {
  const named = items.filter((item) => item.kind === "scope" || item.kind === "node");
  return slowestOf(named.filter((item) => isInScope(item.name, scope)));
}

function arrangeTable() {
  const { tab, key, descending } = table;
  const { isText } = tab.columns.find((column) => column.key === key);
  const compare = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  table.rows = tab.rows.filter(matches);
  table.rows.sort((a, b) => (descending ? -1 : 1) * compare(a[key], b[key]));
  table.largestShare = slowestOf(table.rows)?.share;
  byId("table").style.setProperty("--figures", tab.columns.length - 2);
  byId("tabs").replaceChildren(...TABS.map(tabButton));
  byId("table-head").replaceChildren(...tab.columns.map(heading));
  tableBody.scrollTop = 0;
  drawRows();
}

function tabButton(tab) {
  const onclick = () => {
    Object.assign(table, { tab, key: "seconds", descending: true });
    arrangeTable();
    byId("tabs").querySelector("[aria-selected=true]").focus();
  };
  return html("button", { role: "tab", "aria-selected": tab === table.tab, onclick }, tab.title);
}

function heading({ key, title, isText }) {
  const onclick = () => {
    Object.assign(table, { key, descending: key === table.key ? !table.descending : !isText });
    arrangeTable();
    byId("table-head").querySelector("[aria-sort] button").focus();
  };
  const order = key !== table.key ? undefined : table.descending ? "descending" : "ascending";
  const attributes = { role: "columnheader", class: isText ? "text" : undefined, "aria-sort": order };
  return html("div", attributes, html("button", { onclick }, title));
}

function cell(row, { key, show, isText }) {
  if (isText) {
    const look = `text clip ${key === "name" ? "tail" : ""}`;
    return html("div", { role: "cell", class: look, title: row[key] }, html("bdi", { dir: "ltr" }, row[key]));
  }
  const style = key === "share" ? `--share: ${formatShare(row.share / table.largestShare)}` : undefined;
  return html("div", { role: "cell", class: key, style }, show(row[key]));
}

function drawRows() {
  const { rows, tab } = table;
  const first = Math.max(0, Math.floor(tableBody.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const count = Math.ceil(tableBody.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
  const inView = rows.slice(first, first + count).map((row, offset) =>
    html("div", {
      role: "row",
      class: tab.isSelected(row) ? "selected" : undefined,
      style: `top: ${(first + offset) * ROW_HEIGHT}px`,
      onclick: () => tab.choose(row),
    }, tab.columns.map((column) => cell(row, column))),
  );
  const backdrop = rows.length
    ? html("div", { style: `height: ${rows.length * ROW_HEIGHT}px` })
    : html("p", { class: "empty" }, `No ${tab.title.toLowerCase()}${search.query ? " match" : ""}.`);
  tableBody.replaceChildren(backdrop, ...inView);
  byId("table-head").style.marginRight = `${tableBody.offsetWidth - tableBody.clientWidth}px`;
}

function scrollToRow(index) {
  const top = index * ROW_HEIGHT;
  tableBody.scrollTop = clamp(tableBody.scrollTop, top + ROW_HEIGHT - tableBody.clientHeight, top);
}

function stepThroughRows(event) {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!direction || !table.rows.length || table.tab !== TABS[0]) return;
  event.preventDefault();
  const index = clamp(table.rows.indexOf(selection.step) + direction, 0, table.rows.length - 1);
  scrollToRow(index);
  table.tab.choose(table.rows[index]);
}

function startTable() {
  tableBody.onscroll = drawRows;
  tableBody.onkeydown = stepThroughRows;
  new ResizeObserver(drawRows).observe(byId("table"));
  onChange("search", arrangeTable);
  onChange("select", (source) => {
    const index = table.rows.findIndex(table.tab.isSelected);
    if (source !== "table" && index >= 0) scrollToRow(index);
    drawRows();
  });
  arrangeTable();
}
