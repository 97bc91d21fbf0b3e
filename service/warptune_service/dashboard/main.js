// Chooses the view for the address, and draws it under the header and the notices.
import { token } from "./api.js";
import { badge, button, card, div, el, empty, field, form, link, note } from "./dom.js";
import { jobList, jobPage } from "./jobs.js";
import { Page } from "./page.js";
import { recordPage } from "./record.js";
import { recordList } from "./records.js";
import { render } from "./render.js";
import { submitPage } from "./submit.js";
import { taskList, taskPage } from "./tasks.js";
import { workerList } from "./workers.js";

const SECTIONS = new Map([
  ["tasks", { name: "Tasks", list: taskList, item: taskPage }],
  ["jobs", { name: "Jobs", list: jobList, item: jobPage }],
  ["records", { name: "Records", list: recordList, item: recordPage }],
  ["workers", { name: "Workers", list: workerList }],
  ["submit", { name: "Submit", list: submitPage }],
]);
const NOWHERE = {
  load() {
    throw Object.assign(new Error("there is no such page"), { status: 404 });
  },
};
let page;

function open(access = null) {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id = ""] = (path || "tasks").split("/");
  const view = /^\d*$/.test(id) && SECTIONS.get(section)?.[id ? "item" : "list"];
  page?.close();
  page = new Page({ path, section, id, query: Object.fromEntries(new URLSearchParams(query)) }, view || NOWHERE, access, draw);
  draw();
  page.refresh();
}

function useToken(value) {
  token.set(value);
  open();
}

// Without tokens there is a 403 too, for a page that came by another name than the service's own.
const needsToken = ({ refusal }) => refusal?.status === 401 || (refusal?.status === 403 && Boolean(token.get()));

function header() {
  const tab = ([section, { name }]) => el("a", { href: `#/${section}`, "aria-current": section === page.section ? "page" : null }, name);
  const role = page.maySubmit ? badge("role", "may submit") : badge("role", "read only");
  const signedIn = page.access?.tokens_required && !needsToken(page);
  return el("header", {},
    el("a", { class: "brand", href: "#/tasks" }, "warptune"),
    el("nav", {}, [...SECTIONS].map(tab)),
    signedIn && div("row", role, button("Sign out", () => useToken(""))));
}

function notices() {
  const stale = page.loadedAt ? ` This page is as it was at ${page.loadedAt.toLocaleTimeString()}.` : "";
  return div("notices",
    page.trouble && el("p", { role: "alert" }, `${page.trouble.replace(/\.?$/, ".")}${stale} Trying again.`),
    page.failure && el("p", { role: "alert" }, page.failure));
}

function signIn() {
  const refused = page.refusal.status === 403 ? "That token is for workers, and does not open the dashboard." : "That token was not accepted.";
  return [
    el("h1", {}, "Sign in"),
    card(null, form((typed) => useToken(typed.token),
      token.get() ? el("p", { class: "error" }, refused) : el("p", {}, "This service needs a token."),
      field("Token", el("input", { name: "token", type: "password", autocomplete: "off" })),
      note("The read token shows everything. The submit token may also tune, cancel and withdraw. It stays in this tab."),
      div("row", el("button", { class: "primary" }, "Sign in")))),
  ];
}

function content() {
  if (needsToken(page)) return signIn();
  if (page.refusal) return empty(`${page.refusal.message}. `, link("tasks", "Back to the tasks"));
  return page.data ? page.view.draw(page.data, page) : empty("Loading…");
}

function draw() {
  render([header(), notices(), el("main", { key: page.path }, content())], document.querySelector("#app"));
}

addEventListener("hashchange", () => open(page.refusal ? null : page.access));
open();
