// Records: the list, and one winner in full.
import * as api from "./api.js";
import { card, choice, device, div, duration, el, empty, field, figures, gain, link, quiet, table } from "./dom.js";
import { sharedMap } from "./plots.js";

const downloadButton = (record, page) => el("button", { click: () => page.attempt(api.download(record)) }, "Download");
const perNanosecond = (amount, record) => (amount / record.latency_us / 1000).toFixed(1);

export function speed(record) {
  if (!record?.flops || record.emulated) return [];
  return [["GFLOP/s", perNanosecond(record.flops, record)], ["GB/s", perNanosecond(record.bytes_moved, record)]];
}

export async function recordList(page) {
  const [records, devices] = await Promise.all([api.get("/v1/records", page.paging), api.get("/v1/devices", { limit: 1000 })]);
  const filter = (name, label, values) => {
    const options = [["", "any"], ...values.map((value) => [value, value])];
    return field(label, choice(name, options, page.query[name], (event) => page.go({ [name]: event.target.value, cursor: "" })));
  };
  const rows = records.items.map((record) => [
    link(`records/${record.id}`, record.description), device(record), duration(record.latency_us),
    gain(record.latency_us, record.default_latency_us), record.error.toExponential(1), downloadButton(record, page),
  ]);
  const filtered = page.query.device || page.query.op || page.query.dtype;
  const none = filtered ? empty("No record matches these filters.") : empty("No records yet. Each task leaves its winner here: ", link("submit", "submit one"), ".");
  return page.drawn([records, devices], () => [
    el("h1", {}, "Records"),
    div("row", filter("device", "Device", devices.items.map((each) => each.key)),
      filter("op", "Operator", ["batch_matmul", "gemv", "conv2d"]), filter("dtype", "Type", ["float32", "float16", "bfloat16"])),
    card(null, rows.length ? table(["Workload", "Device", "Time", "Over default", "Error", ""], rows) : none),
    page.pager(records),
  ]);
}

export async function recordPage(page) {
  const record = await api.get(`/v1/records/${page.id}`), details = await winner(record, page);
  return page.drawn(record, () => [
    el("h1", {}, record.description),
    div("row", device(record), record.task_id && link(`tasks/${record.task_id}`, `task ${record.task_id}`)),
    figures([["Time", duration(record.latency_us)], ...speed(record), ["Error", record.error.toExponential(1)]]),
    details,
  ]);
}

// Built once for each record, so that a redraw leaves its source open.
export async function winner(record, page) {
  if (page.kept.winner?.id === record.id) return page.kept.winner.node;
  const code = await api.get(`/v1/records/${record.id}/code`), several = Object.keys(code.sources).length > 1;
  const schedules = (record.schedule.buckets ?? [record.schedule]).map(({ template, knobs }) =>
    div("row", el("b", {}, template), Object.entries(knobs).map(([name, value]) => el("code", {}, `${name}=${value}`))));
  const kernels = code.kernels.map((kernel) => [
    several ? `${kernel.module}.${kernel.kernel}` : kernel.kernel, kernel.blocks, kernel.threads, kernel.registers ?? "–", sharedMap(kernel),
  ]);
  const sources = Object.entries(code.sources).map(([name, text]) => el("details", {}, el("summary", {}, name), el("pre", {}, text)));
  const node = card("Winner", div("stack", schedules, table(["Kernel", "Blocks", "Threads", "Registers", "Shared memory"], kernels),
    sources, div("row", downloadButton(record, page), quiet(`Built by ${code.toolchain}`))));
  page.kept.winner = { id: record.id, node };
  return node;
}
