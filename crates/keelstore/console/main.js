// Starts the console: finds the server, asks for a login if it needs one, and opens a page.

import { byId, patch } from "./dom.js";
import { listenForKeys } from "./keys.js";
import { askForLogin } from "./login.js";
import { createQueryPage } from "./query.js";
import { startRouter } from "./router.js";
import { connect, isAdmin } from "./server.js";
import { tabStore } from "./storage.js";

const { version, login, demo } = await connect();
const user = login ? await askForLogin() : "";

patch(byId("about"), login ? `${user} · ${version}` : `Version ${version}`);
byId("log-out").hidden = !login;
for (const link of document.querySelectorAll("aside .admin")) link.hidden = !isAdmin;
byId("app").hidden = false;

// Loading the page again forgets the password, and everything that was read with it.
byId("log-in-again").addEventListener("click", () => location.reload());
byId("log-out").addEventListener("click", () => {
  tabStore.set(`script.${user}`, "");
  location.reload();
});

const isLinked = location.hash.startsWith("#/query/");
const queryPage = createQueryPage(user);
listenForKeys();
startRouter(queryPage);
if (demo && !isLinked) queryPage.showDemo(demo.sql);
