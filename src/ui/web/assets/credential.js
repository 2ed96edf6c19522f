// Keeps the credential in local storage, which only this origin can read. A cookie would go to every port of the host.

/** A proxy may serve several dashboards from one origin, each under a path of its own. */
const KEY = `atoll-credential ${new URL(".", location.href).pathname}`;

/** @param {string} credential */
export const keepCredential = (credential) => localStorage.setItem(KEY, credential);

export const forgetCredential = () => localStorage.removeItem(KEY);

/** Null if there is none, or if the browser blocks storage. */
export function credential() {
  try {
    return localStorage.getItem(KEY);
  } catch {
    return null;
  }
}
