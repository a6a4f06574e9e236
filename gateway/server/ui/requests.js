// The open requests, each of which can be cancelled.

import { action, refresh } from "./actions.js";
import { list } from "./api.js";
import { $, html } from "./dom.js";
import { count, duration } from "./format.js";
import { loadRecords } from "./records.js";
import { contains, table } from "./table.js";
import { me } from "./user.js";
import { name, note } from "./widgets.js";

/** A reply's own id is the request's, after one of these. */
const PREFIXES = ["chatcmpl-", "cmpl-", "msg_", "resp_", "rerank-"];
const EFFECT = "Its reply ends at once, and its client gets the error “cancelled”.";

function matches({ id, tenant, key, model, backend }, wanted) {
  const isItsReply = wanted.includes(id) || PREFIXES.some((it) => wanted.startsWith(it) && (it + id).startsWith(wanted));
  return isItsReply || contains([id, tenant, key, model, backend], wanted);
}

const listing = table($("#request-list"), {
  noun: "requests",
  none: "No request is open.",
  id: (it) => it.id,
  matches,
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

export async function loadRequests() {
  $("#open-requests").hidden = !me.operator;
  await Promise.all([loadRecords(), me.operator && list("running").catch(listing.fail).then(listing.fill)]);
}

$("#look-again").addEventListener("click", refresh);
