// The service's public routes, with the token that this tab holds.

const TIMEOUT_MS = 20000;

export const token = {
  get: () => sessionStorage.getItem("token") ?? "",
  set: (value) => sessionStorage.setItem("token", value.trim().replace(/[^ -~]/g, "?")),
};

// An error has the HTTP `status`, unless no answer came.
async function send(path, read, { headers = {}, ...options } = {}) {
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  let answer;
  try {
    answer = await fetch(path.replace(/^\//, ""), { signal: AbortSignal.timeout(TIMEOUT_MS), ...options, headers });
    if (answer.ok) return await read(answer);
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? "The service is not answering." : "The service cannot be reached.");
  }
  const problem = await answer.json().catch(() => ({ detail: `The service answered with status ${answer.status}.` }));
  throw Object.assign(new Error(problem.detail), { status: answer.status });
}

const json = (answer) => answer.json();

export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return send(`${path}?${new URLSearchParams(given)}`, json);
}

export const post = (path, body, headers) => send(path, json, { method: "POST", body: JSON.stringify(body), headers });

// Saves a file under the name that the service gives it. A plain link could not carry the token.
export async function download(path) {
  const read = async (answer) => [await answer.blob(), answer.headers.get("Content-Disposition").match(/filename="(.*)"/)[1]];
  const [blob, name] = await send(path, read, { signal: null }), href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// The record that a lookup of this record's workload gives, or null.
export async function lookUp(record) {
  try {
    return (await post("/v1/records/lookup", { workload: record.workload, target: record.device })).record;
  } catch (problem) {
    if (problem.status === 404) return null;
    throw problem;
  }
}

// All of a task's trials, given those that an earlier call returned.
export async function trials(task, known = []) {
  if (known.length >= task.trials_done) return known;
  const all = [...known, ...(await trialsAfter(task, known.at(-1)?.id))];
  // Ids may commit out of order, so one can be missed.
  return all.length >= task.trials_done ? all : trialsAfter(task);
}

async function trialsAfter(task, cursor) {
  const found = [];
  do {
    const page = await get(`/v1/tasks/${task.id}/trials`, { limit: 1000, cursor });
    found.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return found;
}
