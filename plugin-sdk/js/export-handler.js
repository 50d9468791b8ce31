/** Joins the project's `handler.js` to the WIT. */

import * as http from 'fairing:plugin/http@0.1.0';
import * as log from 'fairing:plugin/log@0.1.0';
import * as metrics from 'fairing:plugin/metrics@0.1.0';
import * as publish from 'fairing:plugin/publish@0.1.0';
import * as redis from 'fairing:plugin/redis@0.1.0';
import * as sql from 'fairing:plugin/sql@0.1.0';
import { done, reject, retry } from 'fairing:plugin/verdicts@0.1.0';

import * as project from '../handler.js';
import { Reject, Retry, describe } from './errors.js';
import { host, toDelay } from './host.js';
import { parseJson } from './json.js';
import { Message, ROW_WORDS } from './message.js';

/**
 * @type {{init?: (settings: any) => unknown, handle?: (message: Message) => unknown,
 *   handleBatch?: (messages: Message[]) => unknown}}
 */
const exported = project;
const { init, handle, handleBatch } = exported;

if (!handle === !handleBatch) {
  throw new TypeError('handler.js needs to export one function: handle(message) or handleBatch(messages)');
}

export const handler = {
  /** @param {string} settings */
  async init(settings) {
    Object.assign(host, { http, log, metrics, publish, redis, sql });
    try {
      await init?.(parseJson(settings));
    } catch (error) {
      throw describe(error);
    }
    return handle ? 'one-by-one' : 'whole-batch';
  },

  /**
   * @param {Uint8Array} buffer
   * @param {Uint8Array} rows
   */
  async handle(buffer, rows) {
    const table = new Uint32Array(rows.buffer, rows.byteOffset, rows.length / 4);
    const length = table.length / ROW_WORDS;
    if (handle) await oneByOne(handle, buffer, table, length);
    else await together(Array.from({ length }, (_, index) => new Message(buffer, table, index)));
    // The collector would let tens of megabytes of these pile up. This frees them now.
    for (const bytes of [buffer, rows]) /** @type {ArrayBuffer} */ (bytes.buffer).transfer(0);
  },
};

/**
 * @param {(message: Message) => unknown} handle
 * @param {Uint8Array} buffer
 * @param {Uint32Array} table
 * @param {number} length
 */
async function oneByOne(handle, buffer, table, length) {
  for (let index = 0; index < length; index++) {
    try {
      let result = handle(new Message(buffer, table, index));
      if (result !== undefined) result = await result;
      if (result !== undefined) {
        throw new TypeError('handle() returned a value; return nothing to acknowledge, or throw to retry');
      }
    } catch (error) {
      if (fail(index, error)) continue;
      return;
    }
    if (!done(index)) return;
  }
}

/** @param {Message[]} messages */
async function together(messages) {
  let failures;
  try {
    failures = (await handleBatch?.([...messages])) ?? new Map();
    const own = new Set(messages);
    if (!(failures instanceof Map) || ![...failures.keys()].every((message) => own.has(message))) {
      throw new TypeError('handleBatch() must return nothing, or a Map from its messages to their errors');
    }
  } catch (error) {
    failures = new Map(messages.map((message) => [message, error]));
  }
  for (const [index, message] of messages.entries()) {
    if (failures.has(message)) fail(index, failures.get(message));
    else done(index);
  }
}

/**
 * @param {number} index
 * @param {unknown} error
 * @returns {boolean} whether to go on
 */
function fail(index, error) {
  if (error instanceof Reject) return reject(index, describe(error));
  return retry(index, describe(error), toDelay(error instanceof Retry ? error.delayMillis : undefined));
}
