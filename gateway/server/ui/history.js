// Keeps the last two minutes of the gateway's counters, from which the overview takes what has happened lately.

import { SPAN_SECONDS } from "./plot.js";

/** Each point of a plot is over so long a time before it. */
export const WINDOW_SECONDS = 10;
/** A warning is about so long a time. */
const RECENT_SECONDS = 60;
/** In the place of a backend's name. */
export const ALL = "";

/** Oldest first. Each has a `time`, the `totals` of each backend and of `ALL`, and the `statuses` of the responses. */
export let history = [];

function totalsOf(metrics, labels) {
  const attempts = (outcome) => metrics.sum("attempts_total", { ...labels, outcome });
  return {
    output: metrics.sum("backend_tokens_total", { ...labels, kind: "output" }),
    prompt: metrics.sum("backend_tokens_total", { ...labels, kind: "prompt" }),
    ended: metrics.sum("backend_request_duration_seconds_count", labels),
    done: attempts("done"),
    failed: attempts("failed"),
    refused: attempts("refused") + attempts("overloaded"),
    first: metrics.buckets("backend_time_to_first_token_seconds", labels),
    next: metrics.buckets("backend_time_between_tokens_seconds", labels),
  };
}

export function record(metrics, backends) {
  const time = performance.now() / 1000;
  const statuses = new Map(metrics.samples("model_responses_total").map(({ status, value }) => [Number(status), value]));
  const responses = (least) => [...statuses].reduce((sum, [status, times]) => sum + (status >= least ? times : 0), 0);
  const all = { ...totalsOf(metrics, {}), responses: responses(0), errors: responses(400) };
  const totals = new Map(backends.map(({ name }) => [name, totalsOf(metrics, { backend: name })])).set(ALL, all);
  // A counter that has fallen means a restart.
  const last = history.at(-1)?.totals.get(ALL);
  if (last && ["output", "ended", "failed", "responses"].some((counter) => all[counter] < last[counter])) history = [];
  history = history.filter((sample) => time - sample.time < SPAN_SECONDS + WINDOW_SECONDS);
  history.push({ time, totals, statuses });
}

const recentStart = () => history.find((sample) => history.at(-1).time - sample.time <= RECENT_SECONDS);

/** What a backend's counters have gained in the last minute; or since the start, if it has never finished a request. */
export function recentAttempts(backend) {
  const now = history.at(-1).totals.get(backend);
  const before = now.done ? recentStart().totals.get(backend) : null;
  return Object.fromEntries(["done", "failed", "refused", "output"].map((it) => [it, now[it] - (before?.[it] ?? 0)]));
}

/** Pairs of a status and its count. With `isRecent`, over the last minute in which the page was open. */
export function statuses(isRecent) {
  const before = isRecent ? recentStart().statuses : new Map();
  const gained = [...history.at(-1).statuses].map(([status, times]) => [status, times - (before.get(status) ?? 0)]);
  return gained.filter(([, times]) => times > 0).sort(([a], [b]) => a - b);
}
