// The small parts that the pages share.

import { html } from "./dom.js";
import { count } from "./format.js";

/** `tone` is `good`, `warn` or `bad`. */
export const badge = (text, tone = "") => html("span", { class: `badge ${tone}` }, text);

/** Isolated, so that a right-to-left name cannot reorder what stands beside it. */
export const name = (text) => html("bdi", { class: "name" }, text);

export const note = (...text) => html("small", {}, ...text);

export const empty = (text) => html("p", { class: "empty" }, text);

/** `parts` are pairs of a share and a tone. The figures must stand beside it as text. */
export function bar(...parts) {
  const segment = ([share, tone]) => {
    const element = html("span", { class: tone });
    // The content security policy allows this, but no `style` attribute.
    element.style.width = `${Math.min(share, 1) * 100}%`;
    return element;
  };
  return html("div", { class: "bar", "aria-hidden": true }, parts.filter(([share]) => share > 0).map(segment));
}

export const shareOf = (used, limit) => (limit === 0 ? 1 : used / limit);

/** What is used of a limit, which may be `null`. */
export function gauge(used, limit, format, unit) {
  if (limit === null) return html("div", { class: "gauge" }, format(used));
  const share = shareOf(used, limit);
  const tone = share >= 1 ? "bad" : share >= 0.8 ? "warn" : "";
  const whole = html("span", {}, `of ${format(limit)}`, unit && ` ${unit}`);
  return html("div", { class: "gauge" }, `${format(used)} `, whole, bar([share, tone]));
}

/** The rates of a tenant or a key. */
export function rates(holder, none) {
  const limits = [
    [holder.requests_per_minute, "requests a minute"],
    [holder.tokens_per_minute, "tokens a minute"],
    [holder.max_concurrent, "at once"],
  ].filter(([limit]) => limit);
  return limits.length ? limits.map(([limit, unit]) => note(`${count(limit)} ${unit}`)) : note(none);
}

/** Its name in the API, what it is called, and whether it is money. */
export const BUDGETS = [
  ["tokens_per_day", "tokens a day", false],
  ["tokens_per_month", "tokens a month", false],
  ["cost_per_day", "a day", true],
  ["cost_per_month", "a month", true],
];

/** A list of terms, each with what it stands for. Pairs without a value are left out. */
export const facts = (pairs) =>
  html(
    "dl",
    { class: "facts" },
    pairs.filter(([, value]) => value).map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value))),
  );
