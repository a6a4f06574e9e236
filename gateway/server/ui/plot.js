// Draws lines over time. The SVG stretches to its box, so the labels are HTML beside it.

import { html, svg } from "./dom.js";

export const SPAN_SECONDS = 120;

/** A round number at or over `most`. */
export function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= most * 0.999);
}

/** The stretches of points that have a value. */
function stretches(points) {
  const all = [[]];
  for (const point of points) {
    if (Number.isFinite(point.value)) all.at(-1).push(point);
    else all.push([]);
  }
  return all.filter((stretch) => stretch.length);
}

function draw({ points, tone }, top, isFilled) {
  return stretches(points).flatMap((stretch) => {
    const places = stretch.map(
      ({ age, value }) => `${(SPAN_SECONDS - age).toFixed(2)} ${(100 - (100 * value) / top).toFixed(2)}`,
    );
    const path = `M${places.join("L")}`;
    return [
      isFilled && svg("path", { class: `area ${tone}`, d: `${path}V100H${SPAN_SECONDS - stretch[0].age}Z` }),
      // `h0` makes a dot of a lone point.
      svg("path", { class: `line ${tone}`, d: `${path}h0` }),
    ];
  });
}

/** Each line has a `label`, a `tone` and `points`, oldest first, each with an `age` in seconds and a `value`. */
export function plot(title, format, lines) {
  const most = Math.max(0, ...lines.flatMap(({ points }) => points.map(({ value }) => value || 0)));
  const top = ceiling(most || 1);
  const latest = ({ label, tone, points }) =>
    html("div", {}, html("dt", { class: `key ${tone}` }, label), html("dd", {}, format(points.at(-1)?.value)));
  const summary = `${title} over the last two minutes, at most ${format(most)}`;
  return html(
    "figure",
    { class: "card plot" },
    html("figcaption", {}, title),
    html("dl", {}, lines.map(latest)),
    html(
      "div",
      { class: "scale", "aria-hidden": true },
      [top, top / 2, 0].map((it) => html("span", {}, it && format(it))),
    ),
    svg(
      "svg",
      { viewBox: `0 0 ${SPAN_SECONDS} 100`, preserveAspectRatio: "none", role: "img", "aria-label": summary },
      svg("path", { class: "grid", d: [0, 50, 100].map((y) => `M0 ${y}H${SPAN_SECONDS}`).join("") }),
      lines.flatMap((line, index) => draw(line, top, index === 0)),
    ),
    html(
      "div",
      { class: "times", "aria-hidden": true },
      ["2 min ago", "now"].map((it) => html("span", {}, it)),
    ),
  );
}
