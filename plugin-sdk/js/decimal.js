/** Bounds the zeros that a short text such as `1e999999999` expands to. */
const MAX_EXPONENT = 1000;

/** A number with all of its digits. It binds as a decimal, and is a number in JSON. It does no arithmetic. */
export class Decimal {
  /** @param {string | bigint} text digits with an optional minus sign, fraction and exponent */
  constructor(text) {
    const match = typeof text === 'number' ? null : /^(-?)(\d+)(?:\.(\d+))?(?:e([+-]?\d+))?$/i.exec(String(text));
    if (!match || Math.abs(Number(match[4] ?? 0)) > MAX_EXPONENT) {
      throw new TypeError(`a Decimal needs a string such as '12.50', with an exponent of at most ${MAX_EXPONENT}`);
    }
    const [, sign, integer, fraction = '', exponent = '0'] = match;
    const point = integer.length + Number(exponent);
    const padded = '0'.repeat(Math.max(1 - point, 0)) + (integer + fraction).padEnd(point, '0');
    const [whole, rest] = [padded.slice(0, Math.max(point, 1)), padded.slice(Math.max(point, 1))];
    /** With no exponent, as in `-12.50`. */
    this.digits = sign + whole.replace(/^0+(?=\d)/, '') + (rest && `.${rest}`);
  }

  toString() {
    return this.digits;
  }

  /** Keeps `+` from joining two of them as strings. */
  valueOf() {
    throw new TypeError('a Decimal does no arithmetic; compute in SQL, or convert it with Number(decimal.digits)');
  }

  toJSON() {
    return /** @type {any} */ (JSON).rawJSON(this.digits);
  }
}
