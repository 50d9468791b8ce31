/** The origins under `allow.http`. The standard `fetch` reaches the same ones, more slowly. */

import { Failure } from './errors.js';
import { ask, decoder, ownBytes, toBytes, toPairs } from './host.js';
import { parseJson, toJson } from './json.js';

const QUOTED_BYTES = 200;

/** @typedef {{headers?: Record<string, string | bigint>, body?: string | Uint8Array | bigint, json?: unknown}} Options */

/** A whole response. */
export class Response {
  /** @param {{status: number, headers: [string, string][], body: Uint8Array}} parts */
  constructor({ status, headers, body }) {
    this.status = status;
    /** By their names in lower case. Of several, the first is kept. */
    this.headers = Object.fromEntries([...headers].reverse());
    this.body = ownBytes(body);
  }

  /** The body as UTF-8. */
  get text() {
    return decoder.decode(this.body);
  }

  /**
   * The body parsed as JSON. An integer that a `number` cannot hold exactly is a `bigint`.
   * @param {import('./json.js').JsonOptions} [options]
   * @returns {any}
   */
  json(options) {
    return parseJson(this.text, options);
  }

  /** Throws a `Failure` unless the status is 2xx. */
  success() {
    if (this.status >= 200 && this.status < 300) return this;
    const text = `the server answered ${this.status} ${new TextDecoder().decode(this.body.subarray(0, QUOTED_BYTES))}`;
    throw new Failure(this.status === 429 || this.status >= 500 ? 'unavailable' : 'invalid', text);
  }
}

/**
 * Gives the response whatever its status. Redirects to granted origins are followed.
 * @param {string} method
 * @param {string | URL} url
 * @param {Options} [options]
 */
export function request(method, url, { headers = {}, body = '', json } = {}) {
  const pairs = toPairs(headers);
  if (json !== undefined) {
    body = toJson(json);
    if (!pairs.some(([name]) => name.toLowerCase() === 'content-type')) pairs.push(['content-type', 'application/json']);
  }
  return new Response(ask('http', 'send', method, String(url), pairs, toBytes(body)));
}

/**
 * @param {string | URL} url
 * @param {Options} [options]
 */
export function get(url, options) {
  return request('GET', url, options);
}

/**
 * @param {string | URL} url
 * @param {Options} [options]
 */
export function post(url, options) {
  return request('POST', url, options);
}
