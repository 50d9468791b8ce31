import { ask, decoder, encoder, ownBytes, toBytes, toDelay, toPairs } from './host.js';
import { LONG_DIGIT_RUN, parseJson } from './json.js';

/** The 32-bit words in one row of a batch's table, which the WIT describes. */
export const ROW_WORDS = 18;

/** One message. Nothing is copied or parsed until it is asked for, which must be before its call ends. */
export class Message {
  /**
   * @param {Uint8Array} buffer
   * @param {Uint32Array} table
   * @param {number} index
   */
  constructor(buffer, table, index) {
    /** @private */
    this._buffer = buffer;
    /** @private */
    this._table = table;
    /** @private */
    this._row = index * ROW_WORDS;
  }

  /**
   * A message for a unit test.
   * @param {string | Uint8Array} body
   * @param {{topic?: string, id?: string, tag?: string, keys?: string[], properties?: Record<string, string>,
   *   attempt?: number}} [options]
   */
  static of(body, { topic = 'test-topic', id = 'test-id', tag = '', keys = [], properties = {}, attempt = 1 } = {}) {
    const pairs = toPairs({ ...properties, TAGS: tag, KEYS: keys.join(' ') }).map((pair) => pair.join('\x01'));
    const parts = [topic, 'test-broker', id, pairs.join('\x02')].map((text) => encoder.encode(text));
    const table = new Uint32Array(ROW_WORDS);
    /** @type {number[]} */
    let buffer = [];
    [...parts, toBytes(body)].forEach((part, field) => {
      table.set([buffer.length, part.length], 2 * field);
      buffer = [...buffer, ...part];
    });
    table[11] = attempt;
    return new Message(Uint8Array.from(buffer), table, 0);
  }

  /** The body, already decompressed. */
  get body() {
    return ownBytes(this._bytes(8));
  }

  /** The body as UTF-8. */
  get text() {
    return decoder.decode(this._bytes(8));
  }

  /**
   * The body parsed as JSON. An integer that a `number` cannot hold exactly is a `bigint`.
   * @param {import('./json.js').JsonOptions} [options]
   * @returns {any}
   */
  json(options) {
    // The engine is an interpreter, so this hot path inlines `_bytes` and the usual case of `parseJson`.
    const table = this._table;
    const word = this._row + 8;
    const text = decoder.decode(this._buffer.subarray(table[word], table[word] + table[word + 1]));
    return options || LONG_DIGIT_RUN.test(text) ? parseJson(text, options) : JSON.parse(text);
  }

  /** The topic that the producer sent to, on a retry too. */
  get topic() {
    return decoder.decode(this._bytes(0));
  }

  /** The name of the broker that stores the message. */
  get broker() {
    return decoder.decode(this._bytes(2));
  }

  /** The same on every attempt. */
  get id() {
    return decoder.decode(this._bytes(4));
  }

  /**
   * All of them, with those that RocketMQ adds for retries and delays.
   * @returns {Record<string, string | undefined>}
   */
  get properties() {
    const properties = Object.create(null);
    for (const pair of decoder.decode(this._bytes(6)).split('\x02')) {
      const at = pair.indexOf('\x01');
      if (at > 0 && at + 1 < pair.length) properties[pair.slice(0, at)] = pair.slice(at + 1);
    }
    return properties;
  }

  /** The tag, if the producer gave one. */
  get tag() {
    return this.properties.TAGS;
  }

  /** The keys that the producer gave, in order. */
  get keys() {
    return (this.properties.KEYS ?? '').split(' ').filter(Boolean);
  }

  /** The id of the queue that this delivery was read from. */
  get queue() {
    return this._table[this._row + 10];
  }

  /** Counts from 1. */
  get attempt() {
    return this._table[this._row + 11];
  }

  /** The position in the queue. */
  get offset() {
    return this._number(12);
  }

  /** When the producer made it, in milliseconds since 1970. */
  get bornAt() {
    return this._number(14);
  }

  /** When the broker stored it, in milliseconds since 1970. */
  get storedAt() {
    return this._number(16);
  }

  /**
   * Publishes if this message succeeds. This one is acknowledged only once the broker has stored the new one.
   * @param {string} topic
   * @param {string | Uint8Array | bigint} body not empty
   * @param {{tag?: string, keys?: (string | bigint)[], properties?: Record<string, string | bigint>,
   *   delayMillis?: number, shardingKey?: string | bigint}} [options]
   */
  publish(topic, body, { tag, keys = [], properties = {}, delayMillis, shardingKey } = {}) {
    ask('publish', 'send', this._row / ROW_WORDS, {
      topic: String(topic),
      body: toBytes(body),
      tag: tag?.toString(),
      keys: keys.map(String),
      properties: toPairs(properties),
      delayMillis: toDelay(delayMillis),
      shardingKey: shardingKey?.toString(),
    });
  }

  /**
   * @private
   * @param {number} word
   */
  _bytes(word) {
    const start = this._table[this._row + word];
    return this._buffer.subarray(start, start + this._table[this._row + word + 1]);
  }

  /**
   * @private
   * @param {number} word
   */
  _number(word) {
    return this._table[this._row + word] + (this._table[this._row + word + 1] | 0) * 2 ** 32;
  }
}
