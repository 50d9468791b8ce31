/** Deliver the message again, after `delayMillis` or a wait that grows. Any other error but `Reject` does the same. */
export class Retry extends Error {
  /**
   * @param {string} reason
   * @param {{delayMillis?: number}} [options]
   */
  constructor(reason, { delayMillis } = {}) {
    super(reason);
    this.name = 'Retry';
    this.delayMillis = delayMillis;
  }
}

/** The message can never succeed: send it to the dead-letter topic now. */
export class Reject extends Error {
  name = 'Reject';
}

/** From a database, Redis, an HTTP server or the host. */
export class Failure extends Error {
  /**
   * @param {'denied' | 'invalid' | 'violation' | 'conflict' | 'unavailable' | 'too-large'} kind
   * @param {string} text
   */
  constructor(kind, text) {
    super(text);
    this.name = 'Failure';
    this.kind = kind;
  }
}

/**
 * The reason for the host's log, with the stack of an error that was not meant.
 * @param {unknown} error
 */
export function describe(error) {
  if (error instanceof Retry || error instanceof Reject) return error.message;
  if (!(error instanceof Error)) return String(error);
  const frames = (error.stack ?? '').split('\n').filter((frame) => frame && !/export-\w+\.js|\/sources\//.test(frame));
  return [`${error.name}: ${error.message.slice(0, 1000)}`, ...frames].join('\n  at ');
}
