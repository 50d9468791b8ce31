/** JSON whose numbers keep their digits. */

import { Decimal } from './decimal.js';

/** @typedef {{decimals?: boolean}} JsonOptions `decimals` gives a `Decimal` for each number with a fraction or exponent */

const { parse, stringify, rawJSON } = /** @type {any} */ (JSON);

/** Every unsafe integer has 16 digits or more. Spelled out, the pattern lets the engine skip several characters at a time. */
export const LONG_DIGIT_RUN = new RegExp('\\d'.repeat(16));
/** Rules out most digit runs in strings and fractions, and timestamps in microseconds. */
const UNSAFE_INTEGER = /(?:^|[:,[\s])-?(?:9\d{15}|\d{17})/;

/**
 * As `JSON.parse`, but an integer that a `number` cannot hold exactly is a `bigint`.
 * @param {string} text
 * @param {JsonOptions} [options]
 * @returns {any}
 */
export function parseJson(text, options) {
  if (options?.decimals) return parse(text, reviveDecimal);
  // A reviver is called for every value, so it is used only where it may matter.
  return LONG_DIGIT_RUN.test(text) && UNSAFE_INTEGER.test(text) ? parse(text, reviveInteger) : parse(text);
}

/**
 * @param {string} _key
 * @param {unknown} value
 * @param {{source: string}} context
 */
function reviveInteger(_key, value, context) {
  if (typeof value !== 'number' || Number.isSafeInteger(value)) return value;
  return /^-?\d+$/.test(context.source) ? BigInt(context.source) : value;
}

/**
 * @param {string} key
 * @param {unknown} value
 * @param {{source: string}} context
 */
function reviveDecimal(key, value, context) {
  if (typeof value === 'number' && /[.e]/i.test(context.source)) return new Decimal(context.source);
  return reviveInteger(key, value, context);
}

/**
 * As `JSON.stringify`, but it throws on a value that would silently become `{}` or nothing.
 * @param {unknown} root
 * @returns {string}
 */
export function toJson(root) {
  const text = JSON.stringify(root);
  if (text === undefined) throw new TypeError(`a ${typeof root} has no JSON form`);
  // A replacer is called for every value, so it is used only where it may matter.
  if (text.includes('{}')) JSON.stringify(root, refuseOpaqueObject);
  return text;
}

/**
 * @param {string} _key
 * @param {unknown} value
 */
function refuseOpaqueObject(_key, value) {
  if (typeof value !== 'object') return value;
  const type = Object.prototype.toString.call(value).slice('[object '.length, -1);
  if (/Map$|Set$|Iterator$|^(Generator|Promise|ArrayBuffer|DataView|RegExp)$/.test(type)) {
    throw new TypeError(`a ${type} has no JSON form; convert it to an array or a plain object`);
  }
  return value;
}

/**
 * `message.json()` may hold a `bigint`, on which the standard `JSON.stringify` throws. This one writes its digits, and
 * changes the result of no call that succeeded before.
 * @param {unknown} root
 * @param {any} [replacer]
 * @param {string | number} [space]
 */
JSON.stringify = function (root, replacer, space) {
  try {
    return stringify(root, replacer, space);
  } catch (error) {
    if (!(error instanceof TypeError) || Array.isArray(replacer)) throw error;
  }
  /** @type {(this: unknown, key: string, value: unknown) => unknown} */
  const replaceBigInt = function (key, value) {
    const replaced = typeof replacer === 'function' ? replacer.call(this, key, value) : value;
    return typeof replaced === 'bigint' ? rawJSON(String(replaced)) : replaced;
  };
  return stringify(root, replaceBigInt, space);
};
