// Bars on a time axis, drawn on a canvas: a run's wall time, and the wafer's modelled time.

const AXIS_HEIGHT = 20;
const BAR_HEIGHT = 18;
const LANE_GAP = 5;
const GUTTER = 150;
const RIGHT_MARGIN = 12;

/**
 * A bar has `start` and `end` in seconds, `top` and `height` in pixels, `fill`, `label` and
 * `about`. One that stands for nodes also has `choose`, `isSelected` and `isUnmatched`.
 */
class Track {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    onDrag(canvas, (dx) => this.look(this.from - dx / this.pixelsPerSecond, this.span));
    onZoom(canvas, (factor, x) => {
      const span = clamp(this.span / factor, 1e-7, this.seconds);
      const pivot = this.from + (x - GUTTER) / this.pixelsPerSecond;
      this.look(pivot - ((pivot - this.from) * span) / this.span, span);
    });
    canvas.addEventListener("click", (event) => this.barAt(event)?.choose?.());
    canvas.ondblclick = () => this.look(0, this.seconds);
    canvas.onpointermove = (event) => showTooltip(event, this.barAt(event)?.about());
    canvas.onpointerleave = (event) => showTooltip(event);
    new ResizeObserver(() => this.draw()).observe(canvas.parentElement);
    onChange("search", () => this.draw());
    onChange("select", () => this.showSelection());
  }

  show({ seconds, height, lanes, bars }) {
    Object.assign(this, { seconds: seconds || 1e-6, height, lanes, bars });
    this.canvas.style.height = `${height}px`;
    this.look(0, this.seconds);
  }

  look(from, span) {
    Object.assign(this, { from: clamp(from, 0, this.seconds - span), span });
    this.draw();
  }

  showSelection() {
    const bar = this.bars.find((each) => each.isSelected?.());
    const isAway = bar && (bar.end < this.from || bar.start > this.from + this.span);
    this.look(isAway ? bar.start - this.span / 2 : this.from, this.span);
  }

  get pixelsPerSecond() {
    return Math.max(1, this.canvas.clientWidth - GUTTER - RIGHT_MARGIN) / this.span;
  }

  barAt({ offsetX, offsetY }) {
    const time = this.from + (offsetX - GUTTER) / this.pixelsPerSecond;
    const row = this.bars.filter((bar) => offsetY >= bar.top && offsetY < bar.top + bar.height);
    const within = (slack) => row.find((bar) => bar.start - slack <= time && time <= bar.end + slack);
    return within(0) ?? within(2 / this.pixelsPerSecond);
  }

  draw() {
    const { canvas, pen, height, pixelsPerSecond } = this;
    const width = canvas.clientWidth;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${FONT_FAMILY}`;
    pen.textBaseline = "middle";
    const xOf = (time) => clamp(GUTTER + (time - this.from) * pixelsPerSecond, GUTTER, width);
    this.drawAxis(xOf);
    const visible = this.bars.filter((bar) => bar.end >= this.from && xOf(bar.start) < width);
    for (const isFaint of [true, false]) {
      pen.globalAlpha = isFaint ? 0.2 : 1;
      const layer = visible.filter((bar) => Boolean(bar.isUnmatched?.()) === isFaint);
      for (const bar of onePerPixel(layer, xOf)) this.drawBar(bar, xOf(bar.start), xOf(bar.end));
    }
    [pen.strokeStyle, pen.lineWidth] = ["#3538cd", 2];
    for (const bar of onePerPixel(visible.filter((each) => each.isSelected?.()), xOf)) {
      pen.strokeRect(xOf(bar.start), bar.top, xOf(bar.end) - xOf(bar.start), bar.height - 1);
    }
  }

  drawAxis(xOf) {
    const { pen } = this;
    const rough = 90 / this.pixelsPerSecond;
    const decade = 10 ** Math.floor(Math.log10(rough));
    const tick = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
    const [unit, name] = [[1, "s"], [1e-3, "ms"]].find(([size]) => this.seconds > 2 * size) ?? [1e-6, "µs"];
    for (let n = Math.ceil(this.from / tick); n * tick <= this.from + this.span; n++) {
      pen.fillStyle = "#e9ecf1";
      pen.fillRect(xOf(n * tick), 4, 1, this.height);
      pen.fillStyle = "#5b6577";
      const label = `${Number(((n * tick) / unit).toPrecision(9))} ${name}`;
      const left = xOf(n * tick) + 4;
      if (left + pen.measureText(label).width < this.canvas.clientWidth) pen.fillText(label, left, 11);
    }
    pen.fillStyle = "#5b6577";
    for (const { label, top } of this.lanes) pen.fillText(shorten(label, 24), 10, top + BAR_HEIGHT / 2);
  }

  drawBar(bar, left, right) {
    const { pen } = this;
    const width = right - left;
    pen.fillStyle = bar.fill;
    pen.fillRect(left, bar.top, Math.max(1, width > 3 ? width - 1 : width), bar.height - 1);
    const letters = Math.floor((width - 8) / 6);
    if (letters < 4 || bar.height < BAR_HEIGHT) return;
    pen.fillStyle = bar.ink ?? "#101828";
    const label = bar.label.length > letters ? `${bar.label.slice(0, letters - 1)}…` : bar.label;
    pen.fillText(printable(label), left + 4, bar.top + BAR_HEIGHT / 2, width - 8);
  }
}

/** Leave out each bar that ends in the same pixel as the one before it. */
function onePerPixel(bars, xOf) {
  const lastPixel = (bar) => Math.floor(xOf(bar.end));
  return bars.filter((bar, index) => {
    const before = bars[index - 1];
    return before?.top !== bar.top || lastPixel(before) !== lastPixel(bar);
  });
}

function showTooltip({ clientX, clientY }, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.textContent = lines.map(printable).join("\n");
  tooltip.style.left = `${clamp(clientX + 12, 0, innerWidth - tooltip.offsetWidth - 8)}px`;
  tooltip.style.top = `${clientY - tooltip.offsetHeight - 12}px`;
}

const partitionsByName = new Map(items.filter((i) => i.kind === "partition").map((i) => [i.name, i]));

function taskBar(task, top) {
  const partition = partitionsByName.get(task.name);
  const shard = task.shard !== null && `shard ${task.shard}`;
  const label = joined(`${task.name} on ${task.device}`, shard, partition && isSimulator(task.device) && "simulation");
  return {
    start: task.start, end: task.end, top, height: BAR_HEIGHT, label,
    fill: partition ? deviceColour(task.device) : "#667085",
    ink: "white",
    about: () => [label, formatSeconds(task.end - task.start)],
    choose: () => (partition ? select(partition, "timeline") : selectStep(steps[task.steps[0][0]], "timeline")),
  };
}

function stepBar([index, startNs, endNs], top, hottest) {
  const [step, start, end] = [steps[index], startNs / 1e9, endNs / 1e9];
  return {
    start, end, top, height: BAR_HEIGHT, label: step.op,
    // From the ramp's third colour up, since white would not show.
    fill: heatColour(hottest / 3 + (2 * step.seconds) / 3, hottest),
    about: () => [step.name, joined(step.op, formatSeconds(end - start))],
    choose: () => selectStep(step, "timeline"),
    isSelected: () => selection.steps.has(step),
    isUnmatched: () => !matches(step),
  };
}

function wallTime(run) {
  const hottest = slowestOf(steps)?.seconds;
  const topOf = (index) => AXIS_HEIGHT + index * (2 * BAR_HEIGHT + LANE_GAP);
  const lanes = run.lanes.flatMap((lane, index) =>
    [lane.worker.replace(/^\w+:\/\//, ""), `thread ${lane.thread}`].filter(Boolean)
      .map((label, line) => ({ label, top: topOf(index) + line * BAR_HEIGHT })),
  );
  const bars = run.lanes.flatMap((lane, index) => lane.tasks.flatMap((task) => [
    taskBar(task, topOf(index)),
    ...task.steps.map((event) => stepBar(event, topOf(index) + BAR_HEIGHT, hottest)),
  ]));
  return { seconds: run.seconds, height: topOf(run.lanes.length), lanes, bars };
}

function modelledTime() {
  const most = (key) => data.modelled.reduce((largest, step) => Math.max(largest, step[key]), 0);
  const lanes = most("lane") + 1;
  const height = clamp(54 / lanes, 4, BAR_HEIGHT);
  const bars = data.modelled.map((step) => ({
    start: step.start, end: step.end, top: AXIS_HEIGHT + step.lane * height, height,
    label: step.item?.detail ?? step.node,
    fill: step.epoch % 2 ? "#a6d8c9" : "#a9d3ee",
    about: () => [step.node, `${formatSeconds(step.seconds)}, modelled`],
    choose: () => select(step.item, "timeline"),
    isSelected: () => selection.items.has(step.item),
    isUnmatched: () => isUnmatched(step.item),
  }));
  const labels = [{ label: "modelled", top: AXIS_HEIGHT }];
  return { seconds: most("end"), height: AXIS_HEIGHT + lanes * height + LANE_GAP, lanes: labels, bars };
}

function startTimeline() {
  const [track, chooser] = [new Track(byId("timeline")), byId("run")];
  chooser.append(...data.runs.map(({ number, seconds, typical }) =>
    html("option", {}, joined(`Run ${number}`, formatSeconds(seconds), typical && "median")),
  ));
  chooser.selectedIndex = data.runs.findIndex((run) => run.typical);
  chooser.onchange = () => track.show(wallTime(data.runs[chooser.selectedIndex]));
  chooser.onchange();
  if (data.modelled.length) {
    byId("modelled-part").hidden = false;
    new Track(byId("modelled")).show(modelledTime());
  }
}
