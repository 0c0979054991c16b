// The journal's newest events and the recorded incidents, newest first.

import { get } from "./api.js";
import { html, note, show } from "./dom.js";
import { badge } from "./status.js";
import { subject, when } from "./words.js";

const EVENTS = 100;
const RECORDINGS = 100;
const SAME_INCIDENT_S = 30; // The journal and the recorder each take their own time of it.
const PAGE = 1000;
const RECORDINGS_MS = 15_000;

export class Timeline {
  #engineStarted = null;
  #events = [];
  #recordings = [];
  #recordingsDue = 0;

  async refresh(node) {
    if (node.engine_started !== this.#engineStarted) this.#events = []; // The journal may be another one.
    this.#engineStarted = node.engine_started;
    let problem = null;
    try {
      await this.#read();
    } catch (error) {
      problem = note(`Could not be read: ${error.message}`);
    }
    const entries = [...this.#eventEntries(), ...this.#recordingEntries()].reverse().sort((a, b) => b.time - a.time);
    show("timeline", problem, html("ol", {}, entries.map(item)));
  }

  async #read() {
    let page;
    do {
      page = await get(`events?since=${this.#events.at(-1)?.seq ?? 0}&limit=${PAGE}`);
      this.#events = [...this.#events, ...page].slice(-EVENTS);
      if (page.length) this.#recordingsDue = 0;
    } while (page.length === PAGE);
    if (Date.now() < this.#recordingsDue) return;
    this.#recordings = chosen(await get("recordings"));
    this.#recordingsDue = Date.now() + RECORDINGS_MS;
  }

  #eventEntries() {
    const recorded = this.#recordings.flatMap((recording) => recording.incidents);
    const isRecorded = (event) =>
      recorded.some(({ id, time }) => id === event.data.incident && Math.abs(time - event.time) < SAME_INCIDENT_S);
    return this.#events
      .filter((event) => event.kind !== "health_incident" || !isRecorded(event))
      .map(({ kind, time, message, data }) => ({
        time,
        message,
        severity: kind === "health_incident" && data.severity,
      }));
  }

  #recordingEntries() {
    return this.#recordings.flatMap((recording) =>
      recording.incidents.map((incident, index) => ({ ...incident, id: `${recording.id}-${index}`, recording })),
    );
  }
}

/** A storm of warnings must not push a failure out of sight. */
function chosen(recordings) {
  const newest = (severity) => recordings.filter((recording) => recording.severity === severity).slice(-RECORDINGS);
  return [...newest("warning"), ...newest("failure")];
}

function item({ id, time, severity, message, recording }) {
  return html(
    "li",
    {},
    html("time", {}, when(time)),
    html(
      "span",
      {},
      severity && [badge(severity), " "],
      message,
      recording && [
        " ",
        html(
          "a",
          { id: `open-${id}`, href: `#recording=${recording.id}` },
          `Open the recording (${subject(recording)})`,
        ),
      ],
    ),
  );
}
