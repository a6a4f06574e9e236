// A month's usage and cost: by day, by whatever is chosen, and as CSV.

import { refresh, report } from "./actions.js";
import { call, list, now } from "./api.js";
import { bars } from "./bars.js";
import { $, html, show } from "./dom.js";
import { count, money, short } from "./format.js";
import { contains, table } from "./table.js";
import { isAtLeast, me, scoped } from "./user.js";
import { name, note } from "./widgets.js";

const MONTHS = 24;
/** Each with the least role that has a use for it. */
const GROUPS = [
  ["tenant", "Tenant", "operator"],
  ["owner", "Person", "admin"],
  ["model", "Model", "member"],
  ["key", "Key", "member"],
  ["backend", "Backend", "admin"],
  ["end_user", "End user", "member"],
  ["day", "Day", "member"],
];

const form = $("#usage-query");
/** The names of the tenants' labels. They are read once, when the page first opens. */
let labels;
/** What the rows in the table are grouped by. */
let grouping = [];

function groups() {
  const plain = GROUPS.filter(([, , role]) => isAtLeast(role));
  return [...plain, ...(labels ?? []).map((label) => [`label:${label}`, `Label ${label}`])];
}

function fillChoices() {
  const option = ([value, text]) => html("option", { value }, text);
  const [year, month] = [now().getUTCFullYear(), now().getUTCMonth()];
  const months = Array.from({ length: MONTHS }, (_, back) => new Date(Date.UTC(year, month - back)));
  const spelled = new Intl.DateTimeFormat("en", { month: "long", year: "numeric", timeZone: "UTC" });
  show(form.elements.month, months.map((it) => option([it.toISOString().slice(0, 7), spelled.format(it)])));
  show(form.elements.first, groups().map(option));
  show(form.elements.second, [["", "Nothing"], ...groups()].map(option));
  form.elements.tenant.closest("label").hidden = !me.operator;
}

function query() {
  const { month, first, second, tenant } = form.elements;
  const by = [...new Set([first.value, second.value])].filter(Boolean);
  return { month: month.value, tenant: tenant.value.trim(), by: by.join(",") };
}

function group(row, column) {
  if (column === "key" && row.key_name) return [name(row.key_name), note(html("code", {}, row.key))];
  return row[column] ? name(row[column]) : note("None");
}

const listing = table($("#usage-list"), {
  noun: "rows",
  none: "Nothing was used in this month.",
  id: (it) => JSON.stringify(grouping.map((column) => it[column])),
  matches: (it, wanted) => !wanted || contains([it.key_name, ...grouping.map((column) => it[column])], wanted),
  columns: () => ({
    ...Object.fromEntries(
      grouping.map((column) => [groups().find(([known]) => known === column)?.[1], (it) => group(it, column)]),
    ),
    Requests: (it) => [count(it.requests), it.refused > 0 && note(`${count(it.refused)} refused`)],
    "Input tokens": (it) => [count(it.prompt_tokens), it.cached_tokens > 0 && note(`${count(it.cached_tokens)} cached`)],
    "Output tokens": (it) => count(it.output_tokens),
    Cost: (it) => money(it.cost),
    "Backend cost": me.operator && ((it) => money(it.backend_cost)),
  }),
});

function drawDays(month, rows) {
  const length = new Date(Date.UTC(...month.split("-").map(Number), 0)).getUTCDate();
  const days = Array.from({ length }, (_, day) => `${month}-${String(day + 1).padStart(2, "0")}`);
  const series = (label, tone, column) => ({
    label,
    tone,
    values: days.map((day) => rows.find((row) => row.day === day)?.[column] ?? 0),
  });
  const costs = [series("charged", "", "cost"), me.operator && series("paid for backends", "warn", "backend_cost")];
  show(
    $("#usage-plots"),
    bars("Tokens by day", count, short, days, [series("output", "", "output_tokens"), series("input", "other", "prompt_tokens")]),
    bars("Cost by day", money, short, days, costs.filter(Boolean)),
  );
}

export async function loadUsage() {
  fillChoices();
  const { by, ...period } = query();
  const read = (by) => list(scoped("usage", { ...period, by }));
  const [days, rows] = await Promise.all([read("day"), read(by)]).catch(listing.fail);
  drawDays(period.month, days);
  grouping = by.split(",");
  if (grouping[0] !== "day") rows.sort((a, b) => b.cost - a.cost || b.requests - a.requests);
  listing.fill(rows, false);
  if (!labels && me.operator) {
    labels = [...new Set((await list("tenants")).flatMap((tenant) => Object.keys(tenant.labels ?? {})))].sort();
    fillChoices();
  }
}

async function download() {
  const { by, month, tenant } = query();
  const response = await call("GET", scoped("usage", { by, month, tenant, format: "csv" }));
  // Without the mark, a spreadsheet would not take the file for UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", await response.blob()], { type: "text/csv" }));
  html("a", { href, download: `usage-${month}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

form.addEventListener("change", refresh);
form.addEventListener("submit", (event) => event.preventDefault());
$("#export").addEventListener("click", () => download().catch(report));
