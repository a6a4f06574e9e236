// Plots the counters' rates and quantiles, and says when clients get errors.

import { $, html, show } from "./dom.js";
import { count, duration, short } from "./format.js";
import { ALL, WINDOW_SECONDS, history, statuses } from "./history.js";
import { quantile } from "./metrics.js";
import { SPAN_SECONDS, plot } from "./plot.js";

/** From this share of errors on, the overview warns of them. */
const ALARMING_SHARE = 0.05;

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
      // A request that the gateway refuses reaches no backend.
      $("#plotted").value === ALL ? line("4xx and 5xx", "bad", rate("errors")) : line("refused", "bad", rate("refused")),
      line("failed attempts", "warn", rate("failed")),
    ]),
    plot("Time to first token", duration, spread("first")),
    plot("Time between tokens", duration, spread("next")),
  );
}

/** Returns the share of errors among these responses, and a sentence about them. */
function describe(responses) {
  const total = (pairs) => pairs.reduce((sum, [, times]) => sum + times, 0);
  const errors = responses.filter(([status]) => status >= 400);
  const all = total(responses);
  const kinds = errors.map(([status, times]) => `${count(times)} with status ${status}`).join(", ");
  const text = `${count(total(errors))} of ${count(all)} ${all === 1 ? "request" : "requests"} got an error`;
  return { errorShare: total(errors) / all, text: kinds ? `${text}: ${kinds}.` : `${text}.` };
}

function drawErrors() {
  const [ever, lately] = [describe(statuses(false)), describe(statuses(true))];
  const [sinceStart, inLastMinute] = [`Since the gateway started, ${ever.text}`, `In the last minute, ${lately.text}`];
  const hasNeverServed = ever.errorShare === 1;
  show($("#errors"), hasNeverServed ? sinceStart : lately.errorShare >= ALARMING_SHARE && inLastMinute);
  show($("#responses"), ever.errorShare > 0 && !hasNeverServed && sinceStart);
}

export function drawTraffic({ backends }) {
  drawErrors();
  const options = backends.map(({ name }) => html("option", { value: name }, name));
  show($("#plotted"), html("option", { value: ALL }, "All backends"), options);
  drawPlots();
}

$("#plotted").addEventListener("change", drawPlots);
