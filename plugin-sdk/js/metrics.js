/** Counters and gauges, which the host shows at `/metrics` as `fairing_plugin_NAME`. */

import { ask } from './host.js';

/**
 * Adds to a counter, whose name gets the ending `_total`.
 * @param {string} counter
 * @param {number} [amount]
 */
export function add(counter, amount = 1) {
  if (amount < 0) throw new RangeError('a counter only grows');
  ask('metrics', 'add', counter, BigInt(amount));
}

/**
 * Sets a gauge.
 * @param {string} gauge
 * @param {number} value
 */
export function set(gauge, value) {
  ask('metrics', 'set', gauge, value);
}
