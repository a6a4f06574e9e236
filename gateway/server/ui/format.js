// Spells numbers and times. A figure that is not known is a dash.

function speller(options) {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format.format(value) : "–");
}

export const count = speller({});
export const short = speller({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = speller({ style: "percent", maximumFractionDigits: 1 });

const cents = speller({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const money = (amount) => (amount > 0 && amount < 0.01 ? short(amount) : cents(amount));

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 1 ? `${short(seconds * 1000)} ms` : `${short(seconds)} s`;
}

/** To the minute, from the gateway's RFC 3339. */
export const time = (text) => `${text.slice(0, 10)} ${text.slice(11, 16)} UTC`;
