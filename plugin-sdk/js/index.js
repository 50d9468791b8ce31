/**
 * Write Fairing plugins in JavaScript.
 *
 * A handler is `handler.js`, which exports `handle(message)` or `handleBatch(messages)`. An allocator is
 * `allocator.js`, which exports `allocate(group)`. Either may export `init(settings)`, which runs once on each instance.
 */

export { Decimal } from './decimal.js';
export { Failure, Reject, Retry } from './errors.js';
export { host } from './host.js';
export * as http from './http.js';
export { parseJson } from './json.js';
export { log } from './log.js';
export { Message } from './message.js';
export * as metrics from './metrics.js';
export { Redis } from './redis.js';
export { Database } from './sql.js';

/** @typedef {{topic: string, broker: string, id: number, isRetry: boolean}} Queue */
/** @typedef {{id: string, labels: Record<string, string | undefined>}} Member */
/**
 * A consumer group, as every member sees it. Both lists are sorted, and there is at least one member.
 * @typedef {{name: string, queues: Queue[], members: Member[]}} Group
 */
