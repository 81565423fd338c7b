// The sortable tables. Only the rows in view exist as elements.

const ROW_HEIGHT = 24;
const SPARE_ROWS = 6;
const CELL_FONT = "12px";
const CELL_PADDING = 8;
const KERNEL_MARK_WIDTH = 54;

const TIME_COLUMN = { key: "seconds", title: "Time", width: 58, show: formatSeconds };
const FIGURES = [
  TIME_COLUMN,
  { key: "share", title: "Share", width: 50, show: formatShare },
  { key: "spread", title: "Spread", width: 48, show: formatSpread },
  ...(data.simulator ? [] : [
    { key: "rate", title: "GFLOP/s", width: 54, show: (rate) => (rate ? rate.toFixed(1) : "") },
  ]),
  { key: "bytes", title: "Bytes", width: 60, show: formatBytes },
  ...(viewNamed("roofline") ? [
    { key: "nearness", title: "Limit", width: 42, show: (share) => (share ? formatPercent(share) : "") },
  ] : []),
];
// The names need the room more than an operator that takes little of the time.
const longestOperator = Math.max(...operators.filter(({ share }) => share > 0.05).map(({ name }) => textWidth(name, CELL_FONT)));
const OPERATOR_COLUMN = { key: "op", title: "Operator", width: clamp(Math.ceil(longestOperator) + CELL_PADDING, 84, 124), isText: true };
const nameColumn = (title) => ({ key: "name", title, isText: true });
const MEASURED_NOTE = data.simulator
  ? `Times on ${data.simulator} are the simulator's.`
  : `Median times${SUMMED && `, ${SUMMED}`}.`;

const groupTab = (kind, title) => ({
  id: `${kind}s`,
  title: `${title}s`,
  note: MEASURED_NOTE,
  rows: GROUPS[kind],
  columns: [nameColumn(title), { key: "count", title: "Steps", width: 46, show: String }, ...FIGURES],
  choose: (row) => selectGroup(kind, row, "table"),
  isSelected: (row) => (selection.group ? selection.group.row === row : row.name === selectedName(kind)),
  matches: (row) => matches(row) || row.steps.every(matches),
});

const selectedName = (kind) => (kind === "scope" ? selection.item?.name : selection.step?.op);

const TABS = [
  data.modelled.length && {
    id: "modelled",
    title: `On ${data.simulator}`,
    note: "Modelled times of one sample.",
    rows: data.modelled,
    columns: [
      nameColumn("Kernel"),
      { key: "epoch", title: "Epoch", width: 50, show: (epoch) => `${epoch + 1}` },
      { key: "start", title: "Start", width: 70, show: formatSeconds },
      { ...TIME_COLUMN, width: 70 },
    ],
    choose: ({ item }) => select(item, "table"),
    isSelected: ({ item }) => selection.items.has(item),
    matches: (row) => matches(row.item ?? row),
  },
  {
    id: "nodes",
    title: "Nodes",
    note: MEASURED_NOTE,
    rows: steps,
    columns: [nameColumn("Node"), OPERATOR_COLUMN, ...FIGURES],
    choose: (step) => selectStep(step, "table"),
    isSelected: (step) => selection.steps.has(step),
    matches,
  },
  groupTab("operator", "Operator"),
  groupTab("scope", "Scope"),
].filter(Boolean);

/** `cursor` is the row that the arrow keys move from. */
const table = { tab: TABS[0], key: "seconds", descending: true, rows: [], cursor: undefined };
const tableBody = byId("table-body");
const markTab = makeTabs(byId("tabs"), TABS, showTab);

function showTab(tab) {
  Object.assign(table, { tab, key: "seconds", descending: true });
  markTab(tab);
  byId("table-note").textContent = tab.note;
  const widths = tab.columns.map(({ width }) => (width ? `${width}px` : "minmax(0, 1fr)"));
  byId("table").style.cssText = `--columns: ${widths.join(" ")}; --row: ${ROW_HEIGHT}px`;
  arrangeTable();
  announce("tab");
}

