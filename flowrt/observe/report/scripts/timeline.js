// The timeline: a run's wall time by thread, or a simulated device's modelled time.

const LANE_GAP = 2;
// With more lanes than this, a task is only a strip above its steps.
const MOST_ROOMY_LANES = 4;
const ROOMY = { task: 17, step: 17 };
const COMPACT = { task: 4, step: 13 };

const partitionsByName = new Map(items.filter((i) => i.kind === "partition").map((i) => [i.name, i]));

function taskBar(task, top, height) {
  const partition = partitionsByName.get(task.name);
  const shard = data.shards > 1 && `shard ${task.shard}`;
  const label = joined(`${task.name} on ${task.device}`, shard, partition && isSimulator(task.device) && "simulation");
  return {
    start: task.start, end: task.end, top, height, label,
    fill: partition ? deviceColour(task.device) : "#667085",
    ink: "white",
    about: () => [label, `${formatSeconds(task.end - task.start)} of wall time, in this run`],
    choose: () => (partition ? select(partition, "timeline") : selectStep(steps[task.steps[0][0]], "timeline")),
  };
}

function stepBar([index, startNs, endNs, depth], top, height, hottest) {
  const [step, start, end] = [steps[index], startNs / 1e9, endNs / 1e9];
  const inThisRun = () => `${formatSeconds(end - start)} in this run${data.shards > 1 ? " and shard" : ""}`;
  return {
    start, end, top: top + depth * height, height, label: step.op,
    // From the ramp's third colour up, since its first is the panel's.
    fill: heatColour(hottest / 3 + (2 * step.seconds) / 3, hottest),
    about: () => [step.name, joined(step.op, inThisRun()), step.calls > 1 && `${step.calls} calls, drawn as one`],
    choose: () => selectStep(step, "timeline"),
    isSelected: () => selection.steps.has(step),
    isUnmatched: () => !matches(step),
  };
}

function wallTime(run) {
  const hottest = slowestOf(steps)?.seconds;
  const heights = run.lanes.length > MOST_ROOMY_LANES ? COMPACT : ROOMY;
  const [lanes, bars] = [[], []];
  let top = AXIS_HEIGHT;
  for (const { worker, name, tasks } of run.lanes) {
    const events = tasks.flatMap((task) => task.steps);
    const stepsTop = top + heights.task;
    const labels = [worker.replace(/^\w+:\/\//, ""), name].filter(Boolean);
    const middles = [top + heights.task / 2, stepsTop + heights.step / 2];
    if (heights === ROOMY) lanes.push(...labels.map((label, line) => ({ label, middle: middles[line] })));
    else lanes.push({ label: labels[0], middle: middles[1] });
    bars.push(
      tasks.map((task) => taskBar(task, top, heights.task)),
      events.map((event) => stepBar(event, stepsTop, heights.step, hottest)),
    );
    top = stepsTop + events.reduce((rows, event) => Math.max(rows, event[3] + 1), 0) * heights.step + LANE_GAP;
  }
  return { seconds: run.seconds, height: top, lanes, bars: bars.flat() };
}

/** A bar for each epoch. Before each, the device waits for the host to send weights or inputs. */
function epochBars(height) {
  const bar = (start, end, label, fill) => ({
    start, end, top: AXIS_HEIGHT, height, label, fill,
    ink: "white",
    about: () => [label, `${formatSeconds(end - start)}, modelled`],
  });
  let reached = 0;
  return [...Map.groupBy(data.modelled, (step) => `${step.partition} ${step.epoch}`).values()].flatMap((held) => {
    const [{ partition, epoch, start }, waited] = [held[0], reached];
    reached = held.reduce((end, step) => Math.max(end, step.end), start);
    const label = joined(data.floorplans.length > 1 && partition, `epoch ${epoch + 1}`);
    const running = bar(start, reached, label, deviceColour(partitionsByName.get(partition).device));
    return start > waited ? [bar(waited, start, "host I/O", "#667085"), running] : [running];
  });
}

function modelledTime() {
  const most = (key) => data.modelled.reduce((largest, step) => Math.max(largest, step[key]), 0);
  const lanes = most("lane") + 1;
  const [top, height] = [AXIS_HEIGHT + ROOMY.task, clamp(42 / lanes, 4, ROOMY.step)];
  const bars = data.modelled.map((step) => ({
    start: step.start, end: step.end, top: top + step.lane * height, height,
    label: step.item?.detail ?? step.name,
    fill: step.epoch % 2 ? "#a6d8c9" : "#a9d3ee",
    ink: "#101828",
    about: () => [step.name, `${formatSeconds(step.seconds)}, modelled, in epoch ${step.epoch + 1}`],
    choose: () => select(step.item, "timeline"),
    isSelected: () => selection.items.has(step.item),
    isUnmatched: () => isUnmatched(step.item),
  }));
  return {
    seconds: Math.max(most("end"), data.latency),
    height: top + Math.max(lanes * height, 16) + LANE_GAP,
    lanes: [{ label: data.simulator, middle: AXIS_HEIGHT + 8 }, { label: "kernels", middle: top + 8 }],
    bars: [...epochBars(ROOMY.task), ...bars],
  };
}

function timelineChoices() {
  const measured = data.runs.map((run) => ({
    title: joined(`${data.simulator ? "Simulation" : "Run"} ${run.number}`, formatSeconds(run.seconds), run.typical && "median"),
    note: data.simulator ? "The host's wall time." : "Wall time.",
    isFirst: run.typical,
    content: () => wallTime(run),
  }));
  const modelled = { title: `Modelled on ${data.simulator}`, note: "One sample.", isFirst: true, content: modelledTime };
  return data.modelled.length ? [modelled, ...measured] : measured;
}

function startTimeline() {
  const [track, chooser, choices] = [new Track(byId("timeline")), byId("run"), timelineChoices()];
  chooser.append(...choices.map(({ title }) => html("option", {}, title)));
  chooser.selectedIndex = choices.findIndex(({ isFirst }) => isFirst);
  chooser.onchange = () => {
    const { note: remark, content } = choices[chooser.selectedIndex];
    byId("timeline-note").textContent = `${remark} Ctrl+scroll zooms.`;
    track.show(content());
  };
  chooser.onchange();
  byId("timeline-in").onclick = () => track.zoom(2);
  byId("timeline-out").onclick = () => track.zoom(1 / 2);
  onChange("theme", chooser.onchange);
}
