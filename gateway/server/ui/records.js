// The latest requests in the ledger, each of which opens its story.

import { opener, refresh } from "./actions.js";
import { list, now } from "./api.js";
import { $, html } from "./dom.js";
import { count, duration, money, second } from "./format.js";
import { outcomeBadge, tellStory } from "./story.js";
import { contains, table } from "./table.js";
import { me, scoped } from "./user.js";
import { note } from "./widgets.js";

const MOST_LISTED = 500;
const DAY_MS = 86_400_000;

const form = $("#record-query");

const listing = table($("#record-list"), {
  noun: "records",
  none: "No request matches.",
  id: (it) => it.request_id,
  matches: (it, wanted) =>
    contains([it.request_id, it.client_request_id, it.tenant, it.key, it.end_user, it.model, it.backend], wanted),
  columns: () => ({
    Time: (it) => [second(it.time), note(html("code", {}, it.request_id))],
    Caller: (it) => [me.operator && html("bdi", {}, it.tenant || "No valid key"), note(it.key)],
    Model: (it) => [html("bdi", {}, it.model || "–"), it.backend && note(`on ${it.backend}`)],
    Outcome: (it) => [outcomeBadge(it.outcome), it.error_code && note(`${it.status} ${it.error_code}`)],
    Tokens: (it) => [count(it.prompt_tokens + it.output_tokens), it.cost > 0 && note(`cost ${money(it.cost)}`)],
    Took: (it) => duration(it.duration_ms / 1000),
    Action: (it) => opener("Story", `of ${it.request_id}`, () => tellStory(it.request_id)),
  }),
});

export async function loadRecords() {
  const { outcome, from, to, tenant } = form.elements;
  tenant.closest("label").hidden = !me.operator;
  const end = to.value ? Date.parse(`${to.value}Z`) + 59_999 : now().getTime();
  const query = {
    from: from.value || new Date(end - DAY_MS).toISOString(),
    to: to.value && new Date(end).toISOString(),
    outcome: outcome.value,
    tenant: tenant.value.trim(),
    limit: MOST_LISTED,
  };
  listing.fill(await list(scoped("requests", query)).catch(listing.fail), false);
}

form.addEventListener("change", refresh);
form.addEventListener("submit", (event) => event.preventDefault());
$("#find-request").addEventListener("submit", (event) => {
  event.preventDefault();
  tellStory(event.target.elements.id.value.trim());
});
