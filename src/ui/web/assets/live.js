// Reads the server's stream of updates. An `EventSource` cannot send the credential, so this uses `fetch`.

import { request } from "./common.js";

/**
 * Passes on each update. It ends or throws once the connection is refused, lost or aborted.
 * @param {AbortSignal} signal
 * @param {(update: Update) => void} receive
 */
export async function readUpdates(signal, receive) {
  const reply = await request("api/live", { signal });
  if (!reply.ok || !reply.body) return;
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done || signal.aborted) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop() ?? "";
    // The server writes each update as JSON on one line.
    for (const line of lines) {
      if (line.startsWith("data:")) receive(JSON.parse(line.slice("data:".length)));
    }
  }
}
