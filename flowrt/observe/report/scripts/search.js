// Search: it filters the table, fades the pictures, and steps through what it finds.

const search = { query: "", found: [], place: -1, holders: new Set() };

/** PyTorch writes `layer.0.dense` for the scope `layer.0/dense`, and starts names with `node_`. */
const searchable = (text) => text.toLowerCase().replaceAll(".", "/").replaceAll("node_", "");

/** Whether an item, a removed node or a row of the table matches the search. */
function matches(thing) {
  if (!search.query) return true;
  const { name, op, detail, device, partition, kernel, origins } = thing;
  thing.searchText ??= searchable([name, op, detail, device, partition, kernel, ...(origins ?? [])].join("\0"));
  return thing.searchText.includes(search.query);
}

/** Where a file repeats a name, as the branches of an If do, the later ones end in `#1` and so on. */
const isExact = (name) =>
  name.length >= search.query.length && [name, name.replace(/#\d+$/, "")].map(searchable).includes(search.query);

/**
 * The order of the results. A rewrite's helper, such as a Transpose, has the same origins as the
 * fused step. What is skipped lies in a subgraph that did not run.
 */
const RANKS = Object.fromEntries([
  "scope", "named", "fusedInto", "namedButSkipped", "namedButRemoved", "partOfName", "helper", "skipped", "removed",
].map((name, rank) => [name, rank]));

function rankOf(item) {
  if (isExact(item.name)) return item.isSkipped ? RANKS.namedButSkipped : RANKS.named;
  if (item.isSkipped) return RANKS.skipped;
  if (item.isMadeUp && item.kind === "node") return RANKS.helper;
  return item.origins?.some(isExact) ? RANKS.fusedInto : RANKS.partOfName;
}

function findItems() {
  const found = [];
  for (const item of items) {
    const step = item.owned.find(matches);
    if (isGroup(item) ? isExact(item.name) : step || matches(item)) {
      const rank = rankOf(item);
      const shown = !step || (item.step && matches(item.step)) ? item.step : step;
      found.push({ item, rank, choose: () => select(item, "search", shown) });
    }
  }
  return found;
}

function findOthers() {
  const removed = removedNodes.filter(matches).map((node) => (
    { rank: isExact(node.name) ? RANKS.namedButRemoved : RANKS.removed, choose: () => selectRemoved(node, "search") }
  ));
  const whole = scopes.filter((row) => isExact(row.name)).map((row) => (
    { rank: RANKS.scope, choose: () => selectGroup("scope", row, "search") }
  ));
  return [...removed, ...whole];
}

function find(text) {
  search.query = searchable(text.trim());
  const found = search.query ? [...findItems(), ...findOthers()] : [];
  const slower = (a, b) => (a.rank === RANKS.helper ? b.item.seconds - a.item.seconds : 0);
  Object.assign(search, { found: found.sort((a, b) => a.rank - b.rank || slower(a, b)), place: -1 });
  search.holders = new Set(found.map(({ item }) => item).filter(Boolean));
  // A set's loop also visits what is added during it, so this climbs to the root.
  for (const { parent } of search.holders) if (parent) search.holders.add(parent);
  announce("search");
}

const isUnmatched = (item) => Boolean(search.query) && !search.holders.has(item);

function showFound() {
  const { query, found, place } = search;
  const total = found.length.toLocaleString("en");
  const text = place >= 0 ? `${place + 1} of ${total}` : `${total} found${found.length ? ": press Enter" : ""}`;
  byId("found").value = query ? text : "";
}

function startSearch() {
  const box = byId("search");
  box.oninput = () => find(box.value);
  box.onkeydown = ({ key, shiftKey }) => {
    const { found, place } = search;
    if (key !== "Enter" || !found.length) return;
    search.place = (shiftKey ? Math.max(place, 0) + found.length - 1 : place + 1) % found.length;
    found[search.place].choose();
    showFound();
  };
  onChange("search", showFound);
}
