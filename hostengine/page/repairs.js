// The newest repairs, and any that still holds something, with their steps.

import { get } from "./api.js";
import { folded, html, note, show } from "./dom.js";
import { badge } from "./status.js";
import { spaced, when } from "./words.js";

const NEWEST = 5;
const LEVELS = { waiting: "warning", running: "warning", done: "healthy", failed: "failure", cancelled: "unknown" };

export async function refreshRepairs() {
  try {
    showRepairs(await get("repairs"));
  } catch (error) {
    show("repairs", note(`Could not be read: ${error.message}`));
  }
}

function showRepairs(repairs) {
  const shown = [...repairs]
    .sort((a, b) => b.id - a.id)
    .filter((repair, index) => index < NEWEST || repair.holds_node || repair.isolated_gpus.length);
  show("repairs", shown.length ? shown.map(card) : note("No repairs."));
}

function card(repair) {
  const step = ({ name, state, note: text }) => html("li", {}, `${spaced(name)}: ${state}`, text && ` (${text})`);
  return html(
    "article",
    { class: "repair" },
    html("h3", {}, `Repair ${repair.id} `, badge(LEVELS[repair.state], repair.state), repair.dry_run && " dry run"),
    html("p", {}, repair.summary),
    repair.reason && html("p", {}, repair.reason),
    repair.needs_person &&
      html("p", {}, html("strong", {}, "It needs a person: "), html("code", {}, "dcgmi_py repair")),
    note(
      `Since ${when(repair.started)}`,
      repair.holds_node && " · holds the node",
      repair.isolated_gpus.map((busId) => ` · isolates ${busId}`),
    ),
    repair.steps.length && folded(`repair-${repair.id}`, "Steps", html("ol", {}, repair.steps.map(step))),
  );
}
