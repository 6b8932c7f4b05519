// Shows the page that the address names: `#/page` or `#/page/argument`.
//
// Every page but the query's is a function from the server's state to elements, called over and over.

import { byId, patch, say } from "./dom.js";
import { mirrorsPage } from "./mirrors.js";
import { poll } from "./poll.js";
import { rejectsPage } from "./rejects.js";
import { replicationsPage } from "./replications.js";
import { shardsPage } from "./shards.js";
import { sinksPage } from "./sinks.js";
import { sourcesPage } from "./sources.js";
import { tablesPage } from "./tables.js";
import { viewsPage } from "./views.js";

const PAGES = new Map([
  ["tables", { render: tablesPage, intervalMs: 1000 }],
  ["sources", { render: sourcesPage, intervalMs: 2000 }],
  // Each refresh reads all the rejects.
  ["rejects", { render: rejectsPage, intervalMs: 10_000 }],
  ["shards", { render: shardsPage, intervalMs: 2000 }],
  ["replications", { render: replicationsPage, intervalMs: 2000 }],
  ["views", { render: viewsPage, intervalMs: 2000 }],
  // Each refresh connects to every source.
  ["mirrors", { render: mirrorsPage, intervalMs: 3000 }],
  ["sinks", { render: sinksPage, intervalMs: 3000 }],
]);

export function startRouter(queryPage) {
  const links = [...document.querySelectorAll("aside nav a")];
  let visit = null;

  function route() {
    const [, named, argument = ""] = location.hash.split("/").map(decode);
    const page = PAGES.get(named);
    const current = links.find(({ hash }) => hash === `#/${page ? named : "query"}`);
    for (const link of links) link.ariaCurrent = link === current ? "page" : null;
    document.title = `${current.textContent} · Keelstore`;
    byId("query").hidden = Boolean(page);
    byId("page").hidden = !page;
    visit?.abort();
    if (page) {
      queryPage.leave();
      visit = new AbortController();
      watch(page, argument, visit.signal);
    } else {
      history.replaceState(null, "", current.hash);
      queryPage.enter(named === "query" ? argument : "");
    }
  }

  addEventListener("hashchange", route);
  // A link to the page that is open changes no address, but should still lead into the page.
  for (const link of links) {
    link.addEventListener("click", () => link.hash === location.hash && route());
  }
  route();
}

function watch({ render, intervalMs }, argument, signal) {
  const [content, error] = [byId("page-content"), byId("page-error")];
  patch(content);
  say(error, null);
  byId("page").focus();
  async function refresh() {
    try {
      const elements = await render(signal, argument);
      if (signal.aborted) return;
      patch(content, elements);
      say(error, null);
    } catch (failure) {
      if (!signal.aborted) say(error, failure.message);
    }
  }
  poll(refresh, intervalMs, signal);
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
