// Times, counts and names, as people read them.

const TIME = {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
};
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, TIME);

export const when = (seconds) => TIME_FORMAT.format(seconds * 1000);
export const count = (number, one, many = `${one}s`) => `${number} ${number === 1 ? one : many}`;
export const spaced = (name) => name.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function subject({ gpu, entity }) {
  return gpu === null || gpu === undefined ? (entity ?? "Node") : `GPU ${gpu}`;
}

export function tenant(who) {
  const known = ["user", "program", "job", "namespace", "pod", "container"].filter((key) => who[key]);
  return known.map((key) => `${key} ${who[key]}`).join(", ") || "name not shown";
}

export function tenants({ tenants: shown = [], hidden_tenants: hidden = 0 }) {
  return [...shown.map(tenant), ...(hidden ? [count(hidden, "hidden name")] : [])].join("; ");
}
