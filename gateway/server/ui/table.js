// A table that draws one page of its rows, with a filter.

import { html, show } from "./dom.js";
import { count } from "./format.js";
import { empty } from "./widgets.js";

const PAGE_ROWS = 50;
/** Fewer rows than this are quicker to read than to filter. */
const FILTER_FROM = 8;

/**
 * Makes a table in `parent`. `columns` maps each heading to what draws an item's cell, and that of
 * `Action` holds the row's buttons. `id` tells an item from the others, and `matches` whether the filter's text finds it.
 * `columns` may be a function that returns them. `search` is told each new text of the filter.
 */
export function table(parent, { noun, none, columns, id, matches, search }) {
  /** As they were last given, and as they are drawn. */
  let [latest, items] = [[], []];
  let page = 0;
  const filter = html("input", {
    type: "search",
    placeholder: `Filter ${noun}`,
    "aria-label": `Filter ${noun}`,
    input: () => (turnTo(0), search?.(filter.value.trim())),
  });
  const card = html("div", { class: "card flush", pointerleave: () => items !== latest && fill(latest, false) });
  card.append(empty("Loading…"));
  filter.hidden = true;
  parent.append(filter, card);

  /** A column whose cell is not a function is left out. */
  function currentColumns() {
    const all = Object.entries(typeof columns === "function" ? columns() : columns);
    return Object.fromEntries(all.filter(([, cell]) => typeof cell === "function"));
  }

  function row(item) {
    const cells = Object.entries(currentColumns()).map(([heading, cell], index) =>
      index ? html("td", { "data-heading": heading }, cell(item)) : html("th", { scope: "row" }, cell(item)),
    );
    return html("tr", {}, cells);
  }

  function turnTo(wanted) {
    page = wanted;
    items = latest;
    draw();
  }

  function pager(total, lastPage) {
    const end = Math.min(total, (page + 1) * PAGE_ROWS);
    const range = page ? `${count(page * PAGE_ROWS + 1)} to ${count(end)}` : `The first ${count(end)}`;
    // A disabled button would lose the focus.
    const button = (label, step, isAtEnd) =>
      html("button", { "data-subject": label, "aria-disabled": isAtEnd, click: () => turnTo(page + step) }, label);
    return html(
      "div",
      { class: "pager" },
      html("span", { class: "hint", role: "status" }, `${range} of ${count(total)} ${noun}`),
      button("Previous", -1, page === 0),
      button("Next", 1, page === lastPage),
    );
  }

  function draw() {
    const wanted = filter.value.trim().toLowerCase();
    const found = items.filter((item) => matches(item, wanted));
    filter.hidden = items.length < FILTER_FROM && !wanted && document.activeElement !== filter;
    if (!found.length) return show(card, empty(items.length ? `No ${noun} match the filter.` : none));
    const lastPage = Math.ceil(found.length / PAGE_ROWS) - 1;
    page = Math.max(0, Math.min(page, lastPage));
    const head = html(
      "thead",
      {},
      html(
        "tr",
        {},
        Object.keys(currentColumns()).map((it) => html("th", { scope: "col", "data-column": it }, it)),
      ),
    );
    const rows = found.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS).map(row);
    show(
      card,
      html("table", { "aria-label": noun }, head, html("tbody", {}, rows)),
      lastPage > 0 && pager(found.length, lastPage),
    );
  }

  /** Rows keep their places under the pointer, so that a click reaches the row that it was aimed at. */
  function fill(given, keepsPlaces = card.matches(":hover")) {
    const byId = new Map(given.map((item) => [id(item), item]));
    const hasSameRows = given.length === items.length && items.every((item) => byId.has(id(item)));
    latest = given;
    items = keepsPlaces && hasSameRows ? items.map((item) => byId.get(id(item))) : given;
    draw();
  }

  return {
    fill,
    /** Passes the error on. Rows that were read before stay, with `isStale` set. */
    fail(error) {
      if (items.length) fill(latest.map((item) => ({ ...item, isStale: true })));
      else show(card, empty(`The ${noun} cannot be listed now.`));
      throw error;
    },
  };
}

/** Whether any of `words` contains the filter's text. */
export const contains = (words, wanted) => words.some((word) => word?.toLowerCase().includes(wanted));
