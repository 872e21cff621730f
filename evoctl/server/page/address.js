// The address says all that is on show: #RUN?individual=ID&column=NAME&last=GENERATION.

const KEYS = ["individual", "column", "last"];

export function readAddress() {
  const [, run, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  const given = new URLSearchParams(query);
  const name = new URLSearchParams(`run=${run.replace(/[+&]/g, encodeURIComponent)}`).get("run"); // It never throws.
  return { run: name, ...Object.fromEntries(KEYS.map((key) => [key, given.get(key) ?? undefined])) };
}

export function queryOf(values) {
  const given = Object.entries(values).filter(([, value]) => value !== undefined);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function hashOf({ run, individual, column, last }) {
  return `#${encodeURIComponent(run)}${queryOf({ individual, column, last })}`;
}
