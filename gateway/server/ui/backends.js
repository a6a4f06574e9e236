// Each backend's health and load.

import { action } from "./actions.js";
import { $ } from "./dom.js";
import { count, percent } from "./format.js";
import { recentAttempts } from "./history.js";
import { contains, table } from "./table.js";
import { badge, gauge, name, note } from "./widgets.js";

/** So many attempts, of which none was served, are no accident. */
const MOST_UNSERVED = 3;

export const backendsOf = ({ backends, fallbacks, canary, shadow }) =>
  [...new Set([...backends, ...fallbacks, canary?.backend, shadow?.backend])].filter(Boolean);

/** An engine may answer every probe, and serve no request. */
function state({ name, drained, engines, answering, in_rotation }) {
  if (!answering) return badge("Down", "bad");
  const { done, failed, refused, output } = recentAttempts(name);
  if (!drained && !done && !output && failed + refused >= MOST_UNSERVED) {
    return badge(failed > refused ? "Failing" : "Refusing", "bad");
  }
  if (Math.min(answering, in_rotation) < engines) return badge("Degraded", "warn");
  return !drained && badge("Healthy", "good");
}

const health = (it) => [state(it), it.drained && badge("Drained", "warn"), it.error && note(it.error)];

function drain(backend) {
  const path = `backends/${encodeURIComponent(backend.name)}/drain`;
  const effect = "It finishes its requests and gets no more. A model that has no other backend will fail.";
  return backend.drained
    ? action("Resume", backend.name, "DELETE", path)
    : action("Drain", backend.name, "POST", path, effect);
}

const listing = table($("#backend-list"), {
  noun: "backends",
  none: "The config has no backends.",
  id: (it) => it.name,
  matches: (it, wanted) => contains([it.name, ...it.models], wanted),
  columns: {
    Backend: (it) => [name(it.name), note(it.models.join(", ") || "No model uses it")],
    Health: health,
    Engines: (it) => `${count(it.in_rotation)} of ${count(it.engines)}`,
    "In flight": (it) => gauge(it.in_flight, it.capacity || null, count),
    Waiting: (it) => count(it.sum("backend_waiting")),
    "KV cache": (it) => {
      const capacity = it.sum("backend_kv_capacity_tokens");
      return capacity ? gauge(it.sum("backend_kv_tokens"), capacity, count) : "–";
    },
    "Cache hits": (it) =>
      percent(it.sum("backend_tokens_total", { kind: "cached" }) / it.sum("backend_tokens_total", { kind: "prompt" })),
    Action: drain,
  },
});

export function drawBackends({ backends, models, metrics }) {
  const rows = backends.map((backend) => ({
    ...backend,
    models: models.filter((model) => backendsOf(model).includes(backend.name)).map((model) => model.name),
    sum: (series, labels) => metrics.sum(series, { ...labels, backend: backend.name }),
  }));
  listing.fill(rows);
}
