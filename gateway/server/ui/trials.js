// How each model's shadow and canary compare with its own backends.

import { $, html, show } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { quantile } from "./metrics.js";
import { badge, bar, empty, name, note } from "./widgets.js";

const OUTCOMES = [
  ["same", "Same reply", "good"],
  ["sampled", "Sampled, same prompt", ""],
  ["different_text", "Different text", "warn"],
  ["different_prompt_tokens", "Different prompt tokens", "warn"],
  ["different_finish_reason", "Different finish reason", "warn"],
  ["failed", "Failed", "bad"],
  ["dropped", "Dropped", "idle"],
];

function card(kind, model, backend, share, state, ...body) {
  const title = html("h3", {}, name(model.name), ` ${kind} on `, name(backend));
  return html("article", { class: `card ${kind}` }, html("header", {}, title, note(share), state), ...body);
}

function shadow(model, metrics) {
  const tally = OUTCOMES.map(([outcome, label, tone]) => {
    return { label, tone, times: metrics.sum("shadow_requests_total", { model: model.name, outcome }) };
  }).filter(({ times }) => times);
  const all = tally.reduce((sum, { times }) => sum + times, 0);
  const entry = ({ label, tone, times }) =>
    html(
      "div",
      {},
      html("dt", { class: `key ${tone}` }, label),
      html("dd", {}, count(times), note(percent(times / all))),
    );
  const body = all
    ? [bar(...tally.map(({ times, tone }) => [times / all, tone])), html("dl", {}, tally.map(entry))]
    : empty("No request has been mirrored yet.");
  return card("shadow", model, model.shadow.backend, `${percent(model.shadow.share)} of requests`, null, body);
}

function canary(model, metrics) {
  const { backend, weight, withdrawn } = model.canary;
  function row(backend, index) {
    const labels = { model: model.name, backend };
    const [done, failed] = ["done", "failed"].map((outcome) => metrics.sum("attempts_total", { ...labels, outcome }));
    const median = (histogram) => duration(quantile(0.5, metrics.buckets(`backend_time_${histogram}_seconds`, labels)));
    const cells = [count(done), percent(failed / (done + failed)), median("to_first_token"), median("between_tokens")];
    const heading = html("th", { scope: "row" }, name(backend), index === 0 && note("canary"));
    return html(
      "tr",
      {},
      heading,
      cells.map((it) => html("td", {}, it)),
    );
  }
  const headings = ["Backend", "Done", "Failed", "Median first token", "Median next token"].map((it) =>
    html("th", { scope: "col" }, it),
  );
  const rows = [backend, ...model.backends].map(row);
  const body = html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows));
  const state = withdrawn ? badge("Withdrawn", "bad") : badge("Serving", "good");
  return card("canary", model, backend, `${percent(weight)} of conversations`, state, body);
}

export function drawTrials({ models, metrics }) {
  const cards = models
    .flatMap((it) => [it.shadow && shadow(it, metrics), it.canary && canary(it, metrics)])
    .filter(Boolean);
  const none = "No model has a shadow or a canary. Give one either in the config to try a new backend on live traffic.";
  show($("#trials"), cards.length ? cards : html("div", { class: "card flush" }, empty(none)));
}
