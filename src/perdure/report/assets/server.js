// The dashboard's questions to its server.

import { chosen, redraw } from "./address.js";
import { known, learn, live, needed, ranking } from "./campaign.js";

const POLL_MILLISECONDS = 1500;
const PATIENCE_MILLISECONDS = 60_000;

// By route, the last answer.
const answers = new Map();

async function ask(route, path) {
  const before = answers.get(route)?.path === path ? answers.get(route) : null;
  const headers = before ? { "If-None-Match": before.tag } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  if (response.status === 304) return before.body;
  const body = await response.json();
  if (!response.ok) throw new RangeError(body.error);
  answers.set(route, { path, tag: response.headers.get("ETag"), body });
  return body;
}

// The paths that the present drawing needs.
function questions() {
  const metric = known.view && ranking().metric;
  return {
    campaign: `api/campaign?${new URLSearchParams(chosen("rank") ? { rank: chosen("rank") } : {})}`,
    details: needed.size > 0 && `api/details?${new URLSearchParams({ keys: [...needed].sort(), metric })}`,
    run: known.runs.has(chosen("run")) && `api/runs/${chosen("run")}`,
  };
}

export const isBehind = () =>
  live &&
  !known.trouble &&
  Object.entries(questions()).some(([route, path]) => path && answers.get(route)?.path !== path);

async function askAll(always) {
  const before = [known.view, known.details, known.run, known.trouble];
  try {
    learn(await ask("campaign", questions().campaign));
    const { details, run } = questions();
    if (details) known.details = await ask("details", details);
    known.run = run ? await ask("run", run) : null;
    if (!run) answers.delete("run");
    known.trouble = null;
  } catch (error) {
    known.trouble =
      error instanceof RangeError ? error.message : "The dashboard is not answering, so this page is no longer live.";
  }
  if (always || [known.view, known.details, known.run, known.trouble].some((now, index) => now !== before[index]))
    redraw();
}

// One at a time, so that an older answer never replaces a newer one.
let asking = Promise.resolve();
export function refresh(always = true) {
  asking = asking.then(() => askAll(always));
  return asking;
}

export async function poll() {
  if (!document.hidden) await refresh(false);
  setTimeout(poll, POLL_MILLISECONDS);
}

// The step at which it takes effect, or null if the run has not answered yet; or an error.
export async function command(run, name, values) {
  try {
    const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}`, "Content-Type": "application/json" };
    const response = await fetch(`api/runs/${run.id}/${name}`, {
      method: "POST",
      headers,
      body: JSON.stringify(values),
    });
    return await response.json();
  } catch {
    return { error: "The dashboard did not answer. Check the Changes section before you try again." };
  }
}
