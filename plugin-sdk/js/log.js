import { describe } from './errors.js';
import { host } from './host.js';

const LEVELS = ['error', 'warn', 'info', 'debug', 'trace'];

/** @type {number | undefined} */
let mostDetailed;

/** @param {unknown} part */
function show(part) {
  if (part instanceof Error) return describe(part);
  if (typeof part !== 'object') return String(part);
  return JSON.stringify(part, (_, value) => (typeof value === 'bigint' ? String(value) : value));
}

/** @param {number} level */
function writer(level) {
  /** @param {unknown[]} parts */
  return (...parts) => {
    mostDetailed ??= LEVELS.indexOf(host.log?.maxLevel());
    if (level <= mostDetailed) host.log?.write(LEVELS[level], parts.map(show).join(' '));
  };
}

/** Writes to the host's log. `console.log` writes to its standard output. */
export const log = { error: writer(0), warn: writer(1), info: writer(2), debug: writer(3), trace: writer(4) };
