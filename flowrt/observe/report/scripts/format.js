// Quantities and names as text. The quantities must read as flowrt/display/units.py writes them.
// The scripts in this folder are joined into one module, so they share their top-level names.

function scaled(quantity, units) {
  // Ties round up, whatever the error in a sum.
  let [amount, unit] = [quantity * (1 + 1e-12), 0];
  while (amount >= 999.5 && unit < units.length - 1) {
    amount /= 1000;
    unit += 1;
  }
  const figure = amount >= 999.5 ? Math.round(amount).toLocaleString("en") : Number(amount.toPrecision(3));
  return `${figure} ${units[unit]}`;
}

const formatSeconds = (seconds) => scaled(seconds * 1e6, ["µs", "ms", "s"]);
const formatBytes = (count) => scaled(count, ["B", "kB", "MB", "GB"]);
const formatFlops = (count) => scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP"]);
const formatRate = (rate, unit) => scaled(rate, ["", "k", "M", "G", "T"].map((size) => `${size}${unit}/s`));
const formatShare = (share) => `${(100 * share).toFixed(1)}%`;
const formatPercent = (share) => `${(100 * share).toFixed(0)}%`;
const formatSpread = (spread) => `±${formatPercent(spread)}`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const sumOf = (things, key) => things.reduce((sum, thing) => sum + (thing[key] ?? 0), 0);

/** Spell out control characters, and those that reorder the text around them. */
function printable(text) {
  return text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (mark) =>
    mark === "\n" ? "\\n" : `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

function shorten(text, length) {
  const letters = [...printable(text)];
  if (letters.length > length) letters.splice(length / 3, letters.length - length + 1, "…");
  return letters.join("");
}

const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, font) {
  ruler.font = `${font} ${FONT_FAMILY}`;
  return ruler.measureText(text).width;
}

const MOST_SCOPES = 24;

/** A path cut down to a width. Numbered scopes go last, since they tell a layer from the next. */
function fitPath(path, width, font) {
  const whole = printable(path);
  const fits = (text) => textWidth(text, font) <= width;
  if (fits(whole)) return whole;
  const parts = whole.split(whole.includes("/") ? /(?=\/)/ : /(?=\.\D)/).slice(-MOST_SCOPES);
  const scopes = [...parts.keys()].slice(0, -1);
  const numbered = scopes.filter((place) => /\d/.test(parts[place]));
  const plain = scopes.filter((place) => !numbered.includes(place));
  const text = () => parts.join("").replace(/(\/?…)+/g, "/…").replace(/^\/…\/?/, "…/");
  for (const place of [...plain, ...numbered.slice(1).reverse()]) {
    parts[place] = "…";
    if (fits(text())) return text();
  }
  const last = parts.at(-1);
  for (let length = Math.min(last.length, Math.floor(width / 4)); length > 6 && !fits(text()); length--) {
    parts[parts.length - 1] = shorten(last, length);
  }
  return text();
}
