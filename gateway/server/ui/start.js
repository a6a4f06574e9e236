// A member's first page: what is left of their budgets, their models, and a request to start from.

import { get, list } from "./api.js";
import { $, html, show } from "./dom.js";
import { count, money } from "./format.js";
import { me, ownTenant } from "./user.js";
import { BUDGETS, bar, empty, facts, name, note, shareOf } from "./widgets.js";

const HOLDERS = { member: "Yours, over all your keys", tenant: "The team's" };

const quotedForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function snippets(model) {
  const body = JSON.stringify({ model, messages: [{ role: "user", content: "Hello!" }] });
  const curl = [
    `curl ${location.origin}/v1/chat/completions`,
    `-H "Authorization: Bearer $ROUNDHOUSE_KEY"`,
    `-H "Content-Type: application/json"`,
    `-d ${quotedForShell(body)}`,
  ].join(" \\\n  ");
  const python = [
    "import os",
    "from openai import OpenAI",
    "",
    "client = OpenAI(",
    `    base_url="${location.origin}/v1",`,
    '    api_key=os.environ["ROUNDHOUSE_KEY"],',
    ")",
    "reply = client.chat.completions.create(",
    `    model=${JSON.stringify(model)}, messages=[{"role": "user", "content": "Hello!"}]`,
    ")",
    "print(reply.choices[0].message.content)",
  ].join("\n");
  return Object.entries({ curl, Python: python }).map(([title, text]) =>
    html("figure", { class: "card" }, html("figcaption", {}, title), html("pre", { tabindex: 0 }, text)),
  );
}

function budget({ of, budget, limit, left }) {
  const [, unit, isMoney] = BUDGETS.find(([setting]) => setting === budget);
  const format = isMoney ? money : count;
  const share = shareOf(limit - left, limit);
  const tone = share >= 1 ? "bad" : share >= 0.8 ? "warn" : "";
  const text = [html("strong", {}, format(left)), ` left of ${format(limit)} ${unit}`];
  return html("li", {}, note(HOLDERS[of]), text, bar([share, tone]));
}

function perKey(quota) {
  const limits = BUDGETS.filter(([setting]) => setting in quota);
  const text = limits.map(([setting, unit, isMoney]) => `${(isMoney ? money : count)(quota[setting])} ${unit}`);
  return limits.length > 0 && html("li", {}, note("Each key"), text.join(", "));
}

export async function loadStart() {
  const tenant = ownTenant().name;
  const query = new URLSearchParams({ tenant });
  const [access, owners] = await Promise.all([get(`access?${query}`), list(`usage?by=owner&${query}`)]);
  const own = owners.filter(({ owner }) => [me.name, me.subject].includes(owner));
  const sum = (column) => own.reduce((total, row) => total + row[column], 0);
  show($("#start-title"), "Your access in ", name(tenant));
  show(
    $("#own-usage"),
    facts([
      ["Requests", count(sum("requests"))],
      ["Tokens", count(sum("prompt_tokens") + sum("output_tokens"))],
      ["Cost", money(sum("cost"))],
    ]),
  );
  const budgets = [...access.budgets.map(budget).reverse(), perKey(access.per_key)].filter(Boolean);
  show($("#own-budgets"), budgets.length ? html("ul", {}, budgets) : empty("No budget limits you."));
  const model = (it) =>
    html(
      "li",
      {},
      name(it.name),
      it.name === access.default_model && " (the default)",
      it.aliases.length > 0 && note(`Also as ${it.aliases.join(", ")}`),
    );
  show($("#own-models"), access.models.length ? html("ul", {}, access.models.map(model)) : empty("You may use no model."));
  const chats = access.models.filter((it) => it.can_chat).map((it) => it.name);
  const first = chats.includes(access.default_model) ? access.default_model : chats[0];
  $("#first-request").hidden = !first;
  show($("#snippets"), first && snippets(first));
  return access.suspended && "The operator has suspended this tenant, so its requests are refused.";
}
