import assert from 'node:assert/strict';
import { test } from 'node:test';

import { allocate } from './allocator.js';

test('queues are dealt in turn', () => {
  const [a, b, c] = [0, 1, 2].map((id) => ({ topic: 'topic', broker: 'broker', id, isRetry: false }));
  const members = ['x', 'y'].map((id) => ({ id, labels: {} }));
  assert.deepEqual(allocate({ name: 'group', queues: [a, b, c], members }), [[a, c], [b]]);
});
