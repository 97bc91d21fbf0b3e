// The form that submits one workload as a task, or several as a job.
import * as api from "./api.js";
import { action, button, card, choice, div, el, field, form, note, quiet } from "./dom.js";
import { plural, workloadText } from "./format.js";
import { workloadOptions } from "./options.js";

const IMAGE = { op: "conv2d", height: 56, width: 56, dtype: "float32", bias: true };
const BLOCK = { ...IMAGE, in_channels: 64, out_channels: 256, kernel: 1, residual: "before_activation", activation: "relu" };
const DEPTHWISE = { ...IMAGE, in_channels: 144, out_channels: 144, groups: 144, padding: 1, activation: "relu6" };
const EXAMPLES = {
  "Batch matmul": workloadText({ op: "batch_matmul", batch: 12, m: 128, n: 128, k: 64, dtype: "float32" }),
  "Gated int4 GEMV": workloadText({
    op: "gemv", m: { min: 1, max: 16 }, n: 5632, k: 2048, dtype: "float16", gated: true, activation: "silu", quant: { format: "gptq", group_size: 128 },
  }),
  "Residual convolution": workloadText(BLOCK),
  "Depthwise convolution": workloadText(DEPTHWISE),
  "Attention": workloadText({
    op: "attention", heads: 9, kv_heads: 3, q_length: 1, kv_length: 2048, head_dim: 64, dtype: "float32", lengths: true, causal: true,
  }),
  "A job": itemsText([{ workload: BLOCK, weight: 3 }, { workload: DEPTHWISE, weight: 1 }]),
};

function itemsText(items) {
  return `[\n${items.map(({ workload, weight }) => `  ${JSON.stringify({ workload, count: weight })}`).join(",\n")}\n]`;
}

export const submitPage = {
  async load(page) {
    page.state.draft ??= JSON.parse(sessionStorage.getItem(draftKey())) ?? (await firstDraft(page.query));
    const [devices, names] = await Promise.all([api.get("/v1/devices", { limit: 1000 }), page.vocabulary()]);
    return { devices: devices.items, names };
  },
  draw({ devices, names }, page) {
    const { draft } = page.state, { workload, items, skipped } = attempted(() => parseWork(draft.text));
    function edit(changes) {
      page.set({ draft: { ...draft, ...changes }, key: null });
      sessionStorage.setItem(draftKey(), JSON.stringify(page.state.draft));
    }
    const input = (name, attributes) => ({ value: draft[name], onInput: (event) => edit({ [name]: event.target.value }), ...attributes });
    const targets = new Map([["", "the GPU, else the CPU"], [draft.target, draft.target || "the GPU, else the CPU"]]);
    for (const each of devices) targets.set(each.key, each.key + (each.workers ? "" : " (no worker)"));
    return [
      el("h1", {}, "Submit"),
      card(null, form(() => page.attempt(() => submit(page)),
        !page.maySubmit && el("p", { class: "error" }, "Your token may only read. To tune, sign out, and sign in with the submit token."),
        div("row", quiet("Start from"), Object.entries(EXAMPLES).map(([name, text]) => button(name, () => edit({ text })))),
        field("Workload", el("textarea", input("text", { rows: 12, spellcheck: "false" }))),
        workload && workloadOptions(workload, names, (changed) => edit({ text: workloadText(changed) })),
        note(items ? jobNote(items, skipped) : "A list of workloads, or what “warptune extract MODEL --json” prints, is tuned as one job."),
        div("row fields",
          items && field("Name", el("input", input("name", { placeholder: "optional" }))),
          field("Target", choice([...targets], draft.target, (target) => edit({ target }))),
          field("Trials", el("input", input("trials", { placeholder: "until it converges", inputmode: "numeric" }))),
          field("Time limit, seconds", el("input", input("timeLimit", { placeholder: "none", inputmode: "decimal" }))),
          action(page, "Tune", null, { type: "submit", class: "primary" })))),
    ];
  },
};

function jobNote(items, skipped) {
  const leftOut = skipped?.length ? ` It lists ${plural(skipped.length, "operation")} as skipped, which cannot be tuned.` : "";
  return `A job of ${plural(items.length, "workload")}, which share the trials and the time.${leftOut}`;
}

// A draft belongs to its entry in the tab's history, so that Back and Reload bring it again.
function draftKey() {
  if (!history.state?.draft) history.replaceState({ draft: randomKey() }, "");
  return `draft ${history.state.draft}`;
}

const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// An example, or the task or job that the address names.
async function firstDraft({ task, job }) {
  if (!/^\d+$/.test(task ?? job)) return { text: EXAMPLES["Batch matmul"], name: "", target: "", trials: "", timeLimit: "" };
  const work = await api.get(task ? `/v1/tasks/${task}` : `/v1/jobs/${job}`);
  const text = task ? workloadText(work.stated_workload) : itemsText(work.tasks.map((each) => ({ ...each, workload: each.stated_workload })));
  return { text, name: work.name ?? "", target: work.target ?? "", trials: `${work.trials ?? ""}`, timeLimit: `${work.time_limit_s ?? ""}` };
}

function attempted(parse) {
  try {
    return parse();
  } catch {
    return {};
  }
}

// Gives a `workload`, or a job's `items`.
function parseWork(text) {
  const data = JSON.parse(text.trim(), (name, value) => (typeof value === "number" ? finite(name, value) : value));
  const listed = Array.isArray(data) ? data : data?.items;
  if (Array.isArray(listed)) return { items: listed.map((each) => (each?.workload ? each : { workload: each })), skipped: data.skipped };
  if (typeof data !== "object" || !data) throw new SyntaxError("must be an object, or a list of them");
  return { workload: data };
}

// JSON has no infinity, so one would reach the service as null.
function finite(name, number) {
  if (Number.isNaN(number)) throw new Error(`${name}: must be a number`);
  if (!Number.isFinite(number)) throw new Error(`${name}: is too large`);
  return number;
}

function request(draft) {
  let work;
  try {
    work = parseWork(draft.text);
  } catch (problem) {
    throw problem instanceof SyntaxError ? new Error(`workload: ${problem.message}`) : problem;
  }
  const number = (name, text) => (text.trim() ? finite(name, Number(text)) : null);
  const budget = { target: draft.target || null, trials: number("trials", draft.trials), time_limit_s: number("time limit", draft.timeLimit) };
  return work.items ? ["jobs", { items: work.items, name: draft.name.trim() || null, ...budget }] : ["tasks", { workload: work.workload, ...budget }];
}

// The key stays until the draft changes, so that sending it again after a lost answer starts nothing new.
async function submit(page) {
  const [section, body] = request(page.state.draft);
  page.state.key ??= randomKey();
  const { id } = await api.post(`/v1/${section}`, body, { "Idempotency-Key": page.state.key });
  location.hash = `#/${section}/${id}`;
}
