// Numbers and dates as text.

export const NONE = "–";

export function duration(us) {
  if (us == null) return NONE;
  return us < 1000 ? `${+us.toPrecision(4)} µs` : `${+(us / 1000).toPrecision(4)} ms`;
}

export const gain = (us, defaultUs) => (us && defaultUs ? `${(defaultUs / us).toFixed(2)}×` : NONE);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const integer = (number) => number.toLocaleString("en-US");
export const plural = (count, noun) => `${integer(count)} ${noun}${count === 1 ? "" : "s"}`;
export const shortened = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const date = (text) => new Date(text).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

// One top-level field to a line. A null is as good as leaving the field out.
export function workloadText(workload) {
  const given = Object.entries(workload).filter(([, value]) => value !== null);
  const lines = given.map(([name, value]) => `  ${JSON.stringify(name)}: ${JSON.stringify(value)}`);
  return `{\n${lines.join(",\n")}\n}`;
}
