// Tasks and jobs: their lists, and each one's progress.
import * as api from "./api.js";
import { badge, card, choice, device, div, duration, el, empty, field, figures, gain, link, quiet, table } from "./dom.js";
import { history, predictions } from "./plots.js";
import { speed, winner } from "./records.js";

const isOpen = (work) => work.state === "queued" || work.state === "running";
const count = (work) => (work.trials && !work.job_id ? `${work.trials_done} of ${work.trials}` : `${work.trials_done}`);

function progress(work) {
  const known = isOpen(work) && work.trials && !work.job_id;
  return [known ? el("progress", { value: work.trials_done, max: work.trials }) : null, count(work)];
}

function heading(title, work, path, page) {
  const cancel = () => page.attempt(api.post(`${path}/cancel`));
  return [
    div("row", el("h1", {}, title), badge(work.state), isOpen(work) && el("button", { click: cancel }, "Cancel")),
    div("row quiet", device(work), work.emulated && "These times come from the emulator's counts, and are not real.",
      work.job_id && link(`jobs/${work.job_id}`, `job ${work.job_id}`)),
    work.reason && el("p", { class: work.state === "failed" ? "error" : "quiet" }, work.reason),
  ];
}

function taskTable(tasks, weighted) {
  const rows = tasks.map((task) => [
    [link(`tasks/${task.id}`, task.description), task.reason && div("quiet", task.reason.slice(0, 160))],
    weighted ? task.weight : device(task), badge(task.state), progress(task), duration(task.latency_us), gain(task.latency_us, task.default_latency_us),
  ]);
  return table(["Workload", weighted ? "Count" : "Device", "State", "Trials", "Best", "Over default"], rows);
}

export async function taskList(page) {
  const tasks = await api.get("/v1/tasks", page.paging);
  const none = empty("No tasks yet. ", link("submit", "Submit one"), ", or run ", el("code", {}, `warptune tune FILE --server ${location.origin}`));
  return page.drawn(tasks, () => [el("h1", {}, "Tasks"), card(null, tasks.items.length ? taskTable(tasks.items) : none), page.pager(tasks)]);
}

export async function jobList(page) {
  const jobs = await api.get("/v1/jobs", { ...page.paging, limit: 20 });
  const rows = jobs.items.map((job) => [
    link(`jobs/${job.id}`, job.name ?? `job ${job.id}`), device(job), badge(job.state), job.tasks.length, progress(job),
    duration(job.total_us), gain(job.total_us, job.default_total_us),
  ]);
  const none = empty("No jobs yet. A job tunes a whole model: ", el("code", {}, `warptune tune model.onnx --server ${location.origin}`));
  const listed = rows.length ? table(["Name", "Device", "State", "Workloads", "Trials", "Total", "Over default"], rows) : none;
  return page.drawn(jobs, () => [el("h1", {}, "Jobs"), card(null, listed), page.pager(jobs)]);
}

export async function jobPage(page) {
  const path = `/v1/jobs/${page.id}`, job = await api.get(path);
  const spent = Object.entries(job.time_spent).map(([stage, seconds]) => [stage.replace("_s", ""), `${seconds.toFixed(1)} s`]);
  return page.drawn(job, () => [
    heading(job.name ?? `Job ${job.id}`, job, path, page),
    figures([["Model total", duration(job.total_us)], ["Over default", gain(job.total_us, job.default_total_us)], ["Trials", count(job)]]),
    card("Workloads", taskTable(job.tasks, true)),
    card("Where the tuning time went", table(spent.map(([stage]) => stage), [spent.map(([, time]) => time)])),
  ]);
}

function failures(task, trials) {
  const kinds = Object.entries(task.trials_by_status).filter(([status]) => status !== "ok");
  const latest = (status) => div("error", trials.findLast((trial) => trial.status === status)?.message.slice(0, 600));
  const rows = kinds.map(([status, number]) => [status.replace("_", " "), number, latest(status)]);
  return card("Failures", rows.length ? table(["Kind", "Trials", "Latest"], rows) : quiet("No trial has failed."));
}

export async function taskPage(page) {
  const path = `/v1/tasks/${page.id}`, task = await api.get(path), bucket = page.query.bucket ?? "0";
  const trials = await api.trials(task, (page.kept.trials ??= [])), details = task.best && (await winner(task.best, page));
  const plotted = trials.filter((trial) => `${trial.bucket}` === bucket);
  const buckets = choice("bucket", task.buckets.map((label, i) => [`${i}`, label]), bucket, (event) => page.go({ bucket: event.target.value }));
  return page.drawn(task, () => [
    heading(task.description, task, path, page),
    figures([["Best", duration(task.latency_us)], ["Over default", gain(task.latency_us, task.default_latency_us)], ...speed(task.best), ["Trials", count(task)]]),
    task.buckets.length > 1 && div("row", field("Sizes", buckets)),
    div("columns", card("Every trial", history(plotted)), card(`Predicted against ${task.emulated ? "emulated" : "measured"}`, predictions(plotted))),
    details,
    failures(task, trials),
  ]);
}
