// Shortcuts. Outside a field, a key presses the visible control whose `aria-keyshortcuts` names it.

import { byId } from "./dom.js";

export function listenForKeys() {
  if (navigator.userAgent.includes("Mac")) {
    for (const key of document.querySelectorAll("kbd.mod")) key.textContent = "⌘";
  }
  byId("show-keys").addEventListener("click", () => byId("keys").showModal());
  document.addEventListener("keydown", (event) => {
    const { target, key, ctrlKey, metaKey, altKey } = event;
    // A key that is held down would press a button over and over.
    if (event.repeat && key === "Enter" && target.closest("button")) event.preventDefault();
    if (ctrlKey || metaKey || altKey) return;
    if (target.closest("input, textarea, select, [contenteditable], dialog[open]")) return;
    const control = [...document.querySelectorAll("[aria-keyshortcuts]")].find(
      (it) => it.getAttribute("aria-keyshortcuts") === key.toLowerCase() && !it.closest("[hidden]"),
    );
    if (!control) return;
    event.preventDefault();
    control.click();
  });
}
