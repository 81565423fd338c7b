// The light theme or the dark one. It follows the system's until the reader chooses.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme = "";

const theme = () => chosenTheme || (systemIsDark.matches ? "dark" : "light");

function setTheme(name) {
  chosenTheme = ["dark", "light"].includes(name) ? name : "";
  if (document.documentElement.dataset.theme === theme()) return;
  document.documentElement.dataset.theme = theme();
  byId("theme").textContent = theme() === "dark" ? "Light" : "Dark";
  announce("theme");
}

/** One of the style sheet's colours, for a canvas. */
function themeColour(name) {
  const probe = document.body.appendChild(html("i", { style: `color: var(--${name})`, hidden: "" }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function startTheme() {
  byId("theme").onclick = () => setTheme(theme() === "dark" ? "light" : "dark");
  systemIsDark.onchange = () => setTheme(chosenTheme);
  setTheme("");
}
