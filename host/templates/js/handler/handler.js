import { Reject, log } from './fairing-sdk/index.js';

// Variables belong to one of several instances, which can vanish at any time: they are for caches, not for results.
let currency = '';

/** @param {{currency?: string}} settings */
export function init(settings) {
  currency = settings.currency ?? '';
}

/**
 * Returning acknowledges the message, `Reject` dead-letters it, and any other error retries it.
 * @param {import('./fairing-sdk/index.js').Message} message
 */
export function handle(message) {
  const order = message.json();
  if (order.cents < 0) throw new Reject('the amount is negative');
  log.info(`order ${order.id}: ${order.cents} cents ${currency}`);
}
