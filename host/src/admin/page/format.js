/**
 * Strings become text, and never markup.
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/** @param {number | null | undefined} value */
export function count(value) {
  return value === null || value === undefined ? '–' : Math.round(value).toLocaleString('en');
}

/** @param {number} value */
export function shortCount(value) {
  return value.toLocaleString('en', { notation: 'compact', maximumSignificantDigits: 3 });
}

/** @param {number} seconds */
export function duration(seconds) {
  /** @type {[number, string][]} */
  const units = [
    [86400, 'd'],
    [3600, 'h'],
    [60, 'min'],
    [1, 's'],
  ];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, 'ms'];
  return `${Number((Math.max(seconds, 0) / size).toPrecision(seconds / size < 100 ? 2 : 3))} ${unit}`;
}
