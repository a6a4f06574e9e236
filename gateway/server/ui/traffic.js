// Keeps two minutes of the counters, and plots their rates and quantiles.

import { $, html, show } from "./dom.js";
import { duration, short } from "./format.js";
import { quantile } from "./metrics.js";
import { SPAN_SECONDS, plot } from "./plot.js";

/** Each point is over so long a time before it. */
const WINDOW_SECONDS = 10;
const ALL = "";

/** Oldest first. Each has a `time`, and the `totals` of each backend and of `ALL`. */
let history = [];

const totalsOf = (metrics, labels) => ({
  output: metrics.sum("backend_tokens_total", { ...labels, kind: "output" }),
  prompt: metrics.sum("backend_tokens_total", { ...labels, kind: "prompt" }),
  ended: metrics.sum("backend_request_duration_seconds_count", labels),
  failed: metrics.sum("attempts_total", { ...labels, outcome: "failed" }),
  first: metrics.buckets("backend_time_to_first_token_seconds", labels),
  next: metrics.buckets("backend_time_between_tokens_seconds", labels),
});

export function record(metrics, backends) {
  const time = performance.now() / 1000;
  const totals = new Map(backends.map(({ name }) => [name, totalsOf(metrics, { backend: name })]));
  totals.set(ALL, totalsOf(metrics, {}));
  // A counter that has fallen means a restart.
  const last = history.at(-1)?.totals.get(ALL);
  if (last && ["output", "ended", "failed"].some((counter) => totals.get(ALL)[counter] < last[counter])) history = [];
  history = [...history.filter((sample) => time - sample.time < SPAN_SECONDS + WINDOW_SECONDS), { time, totals }];
}

const rate = (counter) => (now, before, seconds) => (now[counter] - before[counter]) / seconds;
const within = (share, histogram) => (now, before) => quantile(share, now[histogram], before[histogram]);

function line(label, tone, measure) {
  const backend = $("#plotted").value;
  const points = history.map(({ time, totals }) => {
    const start = history.find((sample) => time - sample.time <= WINDOW_SECONDS);
    const [now, before] = [totals.get(backend), start.totals.get(backend)];
    return { age: history.at(-1).time - time, value: now && before ? measure(now, before, time - start.time) : NaN };
  });
  return { label, tone, points: points.filter(({ age }) => age <= SPAN_SECONDS) };
}

function drawPlots() {
  const spread = (histogram) => [
    line("median", "", within(0.5, histogram)),
    line("p95", "other", within(0.95, histogram)),
  ];
  show(
    $("#plots"),
    plot("Tokens a second", short, [line("output", "", rate("output")), line("prompt", "other", rate("prompt"))]),
    plot("Requests a second", short, [
      line("ended", "", rate("ended")),
      line("failed attempts", "bad", rate("failed")),
    ]),
    plot("Time to first token", duration, spread("first")),
    plot("Time between tokens", duration, spread("next")),
  );
}

export function drawTraffic({ backends }) {
  const options = backends.map(({ name }) => html("option", { value: name }, name));
  show($("#plotted"), html("option", { value: ALL }, "All backends"), options);
  drawPlots();
}

$("#plotted").addEventListener("change", drawPlots);
