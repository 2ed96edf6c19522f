// Trades the token for a credential. A token in the link comes after the #, which no proxy sees or logs.

import { keepCredential } from "./credential.js";

const field = /** @type {HTMLInputElement} */ (document.getElementById("token"));
const refusal = /** @type {HTMLElement} */ (document.getElementById("refusal"));

/** @param {string} token */
async function signIn(token) {
  try {
    const headers = { "content-type": "application/json" };
    const reply = await fetch("sign-in", { method: "POST", headers, body: JSON.stringify({ token }) });
    const answer = await reply.json();
    if (reply.ok) {
      keepCredential(answer.credential);
      location.replace(`./${location.hash}`);
    } else {
      refusal.textContent = answer.error;
    }
  } catch (error) {
    const isStorage = error instanceof DOMException;
    refusal.textContent = isStorage ? "Allow this site to store data, and try again." : "The server does not answer.";
  }
}

field.form?.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(field.value);
});
field.focus();

const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  history.replaceState(null, "", location.pathname);
  signIn(linked);
}
