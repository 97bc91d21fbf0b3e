// The list of records: searching, sorting and counting.
import * as api from "./api.js";
import { button, card, choice, device, div, el, empty, field, link, pager, quiet, table, tick, workloadDetail } from "./dom.js";
import { date, duration, gain, NONE, percent, plural } from "./format.js";
import { disturbed } from "./progress.js";
import { downloadButton, standingBadge } from "./record.js";

// The service's names for ascending and descending.
const [ASCENDING, DESCENDING] = ["oldest", "newest"];
const FILTERS = ["q", "device", "op", "dtype"];

export const recordList = {
  async load(page) {
    const query = { ...page.paging, ...page.query };
    const [records, devices, names] = await Promise.all([api.get("/v1/records", query), api.get("/v1/devices", { limit: 1000 }), page.vocabulary()]);
    return { records, names: { ...names, device: devices.items.map((each) => each.key) } };
  },
  draw({ records, names }, page) {
    const sorted = (label, by, first) => sortable(page, label, by, first);
    const headings = [
      sorted("Workload", "description", ASCENDING), "Device", sorted("Time", "latency", ASCENDING),
      sorted("Over default", "gain", DESCENDING), "Of the limit", sorted("Recorded", "id", DESCENDING), "",
    ];
    const none = FILTERS.some((name) => page.query[name])
      ? empty("No record matches these filters.")
      : empty("No records yet. Each task leaves its fastest kernel here: ", link("submit", "submit one"), ".");
    return [
      div("row", el("h1", {}, "Records"), quiet(plural(records.total, "record"))),
      filters(page, names),
      card(null, records.items.length ? table(headings, records.items.map((record) => row(record, page))) : none),
      pager(page, records),
    ];
  },
};

function filters(page, names) {
  const filter = (name, value) => page.go({ [name]: value, cursor: "" });
  const menu = (label, name) => field(label, choice([["", "any"], ...names[name]], page.query[name] ?? "", (value) => filter(name, value)));
  const search = el("input", { type: "search", value: page.query.q ?? "", maxlength: 200, placeholder: "4096x4096 gptq", onInput: (event) => filter("q", event.target.value) });
  return div("row fields",
    field("Shape or words", search), menu("Device", "device"), menu("Operator", "op"), menu("Type", "dtype"),
    tick("Also superseded and withdrawn", Boolean(page.query.all), (on) => filter("all", on ? "true" : "")));
}

// A heading that sorts by its column, in the order `first`, and then the other way.
function sortable(page, label, by, first) {
  const ascends = page.query.order === ASCENDING, active = (page.query.sort ?? "id") === by;
  const reversed = ascends ? DESCENDING : ASCENDING;
  const sort = () => page.go({ sort: by, order: active ? reversed : first, cursor: "" });
  const [arrow, direction] = ascends ? [" ↑", "ascending"] : [" ↓", "descending"];
  return { label, sort: active ? direction : null, node: button([label, active && arrow], sort, { class: "plain" }) };
}

function row(record, page) {
  const name = [link(`records/${record.id}`, record.description), " ", standingBadge(record), workloadDetail(record.workload)];
  const cells = [
    name, device(record), [duration(record.latency_us), disturbed(record)], gain(record.latency_us, record.default_latency_us),
    record.limit_share ? percent(record.limit_share) : NONE, date(record.created_at), downloadButton(record, page),
  ];
  return { key: record.id, cells };
}
