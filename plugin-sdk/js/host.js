import { Failure } from './errors.js';

/**
 * The host's interfaces by name, as the WIT describes them. Outside the sandbox there are none, and a unit test may
 * put its own here.
 * @type {Record<string, Record<string, (...parameters: any[]) => any> | undefined>}
 */
export const host = {};

export const encoder = new TextEncoder();
export const decoder = new TextDecoder('utf-8', { fatal: true, ignoreBOM: true });

/**
 * Calls the host, and throws its failure as a `Failure`.
 * @param {string} name of the interface
 * @param {string} method
 * @param {unknown[]} parameters
 * @returns {any}
 */
export function ask(name, method, ...parameters) {
  const offered = host[name];
  if (!offered) throw new Error(`this needs the sandbox; run it with \`fairing test\`, or set host.${name}`);
  try {
    return offered[method](...parameters);
  } catch (error) {
    const failure = /** @type {any} */ (error).payload;
    throw failure ? new Failure(failure.kind, failure.text) : error;
  }
}

/**
 * What the host gives is made in another realm, where `instanceof` does not know it. This copies it into ours.
 * @param {Uint8Array} bytes
 */
export function ownBytes(bytes) {
  return new Uint8Array(bytes);
}

/** @param {string | Uint8Array | bigint} value */
export function toBytes(value) {
  if (typeof value === 'string') return encoder.encode(value);
  if (value instanceof Uint8Array) return value;
  if (typeof value === 'bigint') return encoder.encode(String(value));
  throw new TypeError(`a string or a Uint8Array is needed, not ${typeof value}; use JSON.stringify for an object`);
}

/** @param {number | undefined} millis */
export function toDelay(millis) {
  return millis !== undefined && millis > 0 ? BigInt(Math.ceil(Math.min(millis, Number.MAX_SAFE_INTEGER))) : undefined;
}

/** @param {Record<string, unknown>} record */
export function toPairs(record) {
  return Object.entries(record).map(([name, value]) => [name, String(value)]);
}

/**
 * Throws on an integer that may already have been rounded.
 * @param {unknown} value
 */
export function refuseUnsafeInteger(value) {
  if (Number.isInteger(value) && !Number.isSafeInteger(value)) {
    throw new RangeError(`the number ${value} may have lost digits; pass a bigint, a Decimal or a string`);
  }
}

/**
 * A plain number, unless that would lose digits.
 * @param {bigint} integer
 */
export function toNumber(integer) {
  return Number.isSafeInteger(Number(integer)) ? Number(integer) : integer;
}
