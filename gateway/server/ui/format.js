// Spells numbers and times. A figure that is not known is a dash.

function speller(options) {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format.format(value) : "–");
}

export const count = speller({});
export const short = speller({ notation: "compact", maximumSignificantDigits: 3 });
/** To the billionth, as the gateway counts it. */
export const money = speller({ minimumFractionDigits: 2, maximumFractionDigits: 9 });
/** A share from the config. */
export const share = speller({ style: "percent", maximumSignificantDigits: 6 });

const tenths = speller({ style: "percent", maximumFractionDigits: 1 });

/** A measured share. It is never rounded to none or to all. */
export function percent(value) {
  if (value > 0 && value < 0.001) return "<0.1%";
  return value > 0.999 && value < 1 ? ">99.9%" : tenths(value);
}

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 1 ? `${short(seconds * 1000)} ms` : `${short(seconds)} s`;
}

/** To the minute, from the gateway's RFC 3339. */
export const time = (text) => `${text.slice(0, 10)} ${text.slice(11, 16)} UTC`;

const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

/** Such as "in 3 minutes". */
export function fromNow(seconds) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= 1.5 * length) ?? UNITS.at(-1);
  return new Intl.RelativeTimeFormat("en").format(Math.round(seconds / length), unit);
}

export const second = (text) => `${text.slice(0, 10)} ${text.slice(11, 19)} UTC`;
