// Holds the page's one stream, and the last minutes of it by each GPU's UUID, which a restart does not change.

export const FIELDS = { busy: 203, memory: 252, memoryTotal: 250, power: 155, powerLimit: 160, temperature: 150 };
export const GAP_S = 5;
const WINDOW_S = 120;
const SHORTEST_WINDOW_S = 10;
const INTERVAL_S = 2;
const SILENCE_MS = 15_000;

export class Samples {
  problem = null;
  #rounds = [];
  #clockOffset = 0;

  /** The time by the engine's clock, which may differ from the browser's. */
  get now() {
    return Date.now() / 1000 + this.#clockOffset;
  }

  /** The charts' left edge. Their span grows from the first round on, so that they do not start out empty. */
  get start() {
    const span = this.now - (this.#rounds[0]?.time ?? this.now);
    return this.now - Math.min(Math.max(span, SHORTEST_WINDOW_S), WINDOW_S);
  }

  history(uuid, field) {
    return this.#rounds.map((round) => ({ time: round.time, value: readingIn(round, uuid, field)?.value ?? null }));
  }

  /** Undefined once it is too old to be called live. */
  latest(uuid, field) {
    const round = this.#rounds.at(-1);
    return round && this.now - round.time <= GAP_S ? readingIn(round, uuid, field) : undefined;
  }

  /** Ends when the stream breaks or falls silent, or the tab is hidden. */
  async follow(onRound) {
    const fields = Object.values(FIELDS)
      .map((field) => `fields=${field}`)
      .join("&");
    const source = new EventSource(`v1/samples/stream?${fields}&interval_s=${INTERVAL_S}`);
    let end, timer;
    await new Promise((resolve) => {
      end = resolve;
      timer = setTimeout(end, SILENCE_MS);
      document.addEventListener("visibilitychange", end);
      source.onmessage = (event) => {
        clearTimeout(timer);
        timer = setTimeout(end, SILENCE_MS);
        this.#add(JSON.parse(event.data));
        onRound();
      };
      source.onerror = (event) => {
        this.problem = event.data ? JSON.parse(event.data).message : "the stream has ended or was refused";
        end();
      };
    });
    source.close();
    clearTimeout(timer);
    document.removeEventListener("visibilitychange", end);
  }

  #add(round) {
    this.problem = null;
    this.#clockOffset = round.time - Date.now() / 1000;
    this.#rounds = this.#rounds.filter(({ time }) => time < round.time && time >= round.time - WINDOW_S);
    this.#rounds.push(round);
  }
}

function readingIn(round, uuid, field) {
  const row = round.rows.find((each) => uuid && each.uuid === uuid && each.entity.startsWith("gpu:"));
  return row?.readings.find((reading) => reading.field === field);
}
