import { plot } from './chart.js';
import { count, duration, element, shortCount } from './format.js';

/**
 * As `fairing status --json` gives them.
 * @typedef {{topic: string, broker: string, queue: number, state: string, why: string | null, offset: number | null,
 *   lag: number | null, oldest: {stored_at: number, id: string | null} | null}} Queue
 * @typedef {{version: string, name: string, role: string, share: string | null, handled: number, failed: number,
 *   instances: number}} Version
 * @typedef {{at: number, id: string, queue: string, attempt: number, is_dead_letter: boolean, reason: string}} Failure
 * @typedef {{name: string, client_id: string | null, obstacle: string | null, paused: boolean, rate: number, lag: number,
 *   handled: number, retried: number, dead_lettered: number, members: {id: string, queues: string[]}[], queues: Queue[],
 *   running: Version[], failures: Failure[]}} Consumer
 * @typedef {import('./chart.js').Sample} Sample
 */

const SAMPLES_KEPT = 900;
const QUEUES_SHOWN = 100;
const FAILURES_SHOWN = 10;

/** @type {{now: number, consumers: Consumer[]}} */
let status = { now: 0, consumers: [] };
/** @type {Map<string, Sample[]>} */
const histories = new Map();

/** @param {string} id */
const part = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
/** @param {Queue} queue */
const isStuck = (queue) => !['reading', 'idle', 'paused', 'handing_over'].includes(queue.state);
/** @param {Queue} queue */
const nameOf = (queue) => `${queue.topic}/${queue.broker}/${queue.queue}`;
/** @param {Queue} queue */
const stateOf = (queue) => queue.state.replaceAll('_', ' ') + (queue.why ? `: ${queue.why}` : '');

/**
 * @param {Consumer} consumer
 * @returns {[string, string]} a colour, and the answer to "is it keeping up?"
 */
function verdict(consumer) {
  const stuck = consumer.queues.filter(isStuck);
  const earlier = histories.get(consumer.name)?.at(-10)?.lag ?? consumer.lag;
  if (!consumer.client_id) return ['bad', `Not in its group: ${consumer.obstacle ?? 'joining or leaving'}`];
  if (consumer.paused) return ['warn', `Paused, with ${count(consumer.lag)} messages waiting`];
  if (stuck.length === 1) return ['bad', `${nameOf(stuck[0])} is not moving: ${stateOf(stuck[0])}`];
  if (stuck.length) return ['bad', `${stuck.length} queues are not moving. ${nameOf(stuck[0])}: ${stateOf(stuck[0])}`];
  if (consumer.lag <= Math.max(2 * consumer.rate, 10)) return ['good', 'Keeping up'];
  return [
    'warn',
    `${consumer.lag < earlier ? 'Catching up' : 'Falling behind'}, with ${count(consumer.lag)} messages waiting`,
  ];
}

