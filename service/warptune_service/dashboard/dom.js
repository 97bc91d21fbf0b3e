// Small builders. Text only ever becomes text nodes, so nothing from the service can be markup.

const SVG = new Set(["svg", "circle", "rect", "line", "path", "text", "title"]);

export function el(tag, attributes = {}, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...shown(children));
  return node;
}

export const shown = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
export const div = (kind, ...children) => el("div", { class: kind }, children);
export const card = (heading, ...children) => el("section", { class: "card" }, heading && el("h2", {}, heading), children);
export const link = (path, text) => el("a", { href: `#/${path}` }, text);
export const quiet = (...text) => el("span", { class: "quiet" }, text);
export const badge = (state) => el("span", { class: `badge ${state}` }, state.replace("_", " "));
export const empty = (...words) => el("p", { class: "empty" }, words);
export const field = (name, input) => el("label", {}, name, input);
export const figures = (pairs) => div("card figures", pairs.map(([name, value]) => div("", quiet(name), el("b", {}, value))));

export function table(headings, rows) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, el("thead", {}, line("th", headings)), el("tbody", {}, rows.map((cells) => line("td", cells))));
}

export function choice(name, options, chosen, change) {
  const listed = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", { name, change }, listed);
}

export function duration(us) {
  if (us == null) return "–";
  return us < 1000 ? `${+us.toPrecision(4)} µs` : `${+(us / 1000).toPrecision(4)} ms`;
}

export const gain = (us, defaultUs) => (us && defaultUs ? `${(defaultUs / us).toFixed(2)}×` : "–");
export const bytes = (count) => (count < 1024 ? `${count} B` : `${+(count / 1024).toFixed(1)} KiB`);
export const device = (item) => [item.device ?? quiet("none yet"), item.emulated && [" ", badge("emulated")]];
