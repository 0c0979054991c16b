// Reads from the engine, without a token. Paths are relative, so that a proxy may add a prefix.

const TIMEOUT_MS = 15_000;

export async function get(path, timeoutMs = TIMEOUT_MS) {
  const response = await fetch(`v1/${path}`, { cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

/** Runs a task again and again, never twice at once, and not while the tab is hidden. */
export async function repeat(pauseMs, task) {
  for (;;) {
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    await task().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}
