// One record: whether a lookup gives it, what it passed, and how to load it.
import * as api from "./api.js";
import { action, badge, button, card, device, div, el, field, figures, form, link, quiet } from "./dom.js";
import { date, duration, gain, percent, plural, workloadText } from "./format.js";
import { kernelCard } from "./kernels.js";
import { disturbed } from "./progress.js";

// The record, its code, and the record that a lookup gives in its place.
export async function loadRecord(id, page) {
  const [record, code] = await Promise.all([api.get(`/v1/records/${id}`), page.getOnce(`/v1/records/${id}/code`)]);
  return { record, code, instead: record.preferred ? null : await api.lookUp(record) };
}

export const recordPage = {
  async load(page) {
    const loaded = await loadRecord(page.id, page), { schedule, task_id } = loaded.record;
    const task = schedule.buckets && task_id && (await page.getOnce(`/v1/tasks/${task_id}`));
    return { ...loaded, buckets: task?.buckets ?? [] };
  },
  draw(loaded, page) {
    const { record, code, buckets } = loaded;
    const origin = record.task_id ? link(`tasks/${record.task_id}`, `task ${record.task_id}`) : quiet("imported");
    const time = ["Time", duration(record.latency_us), record.schedule.buckets && `the mean of ${plural(record.schedule.buckets.length, "bucket")}`];
    return [
      div("row", el("h1", {}, record.description), disturbed(record)),
      div("row", quiet(device(record)), quiet(date(record.created_at)), origin),
      figures(time, ["Over default", gain(record.latency_us, record.default_latency_us)], ...rateFigures(record)),
      div("columns", standingCard(loaded, page), checksCard(loaded)),
      kernelCard(record, code, buckets),
      card("Workload", el("pre", {}, workloadText(record.workload))),
    ];
  },
};

export function rateFigures(record) {
  if (!record?.flops || record.emulated) return [];
  const perNanosecond = (amount) => (amount / record.latency_us / 1000).toFixed(1);
  return [
    ["Rate", `${perNanosecond(record.flops)} GFLOP/s`, `as the direct algorithm counts; ${perNanosecond(record.bytes_moved)} GB/s`],
    record.limit_share && ["Of the device's limit", percent(record.limit_share), `its measured ${record.limited_by}`],
  ];
}

export function standingBadge(record) {
  if (record.withdrawn != null) return badge("withdrawn");
  if (record.superseded) return badge("superseded");
  return record.preferred ? badge("preferred", "lookups give this") : badge("passed_over", "another is preferred");
}

export const downloadButton = (record, page, attributes) =>
  button("Download", () => page.attempt(() => api.download(record.bundle_url)), attributes);

export function standingCard({ record, code, instead }, page) {
  const other = instead
    ? ["A lookup of this workload gives ", link(`records/${instead.id}`, `record ${instead.id}`), `, at ${duration(instead.latency_us)}.`]
    : "A lookup of this workload finds no record.";
  const restore = () => page.attempt(() => api.post(`/v1/records/${record.id}/restore`));
  const change = record.withdrawn == null ? action(page, "Withdraw", () => page.set({ withdrawing: record.id })) : action(page, "Restore", restore);
  return card([link(`records/${record.id}`, `Record ${record.id}`), " ", standingBadge(record)],
    record.withdrawn != null && el("p", { class: "error" }, `Withdrawn: ${record.withdrawn}`),
    !record.preferred && el("p", {}, other),
    el("pre", { class: "python" }, python(record, code)),
    div("row", downloadButton(record, page, { class: record.preferred ? "primary" : null }), change),
    page.state.withdrawing === record.id && withdrawal(record, page));
}

function withdrawal(record, page) {
  async function withdraw({ reason }) {
    if (!reason.trim()) throw new Error("Give a reason, so that others know why it was withdrawn.");
    await api.post(`/v1/records/${record.id}/withdraw`, { reason });
    page.set({ withdrawing: null });
  }
  return form((typed) => page.attempt(() => withdraw(typed)),
    field("Reason", el("input", { name: "reason", maxlength: 1000 })),
    quiet("Lookups will give the next best record. This can be undone."),
    div("row", action(page, "Withdraw this record", null, { type: "submit", class: "danger" }), button("Keep it", () => page.set({ withdrawing: null }))));
}

function python(record, { inputs, constants }) {
  const named = (names) => names.map((name) => `${name}=${name}`).join(", ");
  const lines = ["import warptune", "", `kernel = warptune.load(${JSON.stringify(record.file_name)})`];
  if (constants.length) lines.push(`kernel = kernel.bind(${named(constants)})  # once`);
  lines.push(`out = kernel(${named(inputs.filter((name) => !constants.includes(name)))})`);
  return lines.join("\n");
}

export function checksCard({ record, code }) {
  const checks = [verified(code), exactness(record), accuracy(record), timing(record)];
  const item = ([mark, name, text]) => el("li", { class: mark }, el("b", {}, name), " ", text);
  return card("What it passed", el("ul", { class: "checks" }, checks.map(item)),
    !record.task_id && quiet("It was imported: these checks ran where it was tuned."));
}

// Each check is its mark, its name and a sentence. No bundle is built unless the verifier passes it.
function verified({ kernels }) {
  const count = Math.max(...kernels.map(({ module }) => kernels.filter((kernel) => kernel.module === module).length));
  const split = count > 1
    ? `The function was split into ${count} kernels, and each touches only its own parameters and buffers.`
    : "The kernel touches only its own parameters and buffers.";
  const merged = kernels.some((kernel) => kernel.shared_bytes)
    ? " Shared memory was merged into one allocation a kernel, within the limit and with no race."
    : "";
  return ["yes", "Verified.", split + merged];
}

function exactness({ exact }) {
  if (exact) return ["yes", "Exact.", "On small integers it gave the rounded reference, bit for bit."];
  if (exact == null) return ["unknown", "Exactness unknown.", "The record does not say whether that check applied."];
  return ["unknown", "No exact check.", "Its algorithm or its epilogue rounds even on small integers."];
}

function accuracy({ error, error_bound }) {
  const text = `${error.toExponential(1)} against a float64 reference, and the bound is ${error_bound.toExponential(1)}.`;
  return [error <= error_bound ? "yes" : "no", "Error", text];
}

function timing(record) {
  if (record.emulated) return ["unknown", "Emulated.", "Its time comes from the emulator's counts, and is not real."];
  const cache = record.device.startsWith("cpu") ? "the cache" : "L2";
  const source = { cache: `It was timed from ${cache}, so a call on cold tensors takes longer.`, memory: "It was timed from memory." }[record.timed_from];
  if (record.disturbed) return ["no", "Disturbed.", `Other work slowed the device, so tune it again when that is idle. ${source ?? ""}`];
  return source ? ["yes", "Timed on a quiet device.", source] : ["unknown", "Timing unknown.", "The record does not say how it was timed."];
}
