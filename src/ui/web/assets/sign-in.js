// Trades the token for a cookie. A token in the link comes after the #, which no proxy sees or logs.

const field = /** @type {HTMLInputElement} */ (document.getElementById("token"));
const refusal = /** @type {HTMLElement} */ (document.getElementById("refusal"));

/** @param {string} token */
async function signIn(token) {
  try {
    const headers = { "content-type": "application/json" };
    const reply = await fetch("sign-in", { method: "POST", headers, body: JSON.stringify({ token }) });
    if (reply.ok) location.replace(`./${location.hash}`);
    else refusal.textContent = (await reply.json()).error;
  } catch {
    refusal.textContent = "The server does not answer.";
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
