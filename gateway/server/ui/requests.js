// The open requests, each of which can be cancelled.

import { action, refresh } from "./actions.js";
import { list } from "./api.js";
import { $, html } from "./dom.js";
import { count, duration } from "./format.js";
import { table } from "./table.js";
import { name, note } from "./widgets.js";

const EFFECT = "Its reply ends at once, and its client gets the error “cancelled”.";

const listing = table($("#request-list"), {
  noun: "requests",
  none: "No request is open.",
  words: (it) => [it.id, it.tenant, it.key, it.model, it.backend],
  columns: {
    Request: (it) => html("code", {}, it.id),
    Tenant: (it) => (it.tenant ? [name(it.tenant), note(it.key)] : note("The operator")),
    Model: (it) => it.model,
    Backend: (it) => it.backend ?? note("None yet"),
    Age: (it) => duration(it.age_ms / 1000),
    "Output tokens": (it) => count(it.output_tokens),
    Action: (it) => action("Cancel", `request ${it.id}`, "DELETE", `running/${encodeURIComponent(it.id)}`, EFFECT),
  },
});

export const loadRequests = async () => listing.fill(await list("running").catch(listing.fail));

$("#look-again").addEventListener("click", refresh);
