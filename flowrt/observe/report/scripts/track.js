// Bars on a time axis, drawn on a canvas. The lanes scroll under the axis.

const AXIS_HEIGHT = 18;
const GUTTER = 104;
const RIGHT_MARGIN = 10;
const LEAST_LABELLED_BAR = 13;

/**
 * A bar has `start` and `end` in seconds, `top` and `height` in pixels, `fill`, `label` and
 * `about`. One that stands for nodes also has `choose`, `isSelected` and `isUnmatched`.
 */
class Track {
  constructor(canvas) {
    Object.assign(this, { canvas, scroller: canvas.parentElement, pen: canvas.getContext("2d") });
    const { scroller } = this;
    onDrag(canvas, (dx, dy) => {
      scroller.scrollTop -= dy;
      this.pan(-dx);
    });
    const wantsZoom = (event) => event.ctrlKey || event.metaKey || scroller.scrollHeight <= scroller.clientHeight;
    onZoom(canvas, (factor, x) => this.zoom(factor, x), wantsZoom);
    canvas.addEventListener("click", (event) => this.barAt(event)?.choose?.());
    canvas.ondblclick = () => this.look(0, this.seconds);
    canvas.onpointermove = (event) => showTooltip(event, this.barAt(event)?.about());
    canvas.onpointerleave = (event) => showTooltip(event);
    scroller.onscroll = () => this.draw();
    scroller.onkeydown = ({ key }) => this.pan({ ArrowLeft: -80, ArrowRight: 80 }[key] ?? 0);
    new ResizeObserver(() => this.draw()).observe(scroller);
    onChange("search", () => this.draw());
    onChange("select", () => this.showSelection());
  }

  show({ seconds, height, lanes, bars }) {
    Object.assign(this, { seconds: seconds || 1e-6, height, lanes, bars });
    this.colours = Object.fromEntries(["ink", "soft", "line", "panel", "accent"].map((n) => [n, themeColour(n)]));
    this.canvas.style.height = `${height}px`;
    this.look(0, this.seconds);
  }

  look(from, span) {
    Object.assign(this, { from: clamp(from, 0, this.seconds - span), span });
    this.draw();
  }

  pan(pixels) {
    this.look(this.from + pixels / this.pixelsPerSecond, this.span);
  }

  zoom(factor, x = (GUTTER + this.canvas.clientWidth) / 2) {
    const span = clamp(this.span / factor, 1e-7, this.seconds);
    const pivot = this.from + (x - GUTTER) / this.pixelsPerSecond;
    this.look(pivot - ((pivot - this.from) * span) / this.span, span);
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
    const { canvas, pen, height, pixelsPerSecond, colours } = this;
    const width = canvas.clientWidth;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${FONT_FAMILY}`;
    pen.textBaseline = "middle";
    const xOf = (time) => clamp(GUTTER + (time - this.from) * pixelsPerSecond, GUTTER, width);
    const ticks = this.ticks();
    pen.fillStyle = colours.line;
    for (const { time } of ticks) pen.fillRect(xOf(time), 0, 1, height);
    pen.fillStyle = colours.soft;
    for (const { label, middle } of this.lanes) pen.fillText(shorten(label, 16), 8, middle, GUTTER - 12);
    const visible = this.bars.filter((bar) => bar.end >= this.from && xOf(bar.start) < width);
    for (const isFaint of [true, false]) {
      pen.globalAlpha = isFaint ? 0.2 : 1;
      const layer = visible.filter((bar) => Boolean(bar.isUnmatched?.()) === isFaint);
      for (const bar of onePerPixel(layer, xOf)) this.drawBar(bar, xOf(bar.start), xOf(bar.end));
    }
    [pen.strokeStyle, pen.lineWidth] = [colours.accent, 2];
    for (const bar of onePerPixel(visible.filter((each) => each.isSelected?.()), xOf)) {
      pen.strokeRect(xOf(bar.start), bar.top, xOf(bar.end) - xOf(bar.start), bar.height - 1);
    }
    this.drawAxis(ticks, xOf);
  }

  ticks() {
    const rough = 70 / this.pixelsPerSecond;
    const decade = 10 ** Math.floor(Math.log10(rough));
    const tick = decade * [1, 2, 5, 10].find((factor) => decade * factor >= rough);
    const [unit, name] = [[1, "s"], [1e-3, "ms"]].find(([size]) => this.seconds > 2 * size) ?? [1e-6, "µs"];
    const ticks = [];
    for (let n = Math.ceil(this.from / tick); n * tick <= this.from + this.span; n++) {
      ticks.push({ time: n * tick, label: `${Number(((n * tick) / unit).toPrecision(9))} ${name}` });
    }
    return ticks;
  }

  drawAxis(ticks, xOf) {
    const { pen, colours } = this;
    const [top, width] = [this.scroller.scrollTop, this.canvas.clientWidth];
    pen.fillStyle = colours.panel;
    pen.fillRect(0, top, width, AXIS_HEIGHT - 1);
    pen.fillStyle = colours.soft;
    for (const { time, label } of ticks) {
      if (xOf(time) + pen.measureText(label).width < width) pen.fillText(label, xOf(time), top + 10);
    }
  }

  drawBar(bar, left, right) {
    const { pen } = this;
    const width = right - left;
    pen.fillStyle = bar.fill;
    pen.fillRect(left, bar.top, Math.max(1, width > 3 ? width - 1 : width), bar.height - 1);
    const letters = Math.floor((width - 8) / 6);
    if (letters < 4 || bar.height < LEAST_LABELLED_BAR) return;
    pen.fillStyle = bar.ink ?? this.colours.ink;
    const label = bar.label.length > letters ? `${bar.label.slice(0, letters - 1)}…` : bar.label;
    pen.fillText(printable(label), left + 4, bar.top + bar.height / 2, width - 8);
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
