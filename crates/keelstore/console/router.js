// Shows the page that the address names: `#/page`, `#/page/argument`, or that with `?options`.
//
// Every page but the query's is a function from the server's state to elements, called over and over.
// Its `actions` are what its buttons do, by their `data-action`. A page without an interval is
// drawn once, and so can have listeners of its own. The fields of a page's `form.filters` are its
// options. A page with no link of its own is `under` that of another.

import { controlActions } from "./controls.js";
import { createPage } from "./create.js";
import { showFailure } from "./dialogs.js";
import { byId, onPress, patch, say } from "./dom.js";
import { mirrorsPage } from "./mirrors.js";
import { pastActions, pastPage } from "./past.js";
import { poll } from "./poll.js";
import { rejectsPage, showReject } from "./rejects.js";
import { replicationsPage } from "./replications.js";
import { runningActions, runningPage } from "./running.js";
import { shardsPage } from "./shards.js";
import { sinksPage } from "./sinks.js";
import { sourcesPage } from "./sources.js";
import { tablesPage } from "./tables.js";
import { viewsPage } from "./views.js";

const SLOW_MS = 5000;
const TYPING_PAUSE_MS = 300;

const PAGES = new Map([
  ["tables", { render: tablesPage, intervalMs: 1000 }],
  ["sources", { render: sourcesPage, intervalMs: 2000, actions: controlActions }],
  // Each refresh reads all the rejects.
  ["rejects", { render: rejectsPage, intervalMs: 10_000, actions: { showReject } }],
  ["shards", { render: shardsPage, intervalMs: 2000 }],
  ["replications", { render: replicationsPage, intervalMs: 2000, actions: controlActions }],
  ["views", { render: viewsPage, intervalMs: 2000 }],
  // Each refresh connects to every source.
  ["mirrors", { render: mirrorsPage, intervalMs: 3000, actions: controlActions }],
  ["sinks", { render: sinksPage, intervalMs: 3000, actions: controlActions }],
  ["running", { render: runningPage, intervalMs: 1000, actions: runningActions }],
  // Each refresh reads the log of the whole time span.
  ["past", { render: pastPage, intervalMs: 30_000, actions: pastActions, under: "running" }],
  ["new", { render: createPage }],
]);

export function startRouter(queryPage) {
  const links = [...document.querySelectorAll("aside nav a")];
  let visit = null;

  function route() {
    const [, named, rest = ""] = location.hash.match(/^#\/([^/]*)\/?(.*)/) ?? [];
    const page = PAGES.get(named);
    const current = links.find(
      ({ hash }) => hash === `#/${page ? (page.under ?? named) : "query"}`,
    );
    for (const link of links) link.ariaCurrent = link === current ? "page" : null;
    document.title = `${current.textContent} · Keelstore`;
    byId("query").hidden = Boolean(page);
    byId("page").hidden = !page;
    visit?.abort();
    if (page) {
      queryPage.leave();
      visit = new AbortController();
      const [argument, options] = rest.split("?");
      watch(page, decode(argument), new URLSearchParams(options), visit.signal);
    } else {
      history.replaceState(null, "", current.hash);
      queryPage.enter(named === "query" ? decode(rest) : "");
    }
  }

  addEventListener("hashchange", route);
  // A link to the page that is open changes no address, but should still lead into the page.
  for (const link of links) {
    link.addEventListener("click", () => link.hash === location.hash && route());
  }
  route();
}

function watch({ render, intervalMs, actions }, argument, options, signal) {
  const [content, error] = [byId("page-content"), byId("page-error")];
  patch(content);
  say(error, null);
  byId("page").focus();
  let newest = 0;
  let typing = null;

  async function refresh() {
    const turn = ++newest;
    const isCurrent = () => !signal.aborted && turn === newest;
    const slow = setTimeout(() => {
      if (isCurrent() && byId("down").hidden)
        say(error, "The server is slow to answer, so this page may be out of date.");
    }, SLOW_MS);
    try {
      const elements = await render(signal, argument, options);
      if (!isCurrent()) return;
      patch(content, elements);
      say(error, null);
    } catch (failure) {
      if (isCurrent()) say(error, !failure.hasBanner && failure.message);
    } finally {
      clearTimeout(slow);
    }
  }

  async function act({ target }) {
    const button = target.closest("[data-action]");
    if (!button) return;
    // A refresh may give the button to another row meanwhile.
    const data = { ...button.dataset };
    try {
      await actions[data.action](data, signal);
    } catch (failure) {
      if (!signal.aborted) showFailure(failure);
    }
    if (!signal.aborted) refresh();
  }

  /** Changes the address in place, because a new visit would take the focus from the field. */
  function filter(event) {
    const form = event.target.closest("form.filters");
    if (!form) return;
    event.preventDefault();
    clearTimeout(typing);
    const apply = () => {
      if (signal.aborted) return;
      options = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
      const [, page, rest] = location.hash.match(/^#\/([^/]*)\/?([^?]*)/);
      history.replaceState(null, "", `#/${page}/${rest}?${options}`);
      refresh();
    };
    if (event.target.type === "search") typing = setTimeout(apply, TYPING_PAUSE_MS);
    else apply();
  }

  for (const type of ["input", "submit"]) content.addEventListener(type, filter, { signal });
  onPress(content, act, signal);
  if (intervalMs) poll(refresh, intervalMs, signal);
  else refresh();
}

/** A link that was written by hand may have a bare `%`, as in a LIKE pattern. */
const decode = (text) =>
  text.replace(/(%[\da-f]{2})+/gi, (escapes) => {
    try {
      return decodeURIComponent(escapes);
    } catch {
      return escapes;
    }
  });
