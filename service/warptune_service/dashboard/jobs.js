// Jobs: the list, and where one model's time goes.
import * as api from "./api.js";
import { badge, button, card, device, div, el, empty, figures, link, note, pager, quiet, table } from "./dom.js";
import { duration, gain, NONE, percent, plural } from "./format.js";
import { disturbed, heading, isOpen, progress, trialFigure } from "./progress.js";
import { taskName } from "./tasks.js";

const isTimed = (task) => task.latency_us != null && task.state !== "failed";
const after = (task) => task.weight * task.latency_us;
// Where the default schedule has no time, no gain is claimed.
const before = (task) => task.weight * (task.default_latency_us ?? task.latency_us);
const sum = (tasks, time) => tasks.reduce((total, task) => total + time(task), 0);

// Over the tasks that have a time, so that one failure does not hide the rest.
function totals(job) {
  if (!job.tasks) return { before: job.default_total_us, after: job.total_us };
  const timed = job.tasks.filter(isTimed);
  if (!timed.length) return {};
  const remark = timed.length < job.tasks.length && `for ${timed.length} of ${plural(job.tasks.length, "workload")}`;
  return { before: sum(timed, before), after: sum(timed, after), remark };
}

export const jobList = {
  async load(page) {
    const jobs = await api.get("/v1/jobs", { ...page.paging, summary: true });
    const isPartial = (job) => job.total_us == null && !isOpen(job) && !job.assembling;
    const items = await Promise.all(jobs.items.map((job) => (isPartial(job) ? page.getOnce(`/v1/jobs/${job.id}`) : job)));
    return { ...jobs, items };
  },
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
    const download = () => page.attempt(() => api.download(`/v1/jobs/${job.id}/bundles`, `job-${job.id}.zip`));
    return [
      heading(job.name ?? `Job ${job.id}`, "job", job, page),
      figures(["Before", duration(total.before), total.remark], ["After", duration(total.after), total.remark], ["Over default", gain(total.after, total.before)], trialFigure(job)),
      card("Workloads",
        table(["Workload", "Count", "State", "Trials", "Share before", "Share after", "Over default"], job.tasks.map((task) => taskRow(task, total))),
        note("A workload's time is one call's, times its count. Before is with the default schedules, and the bars have one scale."),
        job.tasks.some((task) => task.best) && div("row", button("Download all bundles", download))),
      card("Where the tuning time went", table(stages.map(([stage]) => stage), [{ cells: stages.map(([, time]) => time) }])),
    ];
  },
};

function taskRow(task, total) {
  function share(time, whole, kind) {
    if (!isTimed(task)) return NONE;
    const bar = div("bar", el("i", { class: kind, style: { width: `${(100 * time) / Math.max(total.before, total.after)}%` } }));
    return [percent(time / whole), " ", quiet(duration(time)), bar];
  }
  const shares = [share(before(task), total.before, "quiet"), share(after(task), total.after, "c0")];
  return { key: task.id, cells: [taskName(task), task.weight, [badge(task.state), disturbed(task)], progress(task), ...shares, gain(task.latency_us, task.default_latency_us)] };
}
