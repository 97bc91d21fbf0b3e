// One address: its data, which it keeps fresh, and whatever the user has typed or opened.
import * as api from "./api.js";

const POLL_MS = 1000;
const SLOW_MS = 5000;

// A view has `load(page)`, which gives its data, and `draw(data, page)`, which gives its nodes.
export class Page {
  data = null;
  state = {};
  busy = false; // while an action is under way
  failure = ""; // of the last action
  trouble = ""; // with loading, which is tried again
  refusal = null; // a problem that trying again would not mend
  loadedAt = null;
  #timers = [];
  #loads = 0;
  #cached = new Map();

  constructor(address, view, access, redraw) {
    Object.assign(this, address, { view, access, redraw });
  }

  get maySubmit() {
    return Boolean(this.access?.roles.includes("submit"));
  }

  get paging() {
    return { cursor: this.query.cursor, order: "newest", limit: 50 };
  }

  // The names that the service's workloads may use, from its schema.
  async vocabulary() {
    const { schemas } = (await this.getOnce("/openapi.json")).components;
    const operators = Object.values(schemas).map((each) => each.properties).filter((fields) => fields?.op?.const);
    const names = (field) => [...new Set(operators.flatMap((fields) => fields[field]?.enum ?? fields[field]?.const ?? []))];
    const format = Object.values(schemas).find((each) => each.title === "Quant").properties.format.enum;
    return { op: names("op"), dtype: names("dtype"), activation: names("activation"), residual: names("residual"), mask: names("mask"), format };
  }

  // Gets what never changes, such as a record's code, only once.
  async getOnce(path) {
    if (!this.#cached.has(path)) this.#cached.set(path, await api.get(path));
    return this.#cached.get(path);
  }

  // The user has changed something, so the last action's failure no longer applies.
  set(changes) {
    Object.assign(this.state, changes);
    this.failure = "";
    this.redraw();
  }

  // Changes the address's query, and keeps the page as it is until the new data comes.
  go(changes) {
    this.query = Object.fromEntries(Object.entries({ ...this.query, ...changes }).filter(([, value]) => value));
    const address = `#/${this.path}?${new URLSearchParams(this.query)}`;
    if (changes.cursor) history.pushState(null, "", address); // so that Back turns the page back
    else history.replaceState(null, "", address);
    this.redraw();
    this.refresh();
  }

  // Runs one action at a time, so that a double click acts once.
  async attempt(action) {
    if (this.busy) return;
    Object.assign(this, { busy: true, failure: "" });
    this.redraw();
    try {
      await action();
    } catch (problem) {
      this.failure = problem.message;
    }
    this.busy = false;
    this.redraw();
    if (this.#timers.length) this.refresh();
  }

  async refresh() {
    this.close();
    const load = this.#loads;
    this.#timers.push(setTimeout(() => this.#show({ trouble: "The service is not answering." }), SLOW_MS));
    const outcome = await this.#load();
    if (load !== this.#loads) return;
    this.close();
    this.#show(outcome);
    if (!outcome.refusal) this.#timers.push(setTimeout(() => this.refresh(), POLL_MS));
  }

  // Stops polling. A load that is under way is ignored when it ends.
  close() {
    this.#timers.splice(0).forEach(clearTimeout);
    this.#loads += 1;
  }

  async #load() {
    try {
      this.access ??= await api.get("/v1/access");
      return { data: await this.view.load(this), loadedAt: new Date(), trouble: "", refusal: null };
    } catch (problem) {
      const isFinal = problem.status >= 400 && problem.status < 500 && ![408, 429].includes(problem.status);
      return isFinal ? { refusal: problem, trouble: "" } : { trouble: problem.message };
    }
  }

  #show(changes) {
    Object.assign(this, changes);
    this.redraw();
  }
}
