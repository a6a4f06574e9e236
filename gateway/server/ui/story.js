// The dialog that tells what happened to one request.

import { report } from "./actions.js";
import { get } from "./api.js";
import { $, html, show } from "./dom.js";
import { count, duration, money, second } from "./format.js";
import { badge, bar, facts, name, note } from "./widgets.js";

const TONES = { done: "good", accepted: "good", cancelled: "", unfinished: "", skipped: "warn", limited: "warn" };
const PHASES = [
  ["prepare_ms", "Preparing", "other"],
  ["queue_ms", "Queueing", "warn"],
  ["generate_ms", "Generating", ""],
];

export const outcomeBadge = (outcome) => badge(outcome[0].toUpperCase() + outcome.slice(1), TONES[outcome] ?? "bad");

const milliseconds = (ms) => (ms === null ? null : duration(ms / 1000));
const text = (value) => value && html("bdi", {}, value);

function phases(story) {
  const known = PHASES.filter(([column]) => story[column] !== null && story.outcome !== "rejected");
  const term = ([column, label, tone]) => [html("span", { class: `key ${tone}` }, label), milliseconds(story[column])];
  return [
    known.length > 0 && bar(...known.map(([column, , tone]) => [story[column] / story.duration_ms, tone])),
    facts([...known.map(term), ["First token", milliseconds(story.first_token_ms)], ["In all", milliseconds(story.duration_ms)]]),
  ];
}

function attempt({ backend, outcome, at_ms, error }) {
  const when = at_ms !== null && html("span", { class: "hint" }, ` after ${milliseconds(at_ms)}`);
  return html("li", {}, name(backend), " ", outcomeBadge(outcome), when, error && note(error.message));
}

function draw(story) {
  const { error, attempts } = story;
  const cached = story.cached_tokens ? ` (${count(story.cached_tokens)} cached)` : "";
  show(
    $("#story-body"),
    html("p", {}, outcomeBadge(story.outcome), " ", html("code", {}, story.request_id)),
    error && html("p", { class: "problem" }, `${error.code}: ${error.message}`),
    facts([
      ["Time", second(story.time)],
      ["Status", String(story.status ?? "None was sent")],
      ["Tenant", text(story.tenant) || "No valid key"],
      ["Key", text(story.key)],
      ["End user", text(story.end_user)],
      ["Model", text(story.model)],
      ["Tokens", story.backend && `${count(story.prompt_tokens)} in${cached}, ${count(story.output_tokens)} out`],
      ["Cost", story.backend && money(story.cost)],
      ["Backend cost", story.backend_cost > 0 && money(story.backend_cost)],
      ["Replica", text(story.replica)],
      ["The caller's id", text(story.client_request_id)],
    ]),
    html("h3", {}, "Time spent"),
    phases(story),
    html("h3", {}, "Attempts"),
    attempts.length ? html("ol", {}, attempts.map(attempt)) : html("p", {}, "No backend was asked."),
  );
  $("#story").showModal();
}

export const tellStory = (id) => get(`requests/${encodeURIComponent(id)}`).then(draw, report);
