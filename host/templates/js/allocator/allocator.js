/**
 * Gives each member's queues. Every member works this out for itself, so it must depend on the group alone.
 * @param {import('./fairing-sdk/index.js').Group} group
 */
export function allocate({ queues, members }) {
  return members.map((_, turn) => queues.filter((_, index) => index % members.length === turn));
}
