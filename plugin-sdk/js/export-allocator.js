/** Joins the project's `allocator.js` to the WIT. */

import * as log from 'fairing:plugin/log@0.1.0';

import * as project from '../allocator.js';
import { describe } from './errors.js';
import { host } from './host.js';
import { parseJson } from './json.js';

/** @typedef {import('./index.js').Group} Group */
/** @typedef {import('./index.js').Queue} Queue */

/** @type {{init?: (settings: any) => unknown, allocate?: (group: Group) => Queue[][]}} */
const { init, allocate } = project;

if (!allocate) throw new TypeError('allocator.js needs to export a function allocate(group)');

export const allocator = {
  /** @param {string} settings */
  async init(settings) {
    host.log = log;
    try {
      await init?.(parseJson(settings));
    } catch (error) {
      throw describe(error);
    }
  },

  /**
   * @param {string} name
   * @param {{topic: string, broker: string, id: number}[]} given
   * @param {{id: string, labels: [string, string][]}[]} members
   */
  allocate(name, given, members) {
    const queues = given.map((queue) => ({ ...queue, isRetry: queue.topic.startsWith('%RETRY%') }));
    const places = new Map(queues.map((queue, index) => [queue, index]));
    /** @param {Queue} queue */
    const placeOf = (queue) => {
      const place = places.get(queue);
      if (place === undefined) throw new TypeError('allocate() must return the objects of group.queues themselves');
      return place;
    };
    try {
      const labelled = members.map(({ id, labels }) => ({ id, labels: Object.fromEntries(labels) }));
      return allocate({ name, queues, members: labelled }).map((share) => Uint32Array.from(share, placeOf));
    } catch (error) {
      throw describe(error);
    }
  },
};
