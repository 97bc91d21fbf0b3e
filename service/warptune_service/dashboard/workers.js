// Who is attached.
import * as api from "./api.js";
import { badge, card, device, div, el, empty, table } from "./dom.js";

export async function workerList(page) {
  const workers = await api.get("/v1/workers", page.paging);
  const rows = workers.items.map((worker) => [
    worker.name, device(worker), [badge(worker.state), worker.reason && div("error", worker.reason)],
    `${Math.round(100 * worker.utilisation)}%`, worker.driver || "–", worker.version,
  ]);
  const none = empty("No worker is attached. On a machine with a GPU, run ", el("code", {}, `warptune worker --server ${location.origin} --broker URL`));
  const listed = rows.length ? table(["Name", "Device", "State", "Busy", "Driver", "Version"], rows) : none;
  return page.drawn(workers, () => [el("h1", {}, "Workers"), card(null, listed), page.pager(workers)]);
}
