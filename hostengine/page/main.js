// Decides what is asked when. The verdict has a loop of its own, so that a slow read of the driver cannot delay it.

import { get, repeat } from "./api.js";
import { readLinks, showConnections } from "./connections.js";
import { showGpus } from "./gpus.js";
import { followAddress } from "./recording.js";
import { refreshRepairs } from "./repairs.js";
import { Samples } from "./samples.js";
import { Timeline } from "./timeline.js";
import { refreshUsers } from "./users.js";
import { showNoVerdict, showVerdict } from "./verdict.js";
import { when } from "./words.js";

const POLL_MS = 2000;
const SLOW_POLL_MS = 5000;
const ANSWER_MS = 5000;
const LINKS_MS = 60_000;

const samples = new Samples();
const timeline = new Timeline();
let state = null; // The last answer.
let links = { byUuid: new Map(), situation: null, time: 0 };

async function refreshVerdict() {
  try {
    const paths = ["node", "driver", "gpus", "entities", "health"];
    const answers = await Promise.all(paths.map(async (path) => [path, await get(path, ANSWER_MS)]));
    state = { ...Object.fromEntries(answers), time: Date.now() / 1000 };
    if (document.hidden) return;
    showVerdict(state);
    showConnections(state, links.byUuid);
  } catch (error) {
    const last = state ? ` What is below is from ${when(state.time)}.` : "";
    showNoVerdict(
      "No answer from the engine",
      `The node's health is not known (${error.message}).${last}`,
      state?.node,
    );
  }
  refreshCharts();
}

function refreshCharts() {
  if (state) showGpus(state, samples);
}

/** Links change seldom, and mostly with a GPU's state or an incident. */
async function refreshLinks() {
  if (!state) return;
  const { node, gpus, health } = state;
  const situation = JSON.stringify([node.engine_started, gpus, health.incidents.map(({ id }) => id)]);
  if (situation === links.situation && Date.now() - links.time < LINKS_MS) return;
  links = { byUuid: await readLinks(gpus), situation, time: Date.now() };
  showConnections(state, links.byUuid);
}

// A hidden tab asks nothing, so neither it nor its title may keep a verdict.
function pause() {
  showNoVerdict(document.hidden ? "Paused" : "Asking the engine", "The node's health is not known yet.", state?.node);
}

document.addEventListener("visibilitychange", pause);
pause();
followAddress();
repeat(POLL_MS, refreshVerdict);
repeat(POLL_MS / 2, refreshLinks);
repeat(POLL_MS, async () => state && timeline.refresh(state.node));
repeat(POLL_MS, () => samples.follow(refreshCharts));
repeat(SLOW_POLL_MS, refreshUsers);
repeat(SLOW_POLL_MS, refreshRepairs);
