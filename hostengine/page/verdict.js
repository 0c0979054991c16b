// The node's name, its verdict, and what to do about each incident.

import { advice, folded, html, note, show } from "./dom.js";
import { badge, SIGNS } from "./status.js";
import { capital, count, spaced, subject, tenants, when } from "./words.js";

const REMEDIES = {
  service: "The hardware needs service.",
  reboot: "The node needs a reboot.",
  reset: "A GPU needs a reset.",
  restart_service: "A service needs a restart.",
}; // The gravest is first.

export function showVerdict({ node, driver, gpus, health }) {
  show(
    "node",
    html("h1", {}, node.hostname),
    node.simulated && html("strong", { class: "simulated" }, "Simulated: these GPUs are not real"),
    note(
      [...new Set(gpus.map((gpu) => gpu.name))].filter(Boolean).map((name) => `${name} · `),
      `driver ${driver.version ?? driver.state} · hostengine ${node.engine_version}`,
    ),
  );
  if (driver.state === "attached") {
    banner(health.overall, headline(health), summary(health, gpus), node);
  } else {
    const level = health.overall === "healthy" ? "unknown" : health.overall;
    const reason = driver.reason ? ` (${driver.reason})` : "";
    const title = level === "unknown" ? `Driver ${driver.state}` : `${capital(level)}: driver ${driver.state}`;
    banner(level, title, `The GPUs cannot be checked${reason}.`, node);
  }
  showIncidents(health);
  document.getElementById("answers").classList.remove("stale");
}

/** Takes the verdict away. What else is on show turns grey. */
export function showNoVerdict(title, text, node) {
  banner("unknown", title, text, node);
  document.getElementById("answers").classList.add("stale");
}

function banner(level, title, text, node) {
  const sign = html("span", { class: "sign", "aria-hidden": "true" }, SIGNS[level]);
  show("verdict", html("div", { class: `banner ${level}` }, sign, html("h2", {}, title), html("p", {}, text)));
  document.title = `${SIGNS[level]} ${title} · ${node?.hostname ?? "hostengine"}`;
}

/** An acknowledged incident is out of the verdict, but its fault is still there. */
function headline({ overall, acknowledged }) {
  if (!acknowledged.length) return capital(overall);
  return `${capital(overall)}, with ${count(acknowledged.length, "acknowledged incident")}`;
}

function summary({ overall, incidents, acknowledged }, gpus) {
  if (incidents.length) {
    const worst = incidents.filter((incident) => incident.severity === overall && !incident.injected);
    const remedy = Object.keys(REMEDIES).find((name) => worst.some((incident) => incident.remedy === name));
    return `${count(incidents.length, "incident")}. ${REMEDIES[remedy] ?? ""}`;
  }
  if (overall !== "healthy") return "Not everything could be checked.";
  const answering = gpus.filter((gpu) => gpu.state === "ok").length;
  const open = acknowledged.length ? "Nothing new to do" : "Nothing to do";
  return `${open}. GPUs that answer: ${answering} of ${gpus.length}.`;
}

function showIncidents({ incidents, acknowledged, ignored = [], unchecked }) {
  const rank = (incident) => (incident.cause ? 2 : 0) + (incident.severity === "failure" ? 0 : 1);
  const setAside = [...acknowledged, ...ignored];
  show(
    "incidents",
    [...incidents].sort((a, b) => rank(a) - rank(b)).map(card),
    setAside.length && folded("set-aside", `${setAside.length} acknowledged or ignored`, setAside.map(card)),
    unchecked.length && folded("unchecked", "What could not be checked", uncheckedList(unchecked)),
  );
}

function card(incident) {
  const affected = tenants(incident);
  const facts = [
    `Since ${when(incident.since)}`,
    incident.injected && "A drill",
    incident.cause && `Follows from ${incident.cause}`,
    affected && `On the GPU: ${affected}`,
    incident.acknowledged && `Acknowledged: ${incident.acknowledged.note}`,
    `Clears ${incident.clears}`,
  ];
  return html(
    "article",
    { class: `incident ${incident.severity}` },
    html("h3", {}, badge(incident.severity), ` ${subject(incident)}: ${incident.message}`),
    advice(incident.action),
    note(facts.filter(Boolean).join(" · ")),
  );
}

function uncheckedList(unchecked) {
  const subjects = new Map();
  for (const each of unchecked) {
    const check = `${capital(spaced(each.rule ?? each.system))} (${spaced(each.reason)})`;
    subjects.set(check, [...(subjects.get(check) ?? []), subject(each)]);
  }
  return html(
    "ul",
    {},
    [...subjects].map(([check, names]) => html("li", {}, `${check}: ${names.join(", ")}`)),
  );
}
