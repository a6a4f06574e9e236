// Lists and revokes the stored keys, with what each has used of its budgets.

import { action, opener, refresh } from "./actions.js";
import { get, list, now, withQuery } from "./api.js";
import { $, html, show } from "./dom.js";
import { count, money, time } from "./format.js";
import { editKey, fitKeyForm } from "./key-form.js";
import { contains, table } from "./table.js";
import { isOutOfBudget } from "./tenants.js";
import { isAtLeast, me, ownTenant, scoped } from "./user.js";
import { BUDGETS, badge, gauge, name, note, rates } from "./widgets.js";

/** With more keys than this, the filter asks the gateway. */
const MOST_LISTED = 2000;
/** With more tenants than this, one report of all is quicker than one of each. */
const MOST_REPORTS = 10;

/** By id. A button outlives the row that it was drawn for, and must open the latest settings. */
let shown = new Map();
let searched = "";
let hasMore = false;
/** Today's and this month's usage by key, as it was last read. */
let used = null;

const hasExpired = ({ expires }) => Boolean(expires) && new Date(expires) <= now();

/** Each has a `limit`, and what is `spent` of it. */
function budgetsOf(key) {
  return BUDGETS.flatMap(([setting, unit, isMoney]) => {
    const limit = key[setting] ?? key.team?.per_key?.[setting] ?? null;
    const row = used?.[setting.endsWith("day") ? 0 : 1].get(key.id);
    const spent = used ? row && (isMoney ? row.cost : row.prompt_tokens + row.output_tokens) : NaN;
    return limit === null ? [] : [{ limit, spent: spent ?? 0, unit, format: isMoney ? money : count }];
  });
}

/** `team` is the key's tenant, `null` if that is gone, and `undefined` if the tenants could not be listed. */
function state(key) {
  const { revoked, team, isStale } = key;
  if (revoked) return [badge("Revoked", "bad"), note(time(revoked))];
  if (hasExpired(key)) return badge("Expired", "warn");
  if (isStale || team === undefined) return badge("Unknown");
  if (!team) return [badge("No tenant", "bad"), note("It works again if a tenant of this name returns.")];
  if (team.suspended) return badge("Tenant suspended", "bad");
  if (team.models?.length === 0 || key.models?.length === 0) return badge("No models", "bad");
  if (isOutOfBudget(team) || team.budgets?.some(({ left }) => left === 0)) return badge("Refused by budget", "bad");
  const shares = budgetsOf(key).map(({ spent, limit }) => (limit ? spent / limit : 1));
  if (shares.some(Number.isNaN)) return badge("Unknown");
  if (shares.some((share) => share >= 1)) return badge("Budget spent", "bad");
  return shares.some((share) => share >= 0.8) ? badge("Near budget", "warn") : badge("Active", "good");
}

/** Live keys come first. */
const rank = (key) => (key.revoked ? 3 : hasExpired(key) ? 2 : key.team === null ? 1 : 0);

function actions({ id, name, tenant }) {
  const effect = `${name || "This key"}, of the tenant ${tenant}, stops working on every replica. This cannot be undone.`;
  return [
    isAtLeast("admin") && opener("Edit", id, () => editKey(shown.get(id))),
    action("Revoke", id, "DELETE", `keys/${id}`, effect),
  ];
}

function owner({ owner, owner_name, revoked }) {
  if (!owner) return note("The team");
  const effect = me.operator
    ? "For somebody who has left: their keys in all tenants stop working, and they are signed out."
    : "For somebody who has left: all their keys in this tenant stop working.";
  const offboard = action("Offboard", owner_name, "DELETE", scoped("keys", { owner }), `${effect} This cannot be undone.`);
  offboard.classList.add("quiet");
  return [html("bdi", {}, owner_name), !revoked && owner !== me.subject && note(offboard)];
}

function budgets(key) {
  const all = key.revoked ? [] : budgetsOf(key);
  return all.length ? all.map(({ spent, limit, unit, format }) => gauge(spent, limit, format, unit)) : note("None of its own");
}

const listing = table($("#key-list"), {
  noun: "keys",
  none: "No key has been made yet.",
  id: (it) => it.id,
  matches: (it, wanted) => contains([it.name, it.id, it.tenant, it.owner_name], wanted),
  search(text) {
    searched = text;
    if (hasMore) refresh();
  },
  columns: () => ({
    Key: (it) => [
      name(it.name || "Unnamed"),
      note(html("code", {}, it.id)),
      note(`Made ${time(it.created)}`),
      it.models && note(it.models.join(", ")),
    ],
    Tenant: me.operator && ((it) => html("bdi", {}, it.tenant)),
    Owner: isAtLeast("admin") && owner,
    State: state,
    Budgets: budgets,
    Expires: (it) => (it.expires ? time(it.expires) : "Never"),
    Rates: (it) => rates(it, "Default"),
    Action: (it) => !it.revoked && actions(it),
  }),
});

/** A member is told of their tenant only what concerns them. */
async function teams() {
  if (isAtLeast("admin")) return list("tenants");
  return [{ ...(await get(scoped("access"))), name: ownTenant().name }];
}

async function usageOf(keys) {
  const today = now().toISOString().slice(0, 10);
  const tenants = [...new Set(keys.map((key) => key.tenant))];
  async function byKey(period) {
    const report = (tenant) => list(withQuery("usage", { by: "key", tenant, ...period }));
    const reports = await Promise.all((tenants.length > MOST_REPORTS ? [null] : tenants).map(report));
    return new Map(reports.flat().map((row) => [row.key, row]));
  }
  return Promise.all([byKey({ from: today, to: today }), byKey({})]);
}

export async function loadKeys() {
  fitKeyForm();
  let outage;
  const unlisted = (error) => void (outage = error);
  const search = hasMore && searched;
  const path = scoped("keys", { limit: MOST_LISTED, search });
  const [keys, listed] = await Promise.all([list(path).catch(listing.fail), teams().catch(unlisted)]);
  if (!search) hasMore = keys.length === MOST_LISTED;
  show($("#more-keys"), hasMore && `Only the newest ${count(MOST_LISTED)} are listed. The filter finds the others.`);
  const byName = new Map(listed?.map((tenant) => [tenant.name, tenant]));
  const rows = keys.map((key) => ({ ...key, team: listed && (byName.get(key.tenant) ?? null) }));
  shown = new Map(rows.map((key) => [key.id, key]));
  rows.sort((a, b) => rank(a) - rank(b));
  const budgeted = rows.filter((key) => !key.revoked && budgetsOf(key).length);
  listing.fill(rows);
  if (budgeted.length) {
    used = await usageOf(budgeted).catch(unlisted);
    listing.fill([...rows]);
  }
  if (outage) throw outage;
  fitKeyForm(listed);
}
