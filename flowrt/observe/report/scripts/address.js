// Keep the selection, the search, the tabs and the theme in the URL, so that a link reopens them.

const sameName = (item) => items.filter((other) => other.name === item.name);

function selectionFields() {
  const { item, step, group, removed } = selection;
  if (group) return { [group.kind]: group.row.name };
  if (removed) return { removed: removed.name };
  if (!item) return { step: step?.name };
  return { item: item.name, nth: sameName(item).indexOf(item), step: step !== item.step && step?.name };
}

function writeAddress() {
  const fields = {
    ...selectionFields(),
    search: byId("search").value,
    table: table.tab !== TABS[0] && table.tab.id,
    view: currentView !== VIEWS[0] && currentView.id,
    theme: chosenTheme,
  };
  const text = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  if (text !== location.hash.slice(1)) history.replaceState(null, "", `#${text}`);
}

/** Names that this report lacks are ignored, since the link may be to an earlier one. */
function readSelection(fields) {
  const named = (rows, key) => rows.find((row) => row.name === fields.get(key));
  for (const [kind, rows] of Object.entries(GROUPS)) {
    if (named(rows, kind)) return selectGroup(kind, named(rows, kind), "address");
  }
  if (named(removedNodes, "removed")) return selectRemoved(named(removedNodes, "removed"), "address");
  const item = fields.get("item") ? sameName({ name: fields.get("item") })[Number(fields.get("nth"))] : undefined;
  return select(item, "address", named(steps, "step"));
}

function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  setTheme(fields.get("theme"));
  showView(VIEWS.find((view) => view.id === fields.get("view")) ?? VIEWS[0]);
  showTab(TABS.find((tab) => tab.id === fields.get("table")) ?? TABS[0]);
  byId("search").value = fields.get("search") ?? "";
  find(byId("search").value);
  readSelection(fields);
}

function startAddress() {
  if (location.hash) readAddress();
  addEventListener("hashchange", readAddress);
  // Browsers limit how often a page may change its address, and a held key would pass that.
  let pending;
  for (const kind of ["select", "search", "tab", "theme"]) {
    onChange(kind, () => {
      clearTimeout(pending);
      pending = setTimeout(writeAddress, 100);
    });
  }
}
