// One line over time. A missing value is a gap in it.

import { svg } from "./dom.js";

const WIDTH = 240;
const HEIGHT = 40;

/** Samples more than `gap` seconds apart are not joined. `mark` is a time to draw a rule at. */
export function chart(samples, { start, end, low = 0, high, gap, label, mark }) {
  const x = (time) => (((time - start) / (end - start || 1)) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT - 2 - ((value - low) / (high - low || 1)) * (HEIGHT - 4)).toFixed(1);
  const lines = runs(samples, gap).map((run) => {
    const points = run.map((sample) => `${x(sample.time)},${y(sample.value)}`).join(" L");
    return [
      svg("path", { class: "area", d: `M${x(run[0].time)},${HEIGHT} L${points} V${HEIGHT} Z` }),
      svg("path", { class: "line", d: `M${points} h0` }), // With h0, a lone sample is a dot.
    ];
  });
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": label,
    },
    lines,
    mark && svg("path", { class: "mark", d: `M${x(mark)},0 V${HEIGHT}` }),
  );
}

function runs(samples, gap) {
  const found = [];
  let previous = null;
  for (const sample of samples) {
    if (typeof sample.value !== "number") {
      previous = null;
      continue;
    }
    if (!previous || sample.time - previous.time > gap) found.push([]);
    found.at(-1).push(sample);
    previous = sample;
  }
  return found;
}
