// What is on each GPU. The engine decides which names the caller sees.

import { get } from "./api.js";
import { html, note, show } from "./dom.js";
import { count, spaced, tenant } from "./words.js";

export async function refreshUsers() {
  try {
    showUsers(await get("processes"), await get("reservations"), await get("jobs"));
  } catch (error) {
    show("users", note(`Could not be read: ${error.message}`));
  }
}

function showUsers(gpus, reservations, jobs) {
  const byUse = new Map();
  for (const gpu of gpus) {
    const use = uses(gpu, reservations, jobs).join(" · ");
    byUse.set(use, [...(byUse.get(use) ?? []), gpu.gpu]);
  }
  const waiting = reservations.filter(({ state }) => state === "waiting").length;
  const hasHidden = gpus.some((gpu) => gpu.count > (gpu.processes?.length ?? 0));
  show(
    "users",
    html(
      "dl",
      {},
      [...byUse].map(([use, ids]) => [html("dt", {}, `GPU ${ids.join(", ")}`), html("dd", {}, use)]),
    ),
    !gpus.length && note("No GPU is attached."),
    waiting && note(`${count(waiting, "reservation")} in the queue.`),
    hasHidden && note("Names are hidden from readers. ", html("code", {}, "sudo dcgmi_py top"), " shows them."),
  );
}

function uses(gpu, reservations, jobs) {
  const covers = ({ uuids }) => uuids.includes(gpu.uuid);
  return [
    gpu.count === null ? `Not known: ${spaced(gpu.reason)}` : count(gpu.count, "process", "processes"),
    ...new Set((gpu.processes ?? []).map(tenant)),
    ...gpu.allocations.map((who) => `allocated (${tenant(who)})`),
    ...reservations.filter((each) => each.state === "held" && covers(each)).map((who) => `reserved (${tenant(who)})`),
    ...jobs.filter((job) => job.end === null && covers(job)).map((job) => `job ${job.id}`),
    ...(gpu.idle ? [`held idle for ${Math.round(gpu.idle.idle_s / 60)} min`] : []),
  ];
}
