// A table that draws a bounded number of rows, and a filter to find the rest.

import { html, show } from "./dom.js";
import { count } from "./format.js";
import { empty } from "./widgets.js";

const MOST_ROWS = 50;
/** Fewer rows than this are quicker to read than to filter. */
const FILTER_FROM = 8;

/**
 * Makes a table in `parent`. `columns` maps each heading to what draws an item's cell, the last of which holds
 * the row's action. `words` gives the texts of an item that the filter searches.
 */
export function table(parent, { noun, none, columns, words }) {
  let items = [];
  const filter = html("input", {
    type: "search",
    placeholder: `Filter ${noun}`,
    "aria-label": `Filter ${noun}`,
    input: draw,
  });
  const card = html("div", { class: "card flush" }, empty("Loading…"));
  filter.hidden = true;
  parent.append(filter, card);

  function row(item) {
    const cells = Object.entries(columns).map(([heading, cell], index) =>
      index ? html("td", { "data-heading": heading }, cell(item)) : html("th", { scope: "row" }, cell(item)),
    );
    return html("tr", {}, cells);
  }

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const found = items.filter((item) => words(item).some((word) => word?.toLowerCase().includes(wanted)));
    filter.hidden = items.length < FILTER_FROM && !wanted && document.activeElement !== filter;
    if (!found.length) return show(card, empty(items.length ? `No ${noun} match the filter.` : none));
    const head = html(
      "thead",
      {},
      html(
        "tr",
        {},
        Object.keys(columns).map((it) => html("th", { scope: "col" }, it)),
      ),
    );
    show(
      card,
      html("table", { "aria-label": noun }, head, html("tbody", {}, found.slice(0, MOST_ROWS).map(row))),
      found.length > MOST_ROWS &&
        empty(`The first ${MOST_ROWS} of ${count(found.length)} ${noun}. Filter to find others.`),
    );
  }

  return {
    fill(given) {
      items = given;
      draw();
    },
    /** Passes the error on. Rows that were read before stay. */
    fail(error) {
      if (!items.length) show(card, empty(`The ${noun} cannot be listed now.`));
      throw error;
    },
  };
}
