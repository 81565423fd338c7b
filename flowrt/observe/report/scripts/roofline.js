// The roofline plot: each step's rate against its arithmetic for each byte, under the machine's limits.

const MOST_POINTS = 400;
const PLOT_MARGINS = { left: 48, right: 14, top: 22, bottom: 34 };

/** A Winograd convolution is plotted by the arithmetic that it really does. */
const flopsOf = (step) => step.flopsDone ?? step.flops;
const intensityOf = (step) => flopsOf(step) / step.bytes;
const rateOf = (step) => flopsOf(step) / step.seconds / 1e9;

/** A logarithmic axis of whole decades, which holds these values. */
function logAxis(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.max(low + 1, Math.ceil(Math.log10(Math.max(...values))));
  return {
    least: 10 ** low,
    most: 10 ** high,
    ticks: Array.from({ length: high - low + 1 }, (_, index) => Number(`1e${low + index}`)),
    at: (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
  };
}

function gridOf(x, y) {
  const [left, right, bottom, top] = [x.at(x.least), x.at(x.most), y.at(y.least), y.at(y.most)];
  return [
    ...x.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${x.at(tick)} ${top}V${bottom}` }),
      svg("text", { x: x.at(tick), y: bottom + 14, "text-anchor": "middle" }, `${tick}`),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("path", { class: "grid", d: `M${left} ${y.at(tick)}H${right}` }),
      svg("text", { x: left - 5, y: y.at(tick) + 4, "text-anchor": "end" }, `${tick}`),
    ]),
    svg("text", { x: 6, y: 13 }, "GFLOP/s"),
    svg("text", { x: (left + right) / 2, y: bottom + 28, "text-anchor": "middle" }, "FLOP for each byte read or written"),
  ];
}

/** `peaks` are pairs of a number type and its FLOP/s. */
function roofsOf(peaks, x, y) {
  const highest = Math.max(...peaks.map(([, peak]) => peak));
  const point = (intensity, rate) => [x.at(intensity), y.at(rate / 1e9)];
  const slopes = ["memory", "cache"].flatMap((level) => {
    const bandwidth = data.machine[`${level}_bytes_per_second`];
    const first = Math.max(x.least, (y.least * 1e9) / bandwidth);
    const [from, to] = [point(first, first * bandwidth), point(highest / bandwidth, highest)];
    const angle = (Math.atan2(to[1] - from[1], to[0] - from[0]) * 180) / Math.PI;
    const transform = `translate(${from}) rotate(${angle}) translate(10 -5)`;
    return [
      svg("path", { class: `roof ${level}`, d: `M${from}L${to}` }),
      svg("text", { class: "roof-label", transform }, `${level} ${formatRate(bandwidth, "B")}`),
    ];
  });
  const levels = peaks.flatMap(([dtype, peak]) => {
    const [from, to] = [point(peak / data.machine.cache_bytes_per_second, peak), point(x.most, peak)];
    const place = { class: "roof-label", x: to[0], y: to[1] - 5, "text-anchor": "end" };
    return [svg("path", { class: "roof", d: `M${from}L${to}` }), svg("text", place, `${dtype} ${formatRate(peak, "FLOP")}`)];
  });
  return [...slopes, ...levels];
}

function pointOf(step, x, y) {
  const classes = [step.kernelReason && "slow", selection.steps.has(step) && "selected", !matches(step) && "unmatched"];
  const about = [step.name, joined(step.op, formatSeconds(step.seconds), describeLimit(step))];
  return svg("circle", {
    class: classes.filter(Boolean).join(" "),
    cx: x.at(intensityOf(step)),
    cy: y.at(rateOf(step)),
    r: 3 + 16 * Math.sqrt(step.share),
    "data-name": step.name,
    onclick: () => selectStep(step, "roofline"),
    onpointermove: (event) => showTooltip(event, about),
    onpointerleave: showTooltip,
  });
}

function drawRoofline(plotted) {
  const { width, height } = byId("roofline").getBoundingClientRect();
  const { flops_per_second: flops, memory_bytes_per_second: memory, cache_bytes_per_second: cache } = data.machine;
  const used = new Set(["float32", ...plotted.map((step) => step.dtype)]);
  const peaks = Object.entries(flops).filter(([dtype]) => used.has(dtype));
  const ridges = peaks.flatMap(([, peak]) => [peak / cache / 2, (2 * peak) / memory]);
  const { left, right, top, bottom } = PLOT_MARGINS;
  const x = logAxis([...plotted.map(intensityOf), ...ridges], left, width - right);
  const rates = [...plotted.map(rateOf), ...peaks.flatMap(([, peak]) => [peak / 2e10, peak / 0.8e9])];
  const y = logAxis(rates, height - bottom, top);
  const isSelected = (step) => selection.steps.has(step);
  const points = plotted.toSorted((a, b) => isSelected(a) - isSelected(b)).map((step) => pointOf(step, x, y));
  byId("roofline").replaceChildren(...gridOf(x, y), ...points, ...roofsOf(peaks, x, y));
}

function startRoofline() {
  if (!viewNamed("roofline")) return;
  const computing = steps.filter((step) => step.limit && step.flops);
  const plotted = computing.sort((a, b) => b.seconds - a.seconds).slice(0, MOST_POINTS);
  const { processor, threads } = data.machine;
  const which = plotted.length < computing.length ? `The slowest ${MOST_POINTS} steps` : "Steps";
  byId("machine").append(printable(
    `${processor}, measured on ${counted(threads, "thread")}. ${which} that compute; larger circles take longer.`,
  ));
  const draw = () => drawRoofline(plotted);
  new ResizeObserver(draw).observe(byId("roofline-view"));
  onChange("select", draw);
  onChange("search", draw);
}
