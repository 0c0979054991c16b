// A row of live charts for each GPU.

import { chart } from "./chart.js";
import { html, note, show } from "./dom.js";
import { FIELDS, GAP_S } from "./samples.js";
import { badge, statusOf } from "./status.js";
import { spaced } from "./words.js";

const CHARTS = [
  { title: "Busy", field: FIELDS.busy, top: 100, text: (percent) => `${percent}%` },
  { title: "Memory", field: FIELDS.memory, limit: FIELDS.memoryTotal, text: (mib) => `${(mib / 1024).toFixed(1)} GiB` },
  { title: "Power", field: FIELDS.power, limit: FIELDS.powerLimit, text: (watts) => `${Math.round(watts)} W` },
  { title: "Temp.", field: FIELDS.temperature, top: 100, text: (celsius) => `${celsius} °C` },
];

export function showGpus({ gpus, health }, samples) {
  show("span", `live, over the last ${Math.round(samples.now - samples.start)} s`);
  show("stream", samples.problem && `No live values: ${samples.problem}. Trying again.`);
  show("gpus", gpus.length ? gpus.map((gpu) => row(gpu, health, samples)) : note("The engine knows no GPU."));
}

function row(gpu, health, samples) {
  const status = badge(...statusOf(`gpu:${gpu.id}`, gpu.state, health));
  return html(
    "div",
    { class: "gpu", role: "group", "aria-label": `GPU ${gpu.id}` },
    html("div", {}, html("h3", {}, `GPU ${gpu.id} `, status), note(gpu.pci_bus_id)),
    CHARTS.map((kind) => figure(gpu, kind, samples)),
  );
}

function figure(gpu, { title, field, top = 0, limit, text }, samples) {
  const history = samples.history(gpu.uuid, field);
  const values = [...history, ...samples.history(gpu.uuid, limit)].map((sample) => sample.value ?? 0);
  const { value = null, reason, injected } = samples.latest(gpu.uuid, field) ?? {};
  const current =
    value === null ? html("i", {}, spaced(reason ?? "no value")) : html("b", {}, text(value), injected && " (drill)");
  const scale = { start: samples.start, end: samples.now, high: Math.max(top, ...values), gap: GAP_S };
  return html(
    "figure",
    {},
    html("figcaption", {}, html("span", {}, title), current),
    chart(history, { ...scale, label: `${title} of GPU ${gpu.id}` }),
  );
}
