import { Decimal } from './decimal.js';
import { Failure } from './errors.js';
import { ask, decoder, ownBytes, refuseUnsafeInteger, toBytes, toNumber } from './host.js';

/** @typedef {string | number | bigint | Decimal | Uint8Array} Argument */

/** One of the servers under `allow.redis`. A reply is `null`, a number, a string or an array of replies. */
export class Redis {
  #name;
  #binary;

  /**
   * @param {string} name in the configuration
   * @param {{binary?: boolean}} [options] `binary` gives a `Uint8Array` in place of each string
   */
  constructor(name, { binary = false } = {}) {
    this.#name = String(name);
    this.#binary = binary;
  }

  /**
   * Runs one command, as in `run('INCRBY', 'total', 250)`.
   * @param {Argument[]} command
   */
  run(...command) {
    return this.pipeline([command])[0];
  }

  /**
   * Runs Lua with these `KEYS` and `ARGV`.
   * @param {string} source
   * @param {string[]} [keys]
   * @param {Argument[]} [values]
   */
  script(source, keys = [], values = []) {
    return this.run('EVAL', source, keys.length, ...keys, ...values);
  }

  /**
   * Sends the commands together. It fails if the server refuses any, though the others have run.
   * @param {Argument[][]} commands
   * @returns {any[]}
   */
  pipeline(commands) {
    const encoded = commands.map((each) => each.map(encode));
    const parts = ask('redis', 'pipeline', this.#name, encoded).values();
    /** @returns {unknown} */
    const reply = () => {
      const { tag, val } = parts.next().value;
      if (tag === 'error') throw new Failure('invalid', `Redis \`${this.#name}\`: ${val}`);
      if (tag === 'array') return Array.from({ length: val }, reply);
      if (tag === 'bytes') return this.#binary ? ownBytes(val) : decoder.decode(val);
      return tag === 'integer' ? toNumber(val) : null;
    };
    return commands.map(reply);
  }
}

/** @param {Argument} part */
function encode(part) {
  if (typeof part === 'number') refuseUnsafeInteger(part);
  return toBytes(typeof part === 'number' || part instanceof Decimal ? String(part) : part);
}
