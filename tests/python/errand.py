"""Does what each message asks with the SDK, and prints the outcome. `errand.js` gives the same answers."""

import json
import logging
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from fairing_sdk import Failure, Message, Reject, Retry, dump_json, http, metrics, redis, sql

database = sql.Database("db")
MOMENT = datetime(2027, 1, 1, 0, 0, 0, 123000, tzinfo=UTC)
LAST_SECOND = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone(timedelta(hours=-5)))


def init(settings: dict[str, Any]) -> None:
    if "refuse" in settings:
        raise ValueError(settings["refuse"])


def handle(message: Message) -> None:
    name, *words = message.json()
    try:
        outcome = globals()[f"do_{name}"](message, *words)
    except Failure as failure:
        outcome = failure.kind
    print(json.dumps({"id": message.id, "outcome": outcome}))


def do_view(message: Message) -> Any:
    logging.warning("seen %s", message.tag)
    place = [message.topic, message.broker, message.queue, message.offset, message.attempt]
    is_dated = 0 < message.born_at <= message.stored_at
    return [*place, message.tag, message.keys, message.properties["zone"], is_dated, message.text]


def do_sql(message: Message) -> Any:
    database.execute(
        "CREATE TABLE t (n BIGINT PRIMARY KEY, f FLOAT8, s TEXT, b BYTEA, y BOOL, at TIMESTAMPTZ, j JSONB)"
    )
    insert = "INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7)"
    with database.transaction():
        changed = database.execute_many(
            insert, [[n, 0.5, "it's 東", b"\0\xff", True, MOMENT, {"a": [1]}] for n in (1, 2)]
        )
    try:
        with database.transaction():
            database.execute("DELETE FROM t WHERE n = $1", [2])
            database.execute("INSERT INTO t (n, s) VALUES ($1, $2)", [1, None])
    except Failure as failure:
        kind = failure.kind
    rows = database.query("SELECT * FROM t WHERE n > $1", [1])
    return [changed, kind, [{**row, "b": list(row["b"]), "at": row["at"] == MOMENT} for row in rows]]


def do_numbers(message: Message, key: str, url: str, topic: str, rounded: Any) -> Any:
    numbers = message.json(decimals=True)[-1]
    id, amount = rounded["id"], numbers["amount"]
    exact = sql.Database("db", decimals=True)
    exact.execute("CREATE TABLE numbers (id BIGINT, amount NUMERIC, j JSONB, at TIMESTAMPTZ)")
    exact.execute("INSERT INTO numbers VALUES ($1, $2, $3, $4)", [id, amount, numbers, LAST_SECOND])
    select = "SELECT * FROM numbers WHERE id = any($1) AND amount = any($2) AND at = any($3)"
    [row] = exact.query(select, [(1, id), [Decimal("1e-3"), amount], [LAST_SECOND]])
    cache = redis.Redis("cache")
    cache.run("SET", f"{key}-amount", amount)
    echo = http.post(url, json=numbers).json(decimals=True)
    message.publish(topic, dump_json([id, amount]), keys=[id])
    ids = [row["id"], row["j"]["id"], cache.run("INCRBY", f"{key}-id", id), echo["id"]]
    amounts = [row["amount"], row["j"]["amount"], cache.run("GET", f"{key}-amount").decode(), echo["amount"]]
    with exact.transaction():
        exact.execute("SET LOCAL TIME ZONE 'Asia/Shanghai'")
        [naive] = exact.query("SELECT $1::timestamp::text AS at", [LAST_SECOND.replace(tzinfo=None)])
    are_times_exact = row["at"] == LAST_SECOND and naive["at"] == "9999-12-31 23:59:59"
    return [list(map(str, ids)), list(map(str, amounts)), are_times_exact]


def do_lossy(message: Message) -> Any:
    values: list[Any] = [{1}, {"nested": {1}}]
    for value in values:
        try:
            database.query("SELECT $1::text", [value])
        except TypeError:
            continue
        return False
    return True


def do_redis(message: Message, key: str) -> Any:
    cache = redis.Redis("cache")
    total, missing = cache.pipeline([("INCRBY", key, 250), ("GET", f"{key}-none")])
    return [total, missing, [part.decode() for part in cache.script("return {KEYS[1], ARGV[1]}", [key], ["x"])]]


def do_store(message: Message, key: str, value: Any) -> Any:
    try:
        return redis.Redis("cache").run("SET", key, value).decode()
    except TypeError:
        return "refused"


def do_http(message: Message, url: str) -> Any:
    return http.post(url, json={"a": 1}, headers={"Mark": "m"}).success().json()


def do_publish(message: Message, topic: str) -> Any:
    metrics.add("made", 2)
    metrics.set("depth", 1.5)
    message.publish(topic, "東", tag="made", keys=["k1", "k2"], properties={"zone": "eu"}, sharding_key="s")


def do_later(message: Message) -> Any:
    if message.attempt == 1:
        raise Retry("not yet", timedelta(seconds=1))
    return message.attempt


def do_reject(message: Message) -> Any:
    raise Reject("never")


def do_crash(message: Message) -> Any:
    return message.json()[0].missing()
