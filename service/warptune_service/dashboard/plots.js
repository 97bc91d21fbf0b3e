// SVG plots of trials.
import { div, el, empty, quiet } from "./dom.js";
import { duration } from "./format.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [560, 270, 72, 16, 40];

function logScale(values, from, to) {
  const low = values.reduce((a, b) => Math.min(a, b)) / 1.06;
  const high = values.reduce((a, b) => Math.max(a, b)) * 1.06;
  const at = (value) => from + ((to - from) * Math.log(value / low)) / Math.log(high / low);
  const ticks = [0.05, 0.35, 0.65, 0.95].map((share) => +(low * (high / low) ** share).toPrecision(high / low < 2 ? 3 : 2));
  return { at, low, high, ticks: [...new Set(ticks)].filter((tick) => tick >= low && tick <= high) };
}

function frame(name, y, xTicks, xName, ...marks) {
  const grid = y.ticks.map((tick) => [
    el("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y.at(tick), y2: y.at(tick) }),
    el("text", { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }, duration(tick)),
  ]);
  const below = (x, text, down) => el("text", { x, y: HEIGHT - BOTTOM + down, "text-anchor": "middle" }, text);
  const axis = [xTicks.map(([x, text]) => below(x, text, 18)), below((LEFT + WIDTH) / 2, xName, 36)];
  return el("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name }, grid, axis, marks);
}

function dot(trial, templates, cx, cy) {
  const kind = trial.status === "ok" ? `c${templates.indexOf(trial.schedule.template) % 6}` : "failure";
  const knobs = Object.entries(trial.schedule.knobs).map(([name, value]) => `${name}=${value}`);
  const result = trial.status === "ok" ? duration(trial.latency_us) : trial.status;
  const [style, remark] = trial.disturbed ? [`${kind} hollow`, ", disturbed"] : [kind, ""];
  return el("circle", { class: style, cx, cy, r: 3 }, el("title", {}, [result + remark, trial.schedule.template, ...knobs].join("\n")));
}

const templatesOf = (trials) => [...new Set(trials.map((trial) => trial.schedule.template))];

export function history(trials) {
  const times = trials.map((trial) => trial.latency_us).filter(Boolean);
  if (!times.length) return empty("Trials appear here as they are timed.");
  const y = logScale(times, HEIGHT - BOTTOM, TOP), templates = templatesOf(trials);
  const x = (n) => LEFT + ((WIDTH - LEFT) * n) / (trials.length + 1);
  const anyQuiet = trials.some((trial) => trial.latency_us && !trial.disturbed);
  let best = Infinity, path = "";
  trials.forEach((trial, i) => {
    if (!trial.latency_us || trial.latency_us >= best || (trial.disturbed && anyQuiet)) return;
    best = trial.latency_us;
    path += path ? `H${x(i + 1)}V${y.at(best)}` : `M${x(i + 1)},${y.at(best)}`;
  });
  const dots = trials.map((trial, i) => dot(trial, templates, x(i + 1), trial.latency_us ? y.at(trial.latency_us) : 5));
  const counts = new Set([1, 2, 3, 4].map((n) => Math.ceil((trials.length * n) / 4)));
  const line = el("path", { class: "best", d: `${path}H${x(trials.length)}` });
  const keys = templates.map((name, i) => el("span", { class: `c${i % 6}` }, `● ${name}`));
  const failed = times.length < trials.length && el("span", { class: "failure" }, "● failed");
  const disturbed = trials.some((trial) => trial.disturbed) && quiet("○ disturbed");
  return [frame("Trials", y, [...counts].map((n) => [x(n) - 4, n]), "trial", line, dots), div("row", keys, failed, disturbed, quiet("— best so far"))];
}

export function predictions(trials) {
  const both = trials.filter((trial) => trial.latency_us && trial.predicted_us);
  if (!both.length) return empty("The cost model starts predicting after its first few trials.");
  const values = both.flatMap((trial) => [trial.latency_us, trial.predicted_us]), templates = templatesOf(trials);
  const x = logScale(values, LEFT, WIDTH - 12), y = logScale(values, HEIGHT - BOTTOM, TOP);
  const equal = el("line", { class: "equal", x1: x.at(x.low), y1: y.at(y.low), x2: x.at(x.high), y2: y.at(y.high) });
  const dots = both.map((trial) => dot(trial, templates, x.at(trial.predicted_us), y.at(trial.latency_us)));
  return frame("Predictions", y, x.ticks.map((tick) => [x.at(tick), duration(tick)]), "predicted", equal, dots);
}
