// Who is attached.
import * as api from "./api.js";
import { badge, card, device, div, el, empty, pager, table } from "./dom.js";
import { NONE, percent } from "./format.js";

export const workerList = {
  load: (page) => api.get("/v1/workers", page.paging),
  draw(workers, page) {
    function row(worker) {
      const state = [badge(worker.state), worker.reason && div("error", worker.reason)];
      return { key: worker.id, cells: [worker.name, device(worker), state, percent(worker.utilisation), worker.driver || NONE, worker.version] };
    }
    const listed = workers.items.length
      ? table(["Name", "Device", "State", "Busy", "Driver", "Version"], workers.items.map(row))
      : empty("No worker is attached. On a machine with a GPU, run ", el("code", {}, `warptune worker --server ${location.origin} --broker URL`));
    return [el("h1", {}, "Workers"), card(null, listed), pager(page, workers)];
  },
};
