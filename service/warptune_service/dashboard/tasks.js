// Tasks: the list, and one task's progress.
import * as api from "./api.js";
import { badge, card, choice, device, div, el, empty, field, figures, folded, link, note, pager, quiet, table, warning, workloadDetail } from "./dom.js";
import { duration, gain, plural, shortened, workloadText } from "./format.js";
import { kernelCard } from "./kernels.js";
import { history, predictions } from "./plots.js";
import { disturbed, heading, isOpen, progress, trialFigure } from "./progress.js";
import { checksCard, loadRecord, rateFigures, standingCard } from "./record.js";

const PHASES = {
  finalists: "The search is over. The fastest few are being timed again, side by side.",
  assembly: "The best of each bucket is being checked as one bundle.",
};

export const taskName = (task) => [link(`tasks/${task.id}`, task.description), workloadDetail(task.workload), task.reason && div("quiet", shortened(task.reason, 160))];

export const marks = (task) => [disturbed(task), task.winner_withdrawn && [" ", badge("replaced", "winner withdrawn")]];

export const taskList = {
  load: (page) => api.get("/v1/tasks", page.paging),
  draw(tasks, page) {
    const row = (task) => ({
      key: task.id,
      cells: [taskName(task), device(task), badge(task.state), progress(task), [duration(task.latency_us), marks(task)], gain(task.latency_us, task.default_latency_us)],
    });
    const listed = tasks.items.length
      ? table(["Workload", "Device", "State", "Trials", "Best", "Over default"], tasks.items.map(row))
      : empty("No tasks yet. ", link("submit", "Submit one"), ", or run ", el("code", {}, `warptune tune FILE --server ${location.origin}`));
    return [el("h1", {}, "Tasks"), card(null, listed), pager(page, tasks)];
  },
};

export const taskPage = {
  async load(page) {
    const task = await api.get(`/v1/tasks/${page.id}`);
    const recordId = (task.best ?? page.data?.best?.record)?.id; // one that was just withdrawn stays in view
    const [trials, best] = await Promise.all([api.trials(task, page.data?.trials), recordId && loadRecord(recordId, page)]);
    return { task, trials, best };
  },
  draw({ task, trials, best }, page) {
    const bucket = page.query.bucket ?? "0", plotted = trials.filter((trial) => `${trial.bucket}` === bucket);
    const buckets = task.buckets.map((label, i) => [`${i}`, label]);
    const time = ["Best", duration(task.latency_us), buckets.length > 1 && `the mean of ${plural(buckets.length, "bucket")}`];
    return [
      heading(task.description, "task", task, page),
      figures(time, ["Over default", gain(task.latency_us, task.default_latency_us)], ...rateFigures(task.best), trialFigure(task)),
      task.winner_withdrawn ? warning(withdrawal(task)) : task.latency_us && note(explanation(task)),
      buckets.length > 1 && div("row", field("Sizes", choice(buckets, bucket, (value) => page.go({ bucket: value })))),
      div("columns", card("Every trial", history(plotted)), card(`Predicted against ${task.emulated ? "emulated" : "measured"}`, predictions(plotted))),
      best && [div("columns", standingCard(best, page), checksCard(best)), kernelCard(best.record, best.code, task.buckets)],
      failures(task, trials),
      card(null, folded("The workload as JSON", workloadText(task.stated_workload))),
    ];
  },
};

const everyRecord = (task) => new URLSearchParams({ q: task.description, device: task.device, all: true });

function withdrawal(task) {
  const instead = task.best ? `The time here is that of record ${task.best.id}, which Download gives in its place.` : "It has no other record.";
  return [`This task's winner was withdrawn. ${instead} `, link(`records?${everyRecord(task)}`, "Find it"), "."];
}

function explanation(task) {
  if (task.phase in PHASES) return PHASES[task.phase];
  if (task.assembling) return PHASES.assembly;
  if (isOpen(task)) return "This is the fastest trial so far. The fastest few are timed again at the end, so the time may still rise or fall.";
  if (task.time_spent.finalists_s) return "This time is from the finalists, which were timed again side by side. So it can differ from the fastest trial's.";
  return "No finalists were timed, so this is the time of the fastest trial.";
}

function failures(task, trials) {
  const latest = (status) => div("error", shortened(trials.findLast((trial) => trial.status === status)?.message ?? "", 600));
  const kinds = Object.entries(task.trials_by_status).filter(([status]) => status !== "ok");
  const rows = kinds.map(([status, count]) => ({ key: status, cells: [status.replace("_", " "), count, latest(status)] }));
  return card("Failures", rows.length ? table(["Kind", "Trials", "Latest"], rows) : quiet("No trial has failed."));
}
