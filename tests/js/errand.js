// Does what each message asks with the SDK, and prints the outcome. `errand.py` gives the same answers.

import { Database, Decimal, Failure, Redis, Reject, Retry, http, log, metrics } from './fairing-sdk/index.js';

/** @typedef {import('./fairing-sdk/index.js').Message} Message */

const database = new Database('db');
const MOMENT = new Date('2027-01-01T00:00:00.123Z');
const LAST_SECOND = new Date('9999-12-31T23:59:59Z');

/** @param {{refuse?: string}} settings */
export function init(settings) {
  if (settings.refuse) throw new RangeError(settings.refuse);
}

/** @param {Message} message */
export async function handle(message) {
  const [name, ...words] = message.json();
  let outcome;
  try {
    outcome = await errands[name](message, ...words);
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
    outcome = error.kind;
  }
  console.log(JSON.stringify({ id: message.id, outcome: outcome ?? null }));
}

/** @param {unknown} value */
function bytes(value) {
  if (value instanceof Uint8Array) return value;
  throw new TypeError('these bytes could not be passed on');
}

/** @param {unknown} value */
const text = (value) => new TextDecoder().decode(bytes(value));

/** @type {Record<string, (message: Message, ...words: string[]) => unknown>} */
const errands = {
  view(message) {
    log.warn('seen', message.tag);
    const place = [message.topic, message.broker, message.queue, message.offset, message.attempt];
    const isDated = 0 < message.bornAt && message.bornAt <= message.storedAt;
    return [...place, message.tag, message.keys, message.properties.zone, isDated, text(message.body)];
  },

  sql() {
    database.execute('CREATE TABLE t (n BIGINT PRIMARY KEY, f FLOAT8, s TEXT, b BYTEA, y BOOL, at TIMESTAMPTZ, j JSONB)');
    const given = [1, 2].map((n) => [n, 0.5, "it's 東", Uint8Array.of(0, 255), true, MOMENT, { a: [1] }]);
    const insert = 'INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7)';
    const changed = database.transaction(() => database.executeMany(insert, given));
    let kind;
    try {
      database.transaction(() => {
        database.execute('DELETE FROM t WHERE n = $1', [2]);
        database.execute('INSERT INTO t (n, s) VALUES ($1, $2)', [1, null]);
      });
    } catch (error) {
      kind = error instanceof Failure && error.kind;
    }
    const rows = database.query('SELECT * FROM t WHERE n > $1', [1]);
    return [changed, kind, rows.map((row) => ({ ...row, b: [...bytes(row.b)], at: +row.at === +MOMENT }))];
  },

  // The body's last word is an object with the numbers `id` and `amount`.
  numbers(message, key, url, topic) {
    const { id } = message.json().at(-1);
    const { amount } = message.json({ decimals: true }).at(-1);
    const exact = new Database('db', { decimals: true });
    exact.execute('CREATE TABLE numbers (id BIGINT, amount NUMERIC, j JSONB, at TIMESTAMPTZ)');
    exact.execute('INSERT INTO numbers VALUES ($1, $2, $3, $4)', [id, amount, { id, amount }, LAST_SECOND]);
    const select = 'SELECT * FROM numbers WHERE id = any($1) AND amount = any($2) AND at = any($3)';
    const [row] = exact.query(select, [[1, id], [new Decimal('1e-3'), amount], [LAST_SECOND]]);
    const cache = new Redis('cache');
    cache.run('SET', `${key}-amount`, amount);
    const echo = http.post(url, { json: { id, amount } }).json({ decimals: true });
    message.publish(topic, JSON.stringify([id, amount]), { keys: [id] });
    const ids = [row.id, row.j.id, cache.run('INCRBY', `${key}-id`, id), echo.id];
    const amounts = [row.amount, row.j.amount, cache.run('GET', `${key}-amount`), echo.amount];
    return [ids.map(String), amounts.map(String), +row.at === +LAST_SECOND];
  },

  lossy() {
    const values = [2 ** 53, [2 ** 53], new Map([[1, 2]]), new Set([1]), { nested: new Set([1]) }];
    const attempts = values.map((value) => () => database.query('SELECT $1::text', [value]));
    attempts.push(() => new Redis('cache').run('ECHO', 2 ** 53));
    return attempts.every((attempt) => {
      try {
        attempt();
        return false;
      } catch (error) {
        return error instanceof TypeError || error instanceof RangeError;
      }
    });
  },

  redis(_, key) {
    const cache = new Redis('cache');
    const replies = cache.pipeline([['INCRBY', key, 250], ['GET', `${key}-none`]]);
    return [...replies, cache.script('return {KEYS[1], ARGV[1]}', [key], ['x'])];
  },

  store(_, key, value) {
    try {
      return new Redis('cache').run('SET', key, value);
    } catch (error) {
      if (error instanceof TypeError) return 'refused';
      throw error;
    }
  },

  http(_, url) {
    const response = http.post(url, { json: { a: 1 }, headers: { Mark: 'm' } }).success();
    bytes(response.body);
    return response.json();
  },

  fetch: async (_, url) => (await fetch(url, { method: 'POST', body: '{"a":1}', headers: { Mark: 'm' } })).json(),

  publish(message, topic) {
    metrics.add('made', 2);
    metrics.set('depth', 1.5);
    message.publish(topic, '東', { tag: 'made', keys: ['k1', 'k2'], properties: { zone: 'eu' }, shardingKey: 's' });
  },

  later(message) {
    if (message.attempt === 1) throw new Retry('not yet', { delayMillis: 1000 });
    return message.attempt;
  },

  reject() {
    throw new Reject('never');
  },

  crash: (message) => message.json()[0].missing(),
};
