// The service's public routes, with the token that this tab holds.

export const token = {
  get: () => sessionStorage.getItem("token") ?? "",
  set: (value) => sessionStorage.setItem("token", value.trim().replace(/[^ -~]/g, "?")),
};

async function send(path, options = {}) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const answer = await fetch(path.replace(/^\//, ""), { ...options, headers }).catch(() => {
    throw new Error("The service cannot be reached. Trying again.");
  });
  if (answer.ok) return answer;
  const problem = await answer.json().catch(() => ({ detail: answer.statusText }));
  throw Object.assign(new Error(problem.detail), { status: answer.status });
}

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value);
  return (await send(`${path}?${new URLSearchParams(given)}`)).json();
}

export const post = async (path, body) => (await send(path, { method: "POST", body })).json();

// A plain link could not carry the token.
export async function download(record) {
  const href = URL.createObjectURL(await (await send(record.bundle_url)).blob());
  Object.assign(document.createElement("a"), { href, download: `record-${record.id}.wtk` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// All of a task's trials. `known` holds those that earlier calls fetched.
export async function trials(task, known) {
  if (known.length >= task.trials_done) return known;
  for (const start of [known.at(-1)?.id, null]) {
    if (start === null) known.length = 0; // ids may commit out of order, so one can be missed
    let cursor = start;
    do {
      const page = await get(`/v1/tasks/${task.id}/trials`, { limit: 1000, cursor });
      known.push(...page.items);
      cursor = page.next;
    } while (cursor);
    if (known.length >= task.trials_done) break;
  }
  return known;
}
