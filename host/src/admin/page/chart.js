import { element } from './format.js';

/**
 * @typedef {{at: number, handled: number, failed: number, lag: number, median: number | null, p99: number | null,
 *   deployed: string | null}} Sample
 * @typedef {{name: string, colour: string, value: (sample: Sample) => number | null}} Series
 */

const HEIGHT = 150;
const [LEFT, TOP, BOTTOM] = [50, 16, 18];
const SHORTEST_SPAN = 60_000;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 */
function shape(tag, attributes, text = '') {
  const made = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/** @param {number} highest */
function roundedUp(highest) {
  const step = 10 ** Math.floor(Math.log10(highest));
  return ([1, 2, 3, 4, 6, 8].find((times) => times * step >= highest) ?? 10) * step;
}

/**
 * Plots the series over time, with a dashed line at each deploy.
 * @param {HTMLElement} place
 * @param {Sample[]} samples
 * @param {Series[]} series
 * @param {(value: number) => string} label
 * @param {number} lowestTop
 */
export function plot(place, samples, series, label, lowestTop) {
  const width = place.clientWidth;
  const end = samples.at(-1)?.at ?? Date.now();
  const span = Math.max(SHORTEST_SPAN, end - (samples[0]?.at ?? end));
  const top = roundedUp(Math.max(lowestTop, ...series.flatMap(({ value }) => samples.map((each) => value(each) ?? 0))));
  const x = (/** @type {number} */ at) => (width - 1 - ((end - at) / span) * (width - LEFT - 1)).toFixed(1);
  const y = (/** @type {number} */ value) => (HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM)).toFixed(1);

  const svg = shape('svg', { viewBox: `0 0 ${width} ${HEIGHT}`, role: 'img', 'aria-label': place.id });
  for (const value of [0, top / 2, top]) {
    svg.append(shape('path', { class: 'grid', d: `M${LEFT} ${y(value)}H${width}` }));
    svg.append(shape('text', { class: 'faint', x: LEFT - 6, y: +y(value) + 4, 'text-anchor': 'end' }, label(value)));
  }
  ['start', 'middle', 'end'].forEach((anchor, index) => {
    const at = end - span + (index * span) / 2;
    const time = new Date(at).toLocaleTimeString('en-GB');
    svg.append(shape('text', { class: 'faint', x: x(at), y: HEIGHT - 3, 'text-anchor': anchor }, time));
  });
  const deploys = samples.filter((sample) => sample.deployed);
  for (const { at, deployed } of deploys) {
    const line = shape('path', { class: 'mark', d: `M${x(at)} ${TOP - 3}V${y(0)}` });
    line.append(shape('title', {}, deployed ?? ''));
    svg.append(line);
  }
  for (const { at, deployed } of deploys.slice(-1)) {
    const anchor = +x(at) > width / 2 ? 'end' : 'start';
    svg.append(shape('text', { class: 'mark', x: x(at), y: TOP - 6, 'text-anchor': anchor }, deployed ?? ''));
  }
  for (const { colour, value } of series) {
    const step = (/** @type {Sample} */ sample, /** @type {number} */ index) => {
      const [now, follows] = [value(sample), index > 0 && value(samples[index - 1]) !== null];
      return now === null ? '' : `${follows ? 'L' : 'M'}${x(sample.at)} ${y(now)}h0`;
    };
    svg.append(shape('path', { class: colour, d: samples.map(step).join('') }));
  }

  const legend = series.map(({ name, colour, value }) => {
    const latest = samples.slice(-1).map(value)[0] ?? null;
    return element('span', colour, `${name} ${latest === null ? '–' : label(latest)}`);
  });
  place.replaceChildren(svg, element('p', 'legend', ...legend));
}
