// Draws a bar for each day of a month, in the frame of the overview's plots.

import { html, svg } from "./dom.js";
import { ceiling } from "./plot.js";

/** `days` are dates. Each series has a `label`, a `tone`, and `values`, one for each day. */
export function bars(title, format, formatScale, days, series) {
  const most = Math.max(0, ...series.flatMap(({ values }) => values));
  const top = ceiling(most || 1);
  const width = 0.8 / series.length;
  const total = ({ label, tone, values }) =>
    html(
      "div",
      {},
      html("dt", { class: `key ${tone}` }, label),
      html("dd", {}, format(values.reduce((sum, value) => sum + value, 0))),
    );
  const draw = ({ label, tone, values }, place) =>
    values.map((value, day) => {
      const height = Math.max((100 * value) / top, 1);
      const box = { class: tone, x: day + 0.1 + place * width, y: 100 - height, width, height };
      return value > 0 && svg("rect", box, svg("title", {}, `${days[day]}, ${label}: ${format(value)}`));
    });
  const summary = `${title}, at most ${format(most)}`;
  return html(
    "figure",
    { class: "card plot" },
    html("figcaption", {}, title),
    html("dl", {}, series.map(total)),
    html(
      "div",
      { class: "scale", "aria-hidden": true },
      [top, top / 2, 0].map((it) => html("span", {}, it && formatScale(it))),
    ),
    svg(
      "svg",
      { viewBox: `0 0 ${days.length} 100`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      svg("path", { class: "grid", d: [0, 50, 100].map((y) => `M0 ${y}H${days.length}`).join("") }),
      series.flatMap(draw),
    ),
    html(
      "div",
      { class: "times", "aria-hidden": true },
      [days[0], days.at(-1)].map((it) => html("span", {}, it)),
    ),
  );
}
