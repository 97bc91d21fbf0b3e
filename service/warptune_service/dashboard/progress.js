// What tasks and jobs share: their heading, with cancelling, and their count of trials.
import * as api from "./api.js";
import { action, badge, button, device, div, el, link, quiet } from "./dom.js";
import { date } from "./format.js";

export const isOpen = (work) => work.state === "queued" || work.state === "running";
export const disturbed = (item) => item.disturbed && [" ", badge("disturbed")];

// A task in a job has no budget of its own, and a range may exceed its budget.
const hasBudget = (work) => work.trials >= work.trials_done && work.trials && !work.job_id;
export const trialCount = (work) => (hasBudget(work) ? `${work.trials_done} of ${work.trials}` : `${work.trials_done}`);

export function trialFigure(work) {
  const exceeded = work.trials && work.trials_done > work.trials && !work.job_id;
  return ["Trials", trialCount(work), exceeded && `${work.trials} asked for, but every bucket of every workload needs one that passes`];
}

export function progress(work) {
  return [isOpen(work) && hasBudget(work) && el("progress", { value: work.trials_done, max: work.trials }), trialCount(work)];
}

// `kind` is "task" or "job".
export function heading(title, kind, work, page) {
  const asking = isOpen(work) && page.state.cancelling;
  const again = !isOpen(work) && page.maySubmit && link(`submit?${kind}=${work.id}`, "Edit and submit again");
  return [
    div("row", el("h1", {}, title), badge(work.state), disturbed(work)),
    div("row", quiet(device(work)), quiet(date(work.created_at)), work.job_id && link(`jobs/${work.job_id}`, `job ${work.job_id}`),
      again, isOpen(work) && action(page, "Cancel", () => page.set({ cancelling: true }))),
    asking && confirmation(kind, work, page),
    work.emulated && el("p", { class: "quiet" }, "These times come from the emulator's counts, and are not real."),
    work.reason && el("p", { class: work.state === "failed" ? "error" : "quiet" }, work.reason),
  ];
}

function confirmation(kind, work, page) {
  async function cancel() {
    await api.post(`/v1/${kind}s/${work.id}/cancel`);
    page.set({ cancelling: false });
  }
  return div("card row question",
    `Cancel this ${kind}? What it has timed so far is kept.`,
    action(page, `Yes, cancel the ${kind}`, () => page.attempt(cancel), { class: "danger" }),
    button("Keep tuning", () => page.set({ cancelling: false })));
}
