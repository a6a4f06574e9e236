// Each tenant's usage against its budgets.

import { action, opener } from "./actions.js";
import { list, now } from "./api.js";
import { $, html } from "./dom.js";
import { count, money } from "./format.js";
import { contains, table } from "./table.js";
import { editTenant } from "./tenant-form.js";
import { me, ownTenant, scoped } from "./user.js";
import { badge, gauge, name, note, rates, shareOf } from "./widgets.js";

/** If so little of a budget is used, it is the size of a request that makes it not fit. */
const HARDLY_USED = 0.1;
const NOTHING = { requests: 0, tokens: 0, cost: 0 };
const UNKNOWN = { requests: NaN, tokens: NaN, cost: NaN };

/** Returns the function that gives a tenant's usage. */
async function usage(period) {
  const rows = await list(scoped("usage", { by: "tenant", ...period }));
  const byTenant = new Map(rows.map((row) => [row.tenant, { ...row, tokens: row.prompt_tokens + row.output_tokens }]));
  return (tenant) => byTenant.get(tenant) ?? NOTHING;
}

/** The largest share that it has used of any budget. */
function pressure(tenant, day, month) {
  const budgets = [
    [day.tokens, tenant.tokens_per_day],
    [month.tokens, tenant.tokens_per_month],
    [day.cost, tenant.cost_per_day],
    [month.cost, tenant.cost_per_month],
  ];
  return Math.max(0, ...budgets.map(([used, limit]) => (limit === null ? 0 : shareOf(used, limit) || 0)));
}

/** A budget refuses a request that does not fit in what is left, which may be long before it is used up. */
export const isOutOfBudget = ({ refusal }) => refusal?.code === "insufficient_quota";

function state(tenant) {
  const { suspended, models, pressure, refusal, isStale, day, month } = tenant;
  if (isStale) return badge("Unknown");
  if (suspended) return badge("Suspended", "bad");
  if (models?.length === 0) return badge("No models", "bad");
  const reason = refusal && html("details", {}, html("summary", {}, "Last refusal"), note(refusal.message));
  if (isOutOfBudget(tenant) && pressure < HARDLY_USED) return [badge("Request too large", "warn"), reason];
  if (pressure >= 1 || isOutOfBudget(tenant)) return [badge("Budget spent", "bad"), reason];
  if (day === UNKNOWN || month === UNKNOWN) return [badge("Unknown"), reason];
  if (refusal) return [badge(refusal.code === "rate_limit_exceeded" ? "Rate limited" : "Refused", "warn"), reason];
  return pressure >= 0.8 ? badge("Near budget", "warn") : badge("Active", "good");
}

function suspend(tenant) {
  const path = `tenants/${encodeURIComponent(tenant.name)}/suspend`;
  const effect = "Every replica refuses its new requests until you resume it. Those that are open go on.";
  return tenant.suspended
    ? action("Resume", tenant.name, "DELETE", path)
    : action("Suspend", tenant.name, "POST", path, effect);
}

function actions(tenant) {
  if (tenant.source !== "store") return suspend(tenant);
  const effect = "Its keys are revoked, and its usage stays. This cannot be undone.";
  return [
    opener("Edit", tenant.name, () => editTenant(shown.get(tenant.name))),
    suspend(tenant),
    action("Remove", tenant.name, "DELETE", `tenants/${encodeURIComponent(tenant.name)}`, effect),
  ];
}

/** By name. A button outlives the row that it was drawn for, and must open the latest settings. */
let shown = new Map();

const labelsOf = ({ labels = {} }) => Object.entries(labels).map((pair) => pair.join("="));

const listing = table($("#tenant-list"), {
  noun: "tenants",
  none: "There is no tenant yet.",
  id: (it) => it.name,
  matches: (it, wanted) => contains([it.name, ...labelsOf(it)], wanted),
  columns: () => ({
    Tenant: (it) => [
      name(it.name),
      note(`${count(it.month.requests)} ${it.month.requests === 1 ? "request" : "requests"} this month`),
      it.labels && note(labelsOf(it).join(", ")),
      it.source === "config" && me.operator && note("Set in the config file"),
    ],
    State: state,
    "Tokens today": (it) => gauge(it.day.tokens, it.tokens_per_day, count),
    "Tokens this month": (it) => gauge(it.month.tokens, it.tokens_per_month, count),
    "Cost today": (it) => gauge(it.day.cost, it.cost_per_day, money),
    "Cost this month": (it) => gauge(it.month.cost, it.cost_per_month, money),
    Rates: (it) => rates(it, "No limit"),
    Action: me.operator && actions,
  }),
});

export async function loadTenants() {
  const today = now().toISOString().slice(0, 10);
  // Without the store a tenant can still be suspended, so the rows are shown before its error is.
  let outage;
  const unknown = (error) => ((outage = error), () => UNKNOWN);
  const periods = [{ from: today, to: today }, {}].map((period) => usage(period).catch(unknown));
  $("#add-tenant").hidden = !me.operator;
  const [all, ofDay, ofMonth] = await Promise.all([list("tenants").catch(listing.fail), ...periods]);
  const tenants = me.operator ? all : all.filter((tenant) => tenant.name === ownTenant().name);
  shown = new Map(tenants.map((tenant) => [tenant.name, tenant]));
  $("#no-tenants").hidden = !tenants.length || tenants.some((tenant) => tenant.name !== "anonymous");
  const rows = tenants.map((tenant) => {
    const [day, month] = [ofDay(tenant.name), ofMonth(tenant.name)];
    return { ...tenant, day, month, pressure: pressure(tenant, day, month) };
  });
  const urgency = (it) => Math.max(it.pressure, isOutOfBudget(it) ? 1 : 0);
  listing.fill(
    rows.sort((a, b) => b.suspended - a.suspended || urgency(b) - urgency(a) || b.month.tokens - a.month.tokens),
  );
  if (outage) throw outage;
}
