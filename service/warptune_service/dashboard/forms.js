// The forms: a new task, and the token.
import * as api from "./api.js";
import { card, choice, div, el, field, quiet } from "./dom.js";

const EXAMPLES = {
  "Batch matmul": { op: "batch_matmul", batch: 12, m: 128, n: 128, k: 64, dtype: "float32" },
  "Int4 GEMV": { op: "gemv", m: { min: 1, max: 16 }, n: 4096, k: 4096, dtype: "float16", quant: { format: "gptq", group_size: 128 } },
  "Convolution": { op: "conv2d", height: 56, width: 56, in_channels: 64, out_channels: 64, padding: 1, dtype: "float32", bias: true, activation: "relu" },
};

function form(button, act, ...fields) {
  const error = el("p", { class: "error", role: "alert" });
  async function submit(event) {
    event.preventDefault();
    try {
      await act(Object.fromEntries(new FormData(event.target)));
    } catch (problem) {
      error.textContent = problem.message;
    }
  }
  return card(null, el("form", { submit }, fields, error, div("row", el("button", { class: "primary" }, button))));
}

async function submitTask({ workload, target, trials, time_limit_s }) {
  try {
    workload = JSON.parse(workload);
  } catch (problem) {
    throw new Error(`workload: ${problem.message}`);
  }
  const body = { workload, target: target || null, trials: trials ? +trials : null, time_limit_s: time_limit_s ? +time_limit_s : null };
  location.hash = `#/tasks/${(await api.post("/v1/tasks", JSON.stringify(body))).id}`;
}

export async function submitPage(page) {
  const devices = await api.get("/v1/devices", { limit: 1000 });
  return page.drawn("once", () => {
    const text = (name) => JSON.stringify(EXAMPLES[name], null, 2);
    const workload = el("textarea", { name: "workload", rows: 14, spellcheck: "false" }, text("Batch matmul"));
    const examples = Object.keys(EXAMPLES).map((name) => el("button", { type: "button", click: () => (workload.value = text(name)) }, name));
    const targets = [["", "the GPU, else the CPU"], ...devices.items.map((each) => [each.key, each.key + (each.workers ? "" : " (no worker)")])];
    const number = (name, placeholder) => el("input", { name, placeholder, type: "number", min: 1 });
    const budget = div("row", field("Target", choice("target", targets)), field("Trials", number("trials", "until it converges")), field("Time limit, seconds", number("time_limit_s", "none")));
    return [el("h1", {}, "Submit a task"), form("Tune", submitTask, div("row", quiet("Start from"), examples), field("Workload", workload), budget)];
  });
}

export function tokenPage(page, why) {
  function keep({ token }) {
    api.token.set(token);
    if (why) page.reload();
    else location.hash = "#/tasks";
  }
  const input = el("input", { name: "token", type: "password", autocomplete: "off" });
  const note = quiet("The read token shows everything; the submit token may also start and cancel tasks. It stays in this tab.");
  return page.drawn("token", () => [el("h1", {}, "Token"), form("Use this token", keep, why && el("p", {}, why), field("Token", input), note)]);
}
