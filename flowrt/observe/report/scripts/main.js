// Start every view, and the keys that work anywhere.

document.onkeydown = (event) => {
  if (event.key === "Escape") select(undefined, "keyboard");
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
};

startTheme();
startSummary();
startSearch();
startTimeline();
startDetails();
startTable();
// The pictures fit themselves to the room that the others leave.
startGraph();
startRoofline();
startFloorplans();
startViews();
startAddress();