function arrangeTable() {
  const { tab, key, descending } = table;
  const { isText } = tab.columns.find((column) => column.key === key);
  const compare = isText ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  table.rows = tab.rows.filter(tab.matches);
  table.rows.sort((a, b) => (descending ? -1 : 1) * compare(a[key], b[key]));
  table.largestShare = slowestOf(table.rows)?.share;
  byId("table-head").replaceChildren(...tab.columns.map(heading));
  tableBody.scrollTop = 0;
  drawRows();
}

function heading({ key, title, isText }) {
  const onclick = () => {
    Object.assign(table, { key, descending: key === table.key ? !table.descending : !isText });
    arrangeTable();
    byId("table-head").querySelector("[aria-sort] button").focus();
  };
  const order = key !== table.key ? undefined : table.descending ? "descending" : "ascending";
  const attributes = { role: "columnheader", class: isText ? "text" : undefined, "aria-sort": order };
  return html("div", attributes, html("button", { onclick, tabindex: order ? 0 : -1 }, title));
}

/** A step on a slow kernel is marked with that kernel's name. */
function nameCell(row, width) {
  const mark = row.kernelReason && html("mark", { title: row.kernelReason }, row.kernel);
  const name = fitPath(row.name, width - (mark ? KERNEL_MARK_WIDTH : 0), CELL_FONT);
  return html("div", { role: "gridcell", class: "text clip", title: row.name }, html("bdi", { dir: "ltr" }, name), mark);
}

function cell(row, { key, show, isText }) {
  if (isText) return html("div", { role: "gridcell", class: "text clip", title: row[key] }, row[key]);
  const style = key === "share" ? `--share: ${formatShare(row.share / table.largestShare)}` : undefined;
  const title = key === "nearness" && row.limit ? describeLimit(row) : undefined;
  return html("div", { role: "gridcell", class: key, style, title }, show(row[key]));
}

function drawRows() {
  const { rows, tab } = table;
  const backdrop = rows.length
    ? html("div", { style: `height: ${rows.length * ROW_HEIGHT}px` })
    : html("p", { class: "empty" }, search.query ? "No rows match." : `No ${tab.id}.`);
  // The scroll bar comes and goes with the backdrop, and the names have what width is left.
  if (tableBody.firstChild) tableBody.firstChild.replaceWith(backdrop);
  else tableBody.append(backdrop);
  byId("table-head").style.marginRight = `${tableBody.offsetWidth - tableBody.clientWidth}px`;
  const nameWidth = byId("table-head").firstChild.clientWidth - CELL_PADDING;
  const first = Math.max(0, Math.floor(tableBody.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const count = Math.ceil(tableBody.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
  const inView = rows.slice(first, first + count).map((row, offset) =>
    html("div", {
      role: "row",
      class: tab.isSelected(row) ? "selected" : undefined,
      "aria-selected": tab.isSelected(row),
      style: `top: ${(first + offset) * ROW_HEIGHT}px`,
      onclick: () => chooseRow(row),
    }, nameCell(row, nameWidth), tab.columns.slice(1).map((column) => cell(row, column))),
  );
  tableBody.replaceChildren(backdrop, ...inView);
}

function chooseRow(row) {
  table.cursor = row;
  table.tab.choose(row);
}

function scrollToRow(index) {
  const top = index * ROW_HEIGHT;
  tableBody.scrollTop = clamp(tableBody.scrollTop, top + ROW_HEIGHT - tableBody.clientHeight, top);
}

function stepThroughRows(event) {
  const { rows, cursor } = table;
  const page = Math.floor(tableBody.clientHeight / ROW_HEIGHT);
  const index = placeAfter(event.key, rows.indexOf(cursor), rows.length, page);
  if (index === undefined) return;
  event.preventDefault();
  scrollToRow(index);
  chooseRow(rows[index]);
}

function startTable() {
  tableBody.onscroll = drawRows;
  tableBody.onkeydown = stepThroughRows;
  onArrows(byId("table-head"), "button");
  new ResizeObserver(drawRows).observe(byId("table"));
  onChange("search", arrangeTable);
  onChange("select", (source) => {
    if (source !== "table") {
      table.cursor = table.rows.find(table.tab.isSelected);
      if (table.cursor) scrollToRow(table.rows.indexOf(table.cursor));
    }
    drawRows();
  });
  showTab(TABS[0]);
}
