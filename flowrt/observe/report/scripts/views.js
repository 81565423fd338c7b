// The pictures that share one panel, and the buttons that act on the one in front.
// A view's script gives it `camera` and `fit`, if it can be zoomed.

const VIEWS = [
  data.floorplans.length && { id: "floorplan", title: `${data.simulator} floorplan` },
  { id: "graph", title: "Graph" },
  data.machine && !data.simulator && { id: "roofline", title: "Roofline" },
].filter(Boolean);

const viewNamed = (id) => VIEWS.find((view) => view.id === id);
const markView = makeTabs(byId("view-tabs"), VIEWS, showView);
let currentView;

function showView(view) {
  currentView = view;
  markView(view);
  for (const { id } of VIEWS) byId(`${id}-view`).classList.toggle("shown", id === view.id);
  byId("view-tools").hidden = !view.camera;
  byId("fold-all").hidden = view.id !== "graph";
  setTabStop([...byId("view-tools").children], byId("fit"));
  announce("tab");
}

function startViews() {
  byId("zoom-in").onclick = () => currentView.camera.zoom(1.4);
  byId("zoom-out").onclick = () => currentView.camera.zoom(1 / 1.4);
  byId("fit").onclick = () => currentView.fit();
  onArrows(byId("view-tools"), "button");
  showView(VIEWS[0]);
}
