// The dialogs that several pages use.

import { byId, h, patch } from "./dom.js";

/** Shows `content` until the user closes the dialog. Gives whether they chose the button `verb`. */
export function showDialog(title, content, verb) {
  const dialog = byId("dialog");
  patch(byId("dialog-title"), title);
  const button = verb && h("button", { class: "primary", value: "yes" }, verb);
  byId("dialog-content").replaceChildren(
    h("div", {}, content, button && h("form", { method: "dialog" }, button)),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export const showFailure = ({ message }) =>
  showDialog("That did not work", h("p", { class: "error" }, message));

export function showText(title, text) {
  patch(byId("value-title"), title);
  byId("value-text").value = text;
  byId("value-text").setSelectionRange(0, 0);
  byId("value").showModal();
}
