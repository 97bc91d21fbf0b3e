// Small builders of elements. Text only ever becomes text, so nothing from the service can be markup.
import { el } from "./render.js";

export { el };
export const div = (kind, ...children) => el("div", { class: kind }, ...children);
export const card = (heading, ...children) => el("section", { class: "card stack" }, heading && el("h2", {}, heading), ...children);
export const link = (path, text) => el("a", { href: `#/${path}` }, text);
export const quiet = (...text) => el("span", { class: "quiet" }, ...text);
export const note = (...text) => el("p", { class: "quiet" }, ...text);
export const warning = (text) => el("p", { class: "card warning", role: "status" }, text);
export const badge = (kind, text = kind.replace("_", " ")) => el("span", { class: `badge ${kind}` }, text);
export const empty = (...words) => el("p", { class: "empty" }, ...words);
export const field = (name, input) => el("label", {}, name, input);
export const button = (text, onClick, attributes) => el("button", { type: "button", onClick, ...attributes }, text);
export const folded = (summary, text) => el("details", {}, el("summary", {}, summary), el("pre", {}, text));
export const device = (item) => [item.device ?? quiet("none yet"), item.emulated && [" ", badge("emulated")]];

// What `description` leaves out of a workload, so that no two look the same.
export function workloadDetail({ constants, max_error }) {
  const bound = max_error ? `; max_error ${max_error}` : "";
  return div("quiet", `constants: ${constants.join(", ") || "none"}${bound}`);
}

// Each figure is its name, its value, and perhaps a remark. False ones are left out.
export function figures(...listed) {
  const figure = ([name, value, remark]) => div("", quiet(name), el("b", {}, value), remark && el("small", { class: "quiet" }, remark));
  return div("card figures", listed.map((each) => each && figure(each)));
}

// A heading is text, or a `label` with a `node` to show. A row is a `key` with its `cells`.
export function table(headings, rows) {
  const labels = headings.map((heading) => heading.label ?? heading);
  const head = el("tr", {}, headings.map((heading) => el("th", { "aria-sort": heading.sort }, heading.node ?? heading)));
  const line = ({ key, cells }) => el("tr", { key }, cells.map((cell, i) => el("td", { "data-label": labels[i] }, div("", cell))));
  return el("table", {}, el("thead", {}, head), el("tbody", {}, rows.map(line)));
}

// An option is a value, or a value with its text.
export function choice(options, value, change) {
  const option = (each) => (Array.isArray(each) ? el("option", { value: each[0] }, each[1]) : el("option", { value: each }, each));
  return el("select", { value, onChange: (event) => change(event.target.value) }, options.map(option));
}

export function tick(text, checked, change) {
  const box = el("input", { type: "checkbox", checked, onChange: (event) => change(event.target.checked) });
  return el("label", { class: "tick" }, box, text);
}

export function form(submit, ...children) {
  function onSubmit(event) {
    event.preventDefault();
    submit(Object.fromEntries(new FormData(event.target)));
  }
  return el("form", { class: "stack", onSubmit }, ...children);
}

export function pager(page, { next }) {
  return div("row", page.query.cursor && button("First page", () => page.go({ cursor: "" })), next && button("Next page", () => page.go({ cursor: next })));
}

// A button that changes something, so that only the submit token may press it.
export function action(page, text, onClick, attributes) {
  const title = page.maySubmit ? null : "This needs the submit token.";
  return button(text, onClick, { disabled: !page.maySubmit || page.busy, title, ...attributes });
}
