// Jobs: the list, and where one model's time goes.
import * as api from "./api.js";
import { badge, button, card, device, div, el, empty, figures, link, note, pager, quiet, table, warning } from "./dom.js";
import { duration, gain, NONE, percent, plural, shortened } from "./format.js";
import { disturbed, heading, isOpen, progress, trialFigure } from "./progress.js";
import { marks, taskName } from "./tasks.js";

const isTimed = (task) => task.latency_us != null && task.state !== "failed";
const after = (task) => task.weight * task.latency_us;
// Without two quiet times, no gain is claimed.
const before = (task) => task.weight * (task.default_latency_us ?? task.latency_us);

// Over the tasks that have a time, so that one failure does not hide the rest.
function totals(job) {
  const count = Object.values(job.tasks_by_state).reduce((a, b) => a + b);
  const remark = job.timed_tasks > 0 && job.timed_tasks < count && `for ${job.timed_tasks} of ${plural(count, "workload")}`;
  return { before: job.timed_default_us, after: job.timed_us, remark };
}

export const jobList = {
  load: (page) => api.get("/v1/jobs", { ...page.paging, summary: true }),
  draw(jobs, page) {
    function row(job) {
      const total = totals(job), states = Object.entries(job.tasks_by_state).map(([state, count]) => `${count} ${state}`);
      const time = [duration(total.after), disturbed(job), total.remark && div("quiet", total.remark)];
      const name = link(`jobs/${job.id}`, job.name ?? `job ${job.id}`);
      return { key: job.id, cells: [name, device(job), badge(job.state), states.join(", "), progress(job), time, gain(total.after, total.before)] };
    }
    const listed = jobs.items.length
      ? table(["Name", "Device", "State", "Workloads", "Trials", "Total", "Over default"], jobs.items.map(row))
      : empty("No jobs yet. A job tunes a whole model: ", link("submit", "submit a list of workloads"), ", or run ", el("code", {}, `warptune tune model.onnx --server ${location.origin}`));
    return [el("h1", {}, "Jobs"), card(null, listed), pager(page, jobs)];
  },
};

export const jobPage = {
  load: (page) => api.get(`/v1/jobs/${page.id}`),
  draw(job, page) {
    const total = totals(job);
    const stages = Object.entries(job.time_spent).map(([stage, seconds]) => [stage.replace(/_s$/, ""), `${seconds.toFixed(1)} s`]);
    const withdrawn = job.tasks.filter((task) => task.winner_withdrawn).length;
    return [
      heading(job.name ?? `Job ${job.id}`, "job", job, page),
      withdrawn > 0 && warning(`The winner of ${plural(withdrawn, "workload")} was withdrawn. The times here are those of the bundles that you can download now.`),
      figures(["Before", duration(total.before), total.remark], ["After", duration(total.after), total.remark], ["Over default", gain(total.after, total.before)], trialFigure(job)),
      card("Workloads",
        table(["Workload", "Count", "State", "Trials", "Share before", "Share after", "Over default"], job.tasks.map((task) => taskRow(task, total))),
        note("A workload's time is one call's, times its count. Before is with the default schedules, and the bars have one scale."),
        bundles(job, page)),
      card("Where the tuning time went", table(stages.map(([stage]) => stage), [{ cells: stages.map(([, time]) => time) }])),
    ];
  },
};

function bundles(job, page) {
  const missing = job.tasks.filter((task) => !task.best), ready = job.tasks.length - missing.length;
  const label = missing.length ? `Download ${ready} of ${plural(job.tasks.length, "bundle")}` : "Download all bundles";
  const why = (task) => el("li", { key: task.id }, `${task.description} has no bundle: ${shortened(task.why_no_record, 160)}`);
  return ready > 0 && [
    div("row", button(label, () => page.attempt(() => api.download(`/v1/jobs/${job.id}/bundles`)))),
    missing.length > 0 && el("ul", { class: "quiet" }, missing.map(why)),
  ];
}

function taskRow(task, total) {
  function share(time, sum, kind) {
    if (!isTimed(task)) return NONE;
    const bar = div("bar", el("i", { class: kind, style: { width: `${(100 * time) / Math.max(total.before, total.after)}%` } }));
    return [percent(time / sum), " ", quiet(duration(time)), bar];
  }
  const shares = [share(before(task), total.before, "quiet"), share(after(task), total.after, "c0")];
  return { key: task.id, cells: [taskName(task), task.weight, [badge(task.state), marks(task)], progress(task), ...shares, gain(task.latency_us, task.default_latency_us)] };
}
