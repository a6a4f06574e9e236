// Reads the Prometheus text of /admin/metrics.

const SAMPLE = /^roundhouse_(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescaped = (text) => text.replace(/\\(.)/gs, (_, escaped) => (escaped === "n" ? "\n" : escaped));

export class Metrics {
  #byName = new Map();

  constructor(text) {
    for (const line of text.split("\n")) {
      const [, name, labels = "", value] = SAMPLE.exec(line) ?? [];
      if (!name) continue;
      const pairs = [...labels.matchAll(LABEL)].map(([, label, text]) => [label, unescaped(text)]);
      if (!this.#byName.has(name)) this.#byName.set(name, []);
      this.#byName.get(name).push({ ...Object.fromEntries(pairs), value: Number(value) });
    }
  }

  /** The samples of a name, without its prefix, that have these labels. */
  samples(name, labels = {}) {
    const wanted = Object.entries(labels);
    return (this.#byName.get(name) ?? []).filter((sample) => wanted.every(([label, text]) => sample[label] === text));
  }

  sum(name, labels) {
    return this.samples(name, labels).reduce((sum, sample) => sum + sample.value, 0);
  }

  /** A histogram, as a map from each upper bound to the count of all that are within it. */
  buckets(name, labels) {
    const buckets = new Map();
    for (const { le, value } of this.samples(`${name}_bucket`, labels)) {
      const bound = le === "+Inf" ? Infinity : Number(le);
      buckets.set(bound, (buckets.get(bound) ?? 0) + value);
    }
    return buckets;
  }
}

/** Of what a histogram has gained since `before`, interpolated as Prometheus does. It is NaN if that is nothing. */
export function quantile(share, buckets, before = new Map()) {
  const gained = (bound) => buckets.get(bound) - (before.get(bound) ?? 0);
  const rank = share * gained(Infinity);
  if (!(rank > 0)) return NaN;
  let [floor, below] = [0, 0];
  for (const bound of buckets.keys()) {
    if (gained(bound) >= rank) {
      return bound === Infinity ? floor : floor + ((bound - floor) * (rank - below)) / (gained(bound) - below);
    }
    [floor, below] = [bound, gained(bound)];
  }
}