/** @param {Consumer} consumer */
function showQueues(consumer) {
  const own = consumer.queues.toSorted(
    (a, b) => +isStuck(b) - +isStuck(a) || +((b.lag ?? 0) > 100) - +((a.lag ?? 0) > 100),
  );
  const ownNames = new Set(own.map(nameOf));
  const age = (/** @type {Queue} */ { oldest }) => (oldest ? duration((status.now - oldest.stored_at) / 1000) : '–');
  const rows = own.map((queue) => ({
    colour: isStuck(queue) ? 'bad' : '',
    cells: [nameOf(queue), 'this host', count(queue.offset), count(queue.lag), age(queue), stateOf(queue)],
  }));
  for (const { id, queues } of consumer.members) {
    const others = queues.filter((name) => !ownNames.has(name));
    rows.push(
      ...others.map((name) => ({
        colour: 'faint',
        cells: [name, id.replace(/@fairing#(\w{4}).*/, ' $1'), '', '', '', ''],
      })),
    );
  }
  const wanted = rows.filter(({ cells }) => cells.join(' ').toLowerCase().includes(part('filter').value.toLowerCase()));
  const head = ['Queue', 'Owner', 'Offset', 'Lag', 'Oldest', 'State'].map((name) => element('th', '', name));
  const shown = wanted.slice(0, QUEUES_SHOWN);
  part('queues').replaceChildren(
    element('tr', '', ...head),
    ...shown.map(({ colour, cells }) => element('tr', colour, ...cells.map((cell) => element('td', '', cell)))),
  );
  part('more').textContent = wanted.length > shown.length ? `And ${count(wanted.length - shown.length)} more.` : '';
}

/** @param {Version} version */
function versionCard({ version, name, role, share, handled, failed, instances }) {
  const failing = failed
    ? `${count(failed)} failed (${((100 * failed) / (handled + failed)).toFixed(2)}%)`
    : 'none failed';
  return element(
    'div',
    '',
    element(
      'p',
      '',
      element('b', role === 'live' ? 'good' : 'mark', share ? `${role}, ${share}` : role),
      ' ',
      element('code', '', version.slice(0, 12)),
    ),
    element('p', 'faint', name.split('/').at(-1) ?? name),
    element('p', '', `${count(handled)} handled, ${instances} instances`),
    element('p', failed ? 'bad' : '', failing),
  );
}

/** @param {Failure} failure */
function failureCard({ at, id, queue, attempt, is_dead_letter, reason }) {
  const fate = element('span', is_dead_letter ? 'bad' : 'warn', is_dead_letter ? 'dead-lettered' : 'to be retried');
  const facts = ` · ${new Date(at).toLocaleTimeString('en-GB')} · ${queue} · attempt ${attempt}`;
  return element('div', '', element('code', '', id), element('p', 'faint', fate, facts), element('pre', '', reason));
}

function show() {
  const consumer =
    status.consumers.find(({ name }) => `#${encodeURIComponent(name)}` === location.hash) ?? status.consumers[0];
  if (!consumer) return;
  document.querySelector('main')?.removeAttribute('hidden');
  const links = status.consumers.map((each) => {
    const link = element('a', '', element('span', verdict(each)[0], '● '), each.name);
    link.setAttribute('href', `#${encodeURIComponent(each.name)}`);
    link.toggleAttribute('aria-current', each === consumer);
    return link;
  });
  part('consumers').replaceChildren(...links);
  [part('verdict').className, part('verdict').textContent] = verdict(consumer);

  const { rate, lag, handled, retried, dead_lettered, members } = consumer;
  const figures = {
    'A second': rate,
    Lag: lag,
    Handled: handled,
    Retried: retried,
    'Dead-lettered': dead_lettered,
    Members: members.length,
  };
  const tile = (/** @type {[string, number]} */ [name, value]) =>
    element('div', '', element('dt', '', name), element('dd', '', count(value)));
  part('figures').replaceChildren(...Object.entries(figures).map(tile));

  const samples = histories.get(consumer.name) ?? [];
  /** @type {(name: 'handled' | 'failed' | 'lag' | 'median' | 'p99', colour: string) => import('./chart.js').Series} */
  const series = (name, colour) => ({ name, colour, value: (sample) => sample[name] });
  plot(part('throughput'), samples, [series('handled', 'main'), series('failed', 'bad')], shortCount, 2);
  plot(part('lag'), samples, [series('lag', 'main')], shortCount, 2);
  plot(part('latency'), samples, [series('median', 'main'), series('p99', 'warn')], duration, 0.002);

  // Replacing them would drop a selection, as of an id that is being copied.
  if (getSelection()?.isCollapsed === false) return;
  showQueues(consumer);
  part('versions').replaceChildren(...consumer.running.map(versionCard));
  const failures = consumer.failures.slice(0, FAILURES_SHOWN).map(failureCard);
  part('failures').replaceChildren(
    ...(failures.length ? failures : [element('p', 'faint', 'None since the host started.')]),
  );
}

/** Exchanges the ticket in a link from `fairing page` for a read-only token. */
async function redeemTicket() {
  const ticket = /^#ticket=(\w+)$/.exec(location.hash)?.[1];
  if (!ticket) return;
  const response = await fetch('api/login', { method: 'POST', headers: { Authorization: `Bearer ${ticket}` } });
  history.replaceState(null, '', location.pathname);
  if (response.ok) sessionStorage.setItem('token', (await response.json()).token);
}

async function refresh() {
  await redeemTicket();
  const since = Math.min(...status.consumers.map(({ name }) => histories.get(name)?.at(-1)?.at ?? 0), status.now);
  const headers = { Authorization: `Bearer ${sessionStorage.getItem('token') ?? ''}` };
  const response = await fetch(`api/page?since=${since}`, { headers, signal: AbortSignal.timeout(5000) });
  part('login').hidden = response.status !== 401;
  if (response.status === 401) return;
  /** @type {typeof status & {history: [string, Sample[]][]}} */
  const view = await response.json();
  for (const [name, samples] of view.history) {
    const known = histories.get(name) ?? [];
    histories.set(name, [...known, ...samples.filter(({ at }) => at > (known.at(-1)?.at ?? 0))].slice(-SAMPLES_KEPT));
  }
  status = view;
  show();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    part('connection').textContent = '';
  } catch {
    part('connection').textContent = 'The host does not answer. This is what it last said.';
  }
  setTimeout(poll, 1000);
}

part('login').addEventListener('submit', (event) => {
  event.preventDefault();
  sessionStorage.setItem('token', part('token').value.trim());
});
part('filter').addEventListener('input', show);
addEventListener('hashchange', show);
poll();
