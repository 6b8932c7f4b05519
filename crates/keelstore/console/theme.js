// Light or dark: the system's choice, until the user makes another.

import { byId } from "./dom.js";
import { browserStore } from "./storage.js";

const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
let chosen = browserStore.get("theme");

function apply() {
  root.dataset.theme = chosen ?? systemTheme();
  byId("theme").textContent = root.dataset.theme === "dark" ? "Light theme" : "Dark theme";
  dispatchEvent(new Event("themechange"));
}

byId("theme").addEventListener("click", () => {
  const other = root.dataset.theme === "dark" ? "light" : "dark";
  chosen = other === systemTheme() ? null : other;
  browserStore.set("theme", chosen);
  apply();
});
systemIsDark.addEventListener("change", apply);
apply();
