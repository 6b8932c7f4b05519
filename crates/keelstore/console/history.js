// The statements that a user has run in this browser, newest first.

import { byId, h, patch } from "./dom.js";
import { clip, time } from "./format.js";
import { holdsSecret } from "./secrets.js";
import { browserStore } from "./storage.js";

const ENTRIES_MAX = 200;
const STATEMENT_CHARS_MAX = 10_000;

export function createHistory(user, onChoose) {
  const [dialog, filter, list] = ["history", "history-filter", "history-list"].map(byId);
  // Read afresh each time, since other tabs add to it.
  const load = () => browserStore.get(`history.${user}`) ?? [];
  const save = (entries) => browserStore.set(`history.${user}`, entries);

  function draw() {
    const wanted = filter.value.toLowerCase();
    const entries = load().filter(({ sql }) => sql.toLowerCase().includes(wanted));
    const buttons = entries.map(({ sql, at }) =>
      h("button", { value: sql }, h("code", {}, clip(sql, 300)), h("time", {}, `${time(at)} UTC`)),
    );
    patch(list, buttons.length > 0 ? buttons : h("p", { class: "empty" }, "No statements."));
  }

  function choose(button) {
    if (!button) return;
    dialog.close();
    onChoose(button.value);
  }

  byId("show-history").addEventListener("click", () => {
    filter.value = "";
    draw();
    dialog.showModal();
  });
  byId("clear-history").addEventListener("click", () => {
    save([]);
    draw();
  });
  filter.addEventListener("input", draw);
  list.addEventListener("click", ({ target }) => choose(target.closest("button")));
  dialog.addEventListener("keydown", (event) => {
    const stops = [filter, ...list.querySelectorAll("button")];
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (step) stops[stops.indexOf(event.target) + step]?.focus();
    else if (event.key === "Enter" && event.target === filter) choose(stops[1]);
    else return;
    event.preventDefault();
  });

  return {
    add(sql) {
      if (sql.length > STATEMENT_CHARS_MAX || holdsSecret(sql)) return;
      const others = load().filter((entry) => entry.sql !== sql);
      save([{ sql, at: new Date().toISOString() }, ...others].slice(0, ENTRIES_MAX));
    },
  };
}
