// Chooses the view for the address, and redraws it when its data changes.
import { token } from "./api.js";
import { div, el, empty, link, shown } from "./dom.js";
import { submitPage, tokenPage } from "./forms.js";
import { recordList, recordPage } from "./records.js";
import { jobList, jobPage, taskList, taskPage } from "./tuning.js";
import { workerList } from "./workers.js";

const VIEWS = new Map(Object.entries({
  tasks: [taskList, taskPage], jobs: [jobList, jobPage], records: [recordList, recordPage],
  workers: [workerList], submit: [submitPage], token: [tokenPage],
}));
const POLL_MS = 1000;
const main = document.querySelector("main"), notice = document.querySelector("#notice");
let current;

function notify(text) {
  notice.textContent = text;
  notice.hidden = !text;
}

class Page {
  constructor() {
    const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
    [this.section, this.id] = (path || "tasks").split("/");
    this.path = path;
    this.query = Object.fromEntries(new URLSearchParams(query));
    this.paging = { ...this.query, order: "newest", limit: 50 };
    this.kept = {};
  }

  drawn(data, build) {
    const state = JSON.stringify(data);
    const choosing = document.activeElement?.tagName === "SELECT" && this.state;
    if (current !== this || state === this.state || choosing) return;
    this.state = state;
    main.replaceChildren(...shown(build()));
  }

  go(changes) {
    location.hash = `#/${this.path}?${new URLSearchParams({ ...this.query, ...changes })}`;
  }

  pager({ next }) {
    const button = (text, cursor) => el("button", { click: () => this.go({ cursor }) }, text);
    return div("row", this.query.cursor && button("Newest", ""), next && button("Older", next));
  }

  attempt(action) {
    action.catch((problem) => notify((this.refusal = problem.message)));
  }

  reload() {
    open();
  }

  async refresh() {
    const view = VIEWS.get(this.section)?.[this.id ? 1 : 0];
    try {
      if (!view || !/^\d*$/.test(this.id ?? "")) throw Object.assign(new Error("there is no such page"), { status: 404 });
      await view(this);
      if (current === this) notify(this.refusal);
    } catch (problem) {
      if (current !== this) return;
      if (problem.status === 404) return this.drawn(404, () => [empty(`${problem.message}. `, link("tasks", "Back to the tasks"))]);
      if ([401, 403].includes(problem.status)) return tokenPage(this, token.get() ? problem.message : "This service needs a token.");
      notify(problem.message);
    }
    setTimeout(() => current === this && this.refresh(), POLL_MS);
  }
}

function open() {
  current = new Page();
  notify("");
  for (const each of document.querySelectorAll("nav a")) each.classList.toggle("current", each.hash === `#/${current.section}`);
  current.refresh();
}

addEventListener("hashchange", open);
open();
