// How each model's shadow and canary compare with its own backends, since that trial began.

import { $, html, show } from "./dom.js";
import { count, duration, percent, share, time } from "./format.js";
import { badge, bar, empty, name, note } from "./widgets.js";

const OUTCOMES = [
  ["same", "Same reply", "good"],
  ["rounding", "Same but for rounding", "other"],
  ["sampled", "Sampled, same prompt", ""],
  ["different_text", "Different text", "warn"],
  ["different_prompt_tokens", "Different prompt tokens", "warn"],
  ["different_finish_reason", "Different finish reason", "warn"],
  ["failed", "Failed", "bad"],
  ["dropped", "Dropped", "idle"],
];
/** A canary that has left so many requests in a row to the other backends is not serving. */
const MOST_UNSERVED = 3;
/** Nor is one serving in full that has left them this share of all. */
const MOST_UNSERVED_SHARE = 0.1;

function card(kind, model, extent, state, ...body) {
  const { backend, started } = model[kind];
  const title = html("h3", {}, name(model.name), ` ${kind} on `, name(backend));
  const since = time(new Date(started * 1000).toISOString());
  const header = html("header", {}, title, state);
  // The attribute gives each trial its own nodes, so that one's list is not left open for the next.
  const attributes = { class: `card ${kind}`, "data-trial": `${model.name} ${started}` };
  return html("article", attributes, header, note(`${extent}, since ${since}`), ...body);
}

/** A badge if the backend can take no request. */
function outage({ drained, answering, in_rotation } = {}) {
  if (drained) return badge("Drained", "warn");
  return (!answering || !in_rotation) && badge("Down", "bad");
}

function differences(requests) {
  const entry = ({ id, outcome, unchecked }) => {
    const [, label] = OUTCOMES.find(([known]) => known === outcome);
    return html("li", {}, html("code", {}, id), note(label, unchecked && ", perhaps rounding"));
  };
  const title = html("summary", {}, "Latest requests that differed or failed");
  return html("details", {}, title, html("ul", {}, requests.map(entry)));
}

function shadow(model, backend) {
  const { outcomes, unchecked } = model.shadow;
  const tally = OUTCOMES.map(([outcome, label, tone]) => ({ label, tone, times: outcomes[outcome] })).filter(
    ({ times }) => times,
  );
  const all = tally.reduce((sum, { times }) => sum + times, 0);
  const entry = ({ label, tone, times }) =>
    html(
      "div",
      {},
      html("dt", { class: `key ${tone}` }, label),
      html("dd", {}, count(times), note(percent(times / all))),
    );
  const doubt = `For ${count(unchecked)} of the different texts, no logprobs tell whether rounding is the cause.`;
  const body = all
    ? [
        bar(...tally.map(({ times, tone }) => [times / all, tone])),
        html("dl", {}, tally.map(entry)),
        html("p", { class: "hint" }, unchecked > 0 && doubt),
        model.shadow.differences.length > 0 && differences(model.shadow.differences),
      ]
    : empty("No request has been mirrored yet.");
  return card("shadow", model, `${share(model.shadow.share)} of requests`, outage(backend), body);
}

function canaryState({ withdrawn, results: [own] }, backend) {
  if (withdrawn) return badge("Withdrawn", "bad");
  const down = outage(backend);
  if (down) return down;
  const unserved = own.failed + own.refused;
  if (!own.done && !unserved) return badge("No results yet");
  if (!own.done || own.unserved_in_a_row >= MOST_UNSERVED) {
    return badge(own.failed > own.refused ? "Failing" : "Refusing", "bad");
  }
  return unserved / (own.done + unserved) > MOST_UNSERVED_SHARE ? badge("Degraded", "warn") : badge("Serving", "good");
}

function canary(model, backend) {
  function row(results, index) {
    const { done, failed, refused } = results;
    const cells = [
      count(done),
      percent(failed / (done + failed)),
      count(refused),
      duration(results.median_time_to_first_token_seconds),
      duration(results.median_time_between_tokens_seconds),
    ];
    const heading = html("th", { scope: "row" }, name(results.backend), index === 0 && note("canary"));
    return html(
      "tr",
      {},
      heading,
      cells.map((it) => html("td", {}, it)),
    );
  }
  const headings = ["Backend", "Done", "Failed", "Refused", "Median first token", "Median next token"].map((it) =>
    html("th", { scope: "col" }, it),
  );
  const rows = model.canary.results.map(row);
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows));
  const body = html("div", { class: "scrolls" }, table);
  return card("canary", model, `${share(model.canary.weight)} of conversations`, canaryState(model.canary, backend), body);
}

export function drawTrials({ backends, models }) {
  const backendOf = (trial) => backends.find((it) => it.name === trial.backend);
  const cards = models
    .flatMap((it) => [it.shadow && shadow(it, backendOf(it.shadow)), it.canary && canary(it, backendOf(it.canary))])
    .filter(Boolean);
  const none = "No model has a shadow or a canary. Give one either in the config to try a new backend on live traffic.";
  show($("#trials"), cards.length ? cards : html("div", { class: "card flush" }, empty(none)));
}
