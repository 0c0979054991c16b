// Shows the recording that the address names, as in #recording=3, so that it can be linked to.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { advice, html, note, show } from "./dom.js";
import { badge } from "./status.js";
import { capital, count, spaced, subject, tenant, when } from "./words.js";

const REFRESH_MS = 5000;
const NUMBER = new Intl.NumberFormat(undefined, { maximumFractionDigits: 1 });
const STATES = { recording: "Still recording", complete: "Complete", interrupted: "Cut short" };

const dialog = document.getElementById("dialog");
const wanted = () => location.hash.match(/^#recording=(\d+)$/)?.[1];
let timer;
let openerId;

export function followAddress() {
  document.getElementById("close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => {
    history.replaceState(null, "", location.pathname);
    document.getElementById(openerId)?.focus(); // The timeline may have been drawn anew meanwhile.
  });
  document.getElementById("timeline").addEventListener("click", (event) => (openerId = event.target.id));
  addEventListener("hashchange", open);
  open();
}

function open() {
  if (!wanted()) return dialog.close();
  show("recording", note("Reading the recording"));
  dialog.showModal();
  refresh();
}

async function refresh() {
  const id = wanted();
  if (!id) return;
  try {
    const [recording, fields] = await Promise.all([get(`recordings/${id}`), get("fields")]);
    if (id !== wanted()) return;
    show("recording", view(recording, fields));
    clearTimeout(timer);
    if (recording.state === "recording") timer = setTimeout(refresh, REFRESH_MS);
  } catch (error) {
    if (id === wanted()) show("recording", html("p", {}, `Recording ${id} could not be read: ${error.message}`));
  }
}

function view(recording, fields) {
  const facts = [
    recording.injected && "A drill",
    recording.uuid,
    recording.serial && `serial ${recording.serial}`,
    STATES[recording.state],
    recording.error,
  ];
  const series = Object.entries(recording.fields);
  const span = series
    .flatMap(([, samples]) => [samples[0], samples.at(-1)])
    .filter(Boolean)
    .map(({ time }) => time);
  const scale = {
    start: Math.min(recording.time, ...span),
    end: Math.max(recording.time, ...span),
    mark: recording.time,
  };
  const lines = recording.kernel_lines.map(({ time, line }) => `${when(time)}  ${line}`);
  const { processes, hidden_processes: hidden } = recording;
  return [
    html("h2", {}, `${subject(recording)}, ${when(recording.time)}`),
    note(facts.filter(Boolean).join(" · ")),
    recording.incidents.map(({ severity, message, action }) => [
      html("h3", {}, badge(severity), " ", message),
      advice(action),
    ]),
    html("h3", {}, "Fields"),
    note(
      series.length
        ? `${when(scale.start)} to ${when(scale.end)}. The dashed line is the incident, and the figure is the last before it.`
        : "None were recorded.",
    ),
    html(
      "div",
      { class: "fields" },
      series.map(([name, samples]) => figure(name, samples, scale, fields)),
    ),
    html("h3", {}, "The kernel's lines"),
    lines.length ? html("pre", {}, lines.join("\n")) : note("None."),
    html("h3", {}, "Processes"),
    processes.map((process) => html("p", {}, process.pid && `Pid ${process.pid}: `, tenant(process.tenant))),
    hidden
      ? note(`${count(hidden, "process", "processes")}, not named to readers.`)
      : !processes.length && note("None."),
  ];
}

function figure(name, samples, scale, fields) {
  const field = fields.find((each) => each.name === name || each.older_names.includes(name));
  const title = field?.help ?? capital(spaced(name));
  const text = (value) => `${NUMBER.format(value)} ${field?.unit ?? ""}`.trim();
  const values = samples.map((sample) => sample.value).filter((value) => value !== null);
  const before = samples.findLast((sample) => sample.time <= scale.mark && sample.value !== null);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const range = low === high ? `always ${text(high)}` : `${NUMBER.format(low)} to ${text(high)}`;
  const reason = samples.findLast((sample) => sample.reason)?.reason;
  return html(
    "figure",
    {},
    html(
      "figcaption",
      {},
      html("span", {}, title),
      before ? html("b", {}, text(before.value)) : html("i", {}, "no value"),
    ),
    chart(samples, { ...scale, high, gap: Infinity, label: title }), // A recording marks its own gaps.
    note([values.length && range, reason && `gap: ${spaced(reason)}`].filter(Boolean).join(" · ")),
  );
}
