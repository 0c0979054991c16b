// A status has a sign and a word as well as a colour.

import { html } from "./dom.js";

export const SIGNS = { healthy: "✓", warning: "▲", failure: "✕", unknown: "?" };

export function badge(level, word = level) {
  return html("span", { class: `badge ${level}` }, html("span", { "aria-hidden": "true" }, `${SIGNS[level]} `), word);
}

/** The level and the word for an entity. What is away, unwatched or only acknowledged is never called healthy. */
export function statusOf(name, state, health) {
  const own = (incidents) => incidents.filter((incident) => incident.entity === name);
  const severities = own(health.incidents).map((incident) => incident.severity);
  const worst = ["failure", "warning"].find((severity) => severities.includes(severity));
  if (state !== "ok") return [worst ?? "unknown", state];
  if (worst) return [worst, worst];
  if (own(health.acknowledged).length) return ["unknown", "acknowledged"];
  if (own(health.ignored ?? []).length) return ["unknown", "ignored"];
  const isUnchecked = (each) => (each.entity ?? `gpu:${each.gpu}`) === name && each.rule === null;
  return health.unchecked.some(isUnchecked) ? ["unknown", "unchecked"] : ["healthy", "ok"];
}
