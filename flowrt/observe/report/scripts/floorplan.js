// The wafer's floorplans. Each kernel's rectangle names the nodes that it runs.

function floorplanSection({ partition, svg: markup, lines }) {
  const picture = new DOMParser().parseFromString(markup, "image/svg+xml").documentElement;
  const heading = data.floorplans.length > 1 && html("h2", {}, partition);
  return html("section", {}, heading, picture, lines.map((line) => html("p", {}, line)));
}

function startFloorplans() {
  if (!data.floorplans.length) return;
  byId("wafer-panel").hidden = false;
  byId("floorplans").append(...data.floorplans.map(floorplanSection));

  const nodes = new Map(items.filter((item) => item.kind === "node").map((item) => [item.name, item]));
  const kernels = [...byId("floorplans").querySelectorAll("[data-nodes]")].map((shape) => {
    const held = JSON.parse(shape.dataset.nodes).map((name) => nodes.get(name)).filter(Boolean);
    shape.addEventListener("click", () => select(held[0], "floorplan"));
    return { shape, held };
  });
  const mark = () => {
    for (const { shape, held } of kernels) {
      shape.classList.toggle("selected", held.some((item) => selection.items.has(item)));
      shape.classList.toggle("unmatched", held.every(isUnmatched));
    }
  };
  onChange("search", mark);
  onChange("select", (source) => {
    mark();
    const shape = byId("floorplans").querySelector(".selected");
    if (source !== "floorplan") shape?.scrollIntoView({ block: "nearest" });
  });
}
