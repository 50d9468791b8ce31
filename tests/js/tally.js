// The `tally` plugin's work, for the benchmark.

export let cents = 0;

/** @param {import('./fairing-sdk/index.js').Message} message */
export function handle(message) {
  cents += message.json().cents;
}
