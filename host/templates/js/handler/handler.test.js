import assert from 'node:assert/strict';
import { test } from 'node:test';

import { Message, Reject } from './fairing-sdk/index.js';
import { handle } from './handler.js';

test('a negative amount is rejected', () => {
  assert.throws(() => handle(Message.of('{"id": 1, "cents": -5}')), Reject);
});
