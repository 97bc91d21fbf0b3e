// A record's schedules, its kernels with their shared memory, and its source.
import { card, div, el, folded, quiet, table } from "./dom.js";
import { NONE, percent, integer } from "./format.js";

// `buckets` are the labels of a range's buckets, where they are known.
export function kernelCard(record, code, buckets) {
  const schedules = record.schedule.buckets ?? [record.schedule];
  const label = (i) => schedules.length > 1 && el("h3", {}, buckets[i] ?? `Bucket ${i + 1}`);
  const kernelsOf = (i) => code.kernels.filter(({ module }) => schedules.length === 1 || module.startsWith(`bucket${i}_`));
  const sources = Object.entries(code.sources).map(([name, text]) => folded(name, text));
  const parts = schedules.map((schedule, i) => [label(i), knobs(schedule), kernelTable(kernelsOf(i))]);
  return card("Schedule and kernels", parts, sources, quiet(`Built by ${code.toolchain}`));
}

function knobs(schedule) {
  return div("row", el("b", {}, schedule.template), Object.entries(schedule.knobs).map(([name, value]) => el("code", {}, `${name}=${value}`)));
}

function kernelTable(kernels) {
  const name = (kernel) => [kernel.kernel, kernel.module.endsWith("aligned") && quiet(" for aligned sizes")];
  const row = (kernel) => ({ cells: [name(kernel), kernel.blocks, kernel.threads, kernel.registers ?? NONE, sharedMap(kernel)] });
  return table(["Kernel", "Blocks", "Threads", "Registers", "Shared memory"], kernels.map(row));
}

// A line for each buffer, across the kernel's own allocation.
function sharedMap({ shared_bytes: total, shared_limit: limit, unmerged_bytes: unmerged, shared_map: buffers }) {
  if (!total) return quiet("none");
  const overlap = (a, b) => a !== b && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
  function line(buffer, i) {
    const place = { marginLeft: `${(100 * buffer.offset) / total}%`, width: `${(100 * buffer.bytes) / total}%` };
    const others = buffers.filter((other) => overlap(buffer, other)).map((other) => other.name);
    return [
      div("bar", el("i", { class: `c${i % 6}`, style: place })),
      div("", `${buffer.name}: ${integer(buffer.bytes)} bytes at ${integer(buffer.offset)}`, others.length > 0 && quiet(`, reusing the bytes of ${others.join(", ")}`)),
    ];
  }
  const saved = unmerged > total ? `Merging saved ${integer(unmerged - total)} of ${integer(unmerged)} bytes.` : "Merging saved nothing.";
  return [
    `${integer(total)} of the ${integer(limit)} bytes allowed (${percent(total / limit)}). `, unmerged != null && saved,
    el("div", { class: "map", role: "group", "aria-label": "Shared memory" }, buffers.map(line)),
  ];
}
