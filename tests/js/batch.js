// Rejects the messages of a batch whose body is `bad`, and fails it whole if one is `worse`.

import { Reject } from './fairing-sdk/index.js';

/** @param {import('./fairing-sdk/index.js').Message[]} messages */
export function handleBatch(messages) {
  if (messages.some((message) => message.text === 'worse')) throw new RangeError('all fail');
  const bad = messages.filter((message) => message.text === 'bad');
  return new Map(bad.map((message) => [message, new Reject(`one of ${messages.length}`)]));
}
