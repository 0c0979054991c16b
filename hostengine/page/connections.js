// Draws NVSwitches, GPUs and network ports in three columns, with the links between them.

import { get } from "./api.js";
import { note, show, svg } from "./dom.js";
import { SIGNS, statusOf } from "./status.js";

const PATHS = ["board", "single", "multiple", "hostbridge", "cpu", "system"]; // Nearest first.
const ROW = 50;
const BOX = { width: 92, height: 38 };
const COLUMN = { nvswitch: 1, fabric: 116, gpu: 172, port: 307 };
const WIDTH = 400;

const isPortOf = (box, adapter) => box.name.startsWith(`port:${adapter.name}/`);

/** By UUID. One request at a time, since each asks the driver. */
export async function readLinks(gpus) {
  const links = new Map();
  for (const gpu of gpus.filter(({ state }) => state === "ok")) {
    const { links: nvlinks = [] } = await get(`gpus/${gpu.id}/nvlinks`).catch(() => ({}));
    const { adapters = [] } = await get(`gpus/${gpu.id}/topology`).catch(() => ({}));
    links.set(gpu.uuid, { nvlinks, adapters });
  }
  return links;
}

export function showConnections({ entities, gpus, health }, links) {
  const columns = ["nvswitch", "gpu", "port"].map((kind) => entities.filter((entity) => entity.kind === kind));
  const height = ROW * Math.max(1, ...columns.map((column) => column.length));
  const boxes = columns.flatMap((column) =>
    column.map((entity, index) => ({ ...entity, x: COLUMN[entity.kind], y: ((index + 0.5) * height) / column.length })),
  );
  const boxOf = (id) => boxes.find((box) => box.name === `gpu:${id}`);
  const linked = gpus
    .filter((gpu) => gpu.state === "ok" && links.has(gpu.uuid) && boxOf(gpu.id))
    .map((gpu) => ({ ...boxOf(gpu.id), ...links.get(gpu.uuid) }));
  const inactive = linked.flatMap((gpu) => gpu.adapters).filter((adapter) => adapter.is_active === false);
  show(
    "connections",
    svg(
      "svg",
      { class: "connections", viewBox: `0 0 ${WIDTH} ${height}`, role: "group", "aria-label": "Connections" },
      fabric(
        linked,
        boxes.filter((box) => box.kind === "nvswitch"),
      ),
      linked.map((gpu) => [bridges(gpu, boxOf), portLines(gpu, boxes)]),
      boxes.map((box) => drawBox(box, health, inactive)),
    ),
    note(
      "Thick lines are NVLinks, with how many are up. Thin lines lead to a GPU's nearest ports: ",
      "solid over PCIe switches alone, dashed through a CPU.",
    ),
  );
}

/** The API does not say which switch a link ends at, so all of them meet at one bar. */
function fabric(gpus, switches) {
  const switched = gpus.filter((gpu) => gpu.nvlinks.some((link) => link.switched));
  if (!switched.length) return [];
  const heights = [...switched, ...switches].map((box) => box.y);
  const present = switches.filter((box) => box.state === "ok");
  return [
    svg("path", { class: "nvlink", d: `M${COLUMN.fabric},${Math.min(...heights)} V${Math.max(...heights)}` }),
    present.map((box) => svg("path", { class: "nvlink", d: `M${box.x + BOX.width},${box.y} H${COLUMN.fabric}` })),
    switched.map((gpu) => {
      const enabled = gpu.nvlinks.filter((link) => link.state !== "disabled");
      const up = enabled.filter((link) => link.state === "up").length;
      const style = up < enabled.length ? "nvlink partial" : "nvlink";
      return [
        svg("path", { class: style, d: `M${COLUMN.fabric},${gpu.y} H${gpu.x}` }),
        svg("text", { class: "count", x: (COLUMN.fabric + gpu.x) / 2, y: gpu.y - 6 }, `${up}/${enabled.length}`),
      ];
    }),
  ];
}

function bridges(gpu, boxOf) {
  const peers = gpu.nvlinks.filter((link) => link.state === "up" && !link.switched).map((link) => boxOf(link.peer));
  return [...new Set(peers)]
    .filter((peer) => peer && peer.y > gpu.y)
    .map((peer) => {
      const reach = 20 + (peer.y - gpu.y) / 3;
      const number = peers.filter((each) => each === peer).length;
      return [
        svg("path", {
          class: "nvlink",
          d: `M${gpu.x},${gpu.y} C${gpu.x - reach},${gpu.y} ${gpu.x - reach},${peer.y} ${gpu.x},${peer.y}`,
        }),
        svg("text", { class: "count", x: gpu.x - 0.75 * reach - 11, y: (gpu.y + peer.y) / 2 + 4 }, `${number}`),
      ];
    });
}

function portLines(gpu, boxes) {
  const known = gpu.adapters.filter((adapter) => PATHS.includes(adapter.path));
  const nearest = Math.min(...known.map((adapter) => PATHS.indexOf(adapter.path)));
  const style = nearest >= PATHS.indexOf("hostbridge") ? "pcie far" : "pcie";
  const start = gpu.x + BOX.width;
  const middle = (start + COLUMN.port) / 2;
  return known
    .filter((adapter) => adapter.path === PATHS[nearest])
    .flatMap((adapter) => boxes.filter((box) => isPortOf(box, adapter)))
    .map(({ x, y }) =>
      svg("path", { class: style, d: `M${start},${gpu.y} C${middle},${gpu.y} ${middle},${y} ${x},${y}` }),
    );
}

/** A port that has never been active raises no incident, and yet is not in order. */
function drawBox(box, health, inactive) {
  const status = statusOf(box.name, box.state, health);
  const isInactive = inactive.some((adapter) => isPortOf(box, adapter));
  const [level, word] = isInactive && status[0] === "healthy" ? ["unknown", "inactive"] : status;
  const key = box.name.slice(box.kind.length + 1);
  const title = { gpu: `GPU ${key}`, nvswitch: `NVSwitch ${box.dcgm_number ?? ""}`, port: key }[box.kind];
  const centre = box.x + BOX.width / 2;
  return svg(
    "g",
    { class: `box ${level}`, role: "img", "aria-label": `${box.name}: ${word}` },
    svg("title", {}, box.name),
    svg("rect", { x: box.x, y: box.y - BOX.height / 2, rx: 6, ...BOX }),
    svg("text", { x: centre, y: box.y - 3 }, title),
    svg("text", { class: "state", x: centre, y: box.y + 12 }, `${SIGNS[level]} ${word}`),
  );
}
