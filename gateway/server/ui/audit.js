// Who has changed what.

import { list } from "./api.js";
import { $, html } from "./dom.js";
import { second } from "./format.js";
import { contains, table } from "./table.js";
import { me, scoped } from "./user.js";
import { badge, note } from "./widgets.js";

const MOST_LISTED = 1000;

function changes(settings) {
  const lines = Object.entries(settings ?? {}).map(([setting, value]) => `${setting} = ${JSON.stringify(value)}`);
  return lines.length ? lines.map((line) => note(line.length > 300 ? `${line.slice(0, 300)}…` : line)) : "–";
}

const listing = table($("#audit-list"), {
  noun: "lines",
  none: "Nothing has been changed yet.",
  id: (it) => `${it.time} ${it.request_id}`,
  matches: (it, wanted) => contains([it.actor, it.action, it.tenant, it.subject], wanted),
  columns: () => ({
    Time: (it) => second(it.time),
    Who: (it) => [html("bdi", {}, it.actor), it.peer && note(it.peer)],
    What: (it) => [it.action.replaceAll("_", " "), note(html("bdi", {}, it.subject))],
    Tenant: me.operator && ((it) => html("bdi", {}, it.tenant ?? "–")),
    Settings: (it) => changes(it.changes),
    Result: (it) => (it.result === "done" ? badge("Done", "good") : badge(it.result, "bad")),
  }),
});

export const loadAudit = async () => listing.fill(await list(scoped("audit", { limit: MOST_LISTED })).catch(listing.fail));
