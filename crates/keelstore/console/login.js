// The login form.

import { byId, say } from "./dom.js";
import { logIn } from "./server.js";

/** Shows the form until the server takes a password, and gives the user's name. */
export function askForLogin() {
  const form = byId("login");
  const { user, password } = form.elements;
  const button = form.querySelector("button");
  form.hidden = false;
  user.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const name = user.value;
      button.disabled = true;
      say(byId("login-error"), null);
      try {
        await logIn(name, password.value);
        form.remove();
        resolve(name);
      } catch (error) {
        const isWrong = error.code === "unauthenticated";
        const message = isWrong ? "The user or the password is wrong." : error.message;
        say(byId("login-error"), error.code !== "unreachable" && message);
        button.disabled = false;
        password.select();
        password.focus();
      }
    });
  });
}
