import { Decimal } from './decimal.js';
import { Failure } from './errors.js';
import { ask, ownBytes, refuseUnsafeInteger, toNumber } from './host.js';
import { parseJson, toJson } from './json.js';

/**
 * An object is JSON. An array is JSON too, or a list for PostgreSQL's `= any($1)`.
 * @typedef {null | undefined | boolean | number | bigint | Decimal | string | Uint8Array | Date | object} Parameter
 */

/** One of the databases under `allow.sql`. Placeholders are its own: `$1` on PostgreSQL, `?` on the others. */
export class Database {
  #name;
  #options;

  /**
   * @param {string} name in the configuration
   * @param {{decimals?: boolean}} [options] `decimals` gives a `Decimal` for each decimal column, and inside JSON columns
   */
  constructor(name, { decimals = false } = {}) {
    this.#name = String(name);
    this.#options = { decimals };
  }

  /**
   * Gives the number of rows changed.
   * @param {string} statement
   * @param {Parameter[]} [parameters]
   */
  execute(statement, parameters = []) {
    return this.executeMany(statement, [parameters]);
  }

  /**
   * Runs the statement for each row, all or none, in far less time than one by one.
   * @param {string} statement
   * @param {Parameter[][]} rows
   */
  executeMany(statement, rows) {
    if (rows.some((row) => row.length !== rows[0].length)) {
      throw new Failure('invalid', 'each row needs the same number of parameters');
    }
    return Number(ask('sql', 'execute', this.#name, statement, rows.length, rows.flatMap((row) => row.map(bind))));
  }

  /**
   * Gives each row by the names of its columns. A decimal is a string, and a very large integer a `bigint`.
   * @param {string} statement
   * @param {Parameter[]} [parameters]
   * @returns {Record<string, any>[]}
   */
  query(statement, parameters = []) {
    /** @type {{columns: string[], values: {tag: string, val: any}[]}} */
    const { columns, values } = ask('sql', 'query', this.#name, statement, parameters.map(bind));
    return Array.from({ length: values.length / (columns.length || 1) }, (_, row) =>
      Object.fromEntries(
        columns.map((name, column) => [name, read(values[row * columns.length + column], this.#options)]),
      ),
    );
  }

  /**
   * Commits when `work` returns or its promise is kept, and otherwise rolls back. Transactions nest.
   * @template T
   * @param {() => T} work
   * @returns {T}
   */
  transaction(work) {
    /** @param {any} result */
    const commit = (result) => {
      ask('sql', 'commit', this.#name);
      return result;
    };
    /** @param {unknown} error */
    const rollBack = (error) => {
      try {
        ask('sql', 'rollback', this.#name);
      } catch {
        // The transaction is over either way, and the first error says why.
      }
      throw error;
    };
    ask('sql', 'begin', this.#name);
    let result;
    try {
      result = work();
    } catch (error) {
      rollBack(error);
    }
    return result instanceof Promise ? /** @type {T} */ (result.then(commit, rollBack)) : commit(result);
  }
}

/** @param {Parameter} value */
function bind(value) {
  if (value === null || value === undefined) return { tag: 'null' };
  if (typeof value === 'boolean') return { tag: 'boolean', val: value };
  if (typeof value === 'string') return { tag: 'text', val: value };
  if (typeof value === 'number') {
    if (Number.isSafeInteger(value)) return { tag: 'integer', val: BigInt(value) };
    refuseUnsafeInteger(value);
    return { tag: 'real', val: value };
  }
  if (typeof value === 'bigint') {
    return BigInt.asIntN(64, value) === value ? { tag: 'integer', val: value } : { tag: 'decimal', val: String(value) };
  }
  if (value instanceof Uint8Array) return { tag: 'bytes', val: value };
  if (value instanceof Date) return { tag: 'timestamp', val: BigInt(value.getTime()) * 1000n };
  if (value instanceof Decimal) return { tag: 'decimal', val: value.digits };
  return { tag: 'json', val: toJson(Array.isArray(value) ? value.map(toListItem) : value) };
}

/**
 * Spells out the items that JSON would turn into `null` or an object.
 * @param {unknown} item
 */
function toListItem(item) {
  refuseUnsafeInteger(item);
  if (typeof item === 'number' && !Number.isFinite(item)) return String(item);
  if (!(item instanceof Uint8Array)) return item;
  return `\\x${Array.from(item, (byte) => byte.toString(16).padStart(2, '0')).join('')}`;
}

/**
 * @param {{tag: string, val: any}} value
 * @param {import('./json.js').JsonOptions} options
 */
function read({ tag, val }, options) {
  if (tag === 'integer') return toNumber(val);
  if (tag === 'bytes') return ownBytes(val);
  if (tag === 'timestamp') return new Date(Number(val / 1000n));
  // PostgreSQL's NaN and infinities stay strings.
  if (tag === 'decimal' && options.decimals && /\d/.test(val)) return new Decimal(val);
  return tag === 'json' ? parseJson(val, options) : (val ?? null);
}
