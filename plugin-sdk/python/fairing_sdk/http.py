"""The origins under `allow.http`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._host import ask, http, to_bytes
from ._json import dump_json, parse_json
from .errors import Failure

_QUOTED_BYTES = 200


@dataclass(frozen=True)
class Response:
    """A whole response. The names of its headers are in lower case, and of several the first is kept."""

    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def text(self) -> str:
        """The body as UTF-8."""
        return self.body.decode()

    def json(self, decimals: bool = False) -> Any:
        """The body parsed as JSON. With `decimals`, a number with a fraction or an exponent is an exact `Decimal`."""
        return parse_json(self.body, decimals=decimals)

    def success(self) -> Response:
        """Raises a `Failure` unless the status is 2xx."""
        if 200 <= self.status < 300:
            return self
        text = f"the server answered {self.status} {self.body[:_QUOTED_BYTES].decode(errors='replace')}"
        raise Failure("unavailable" if self.status == 429 or self.status >= 500 else "invalid", text)


def request(
    method: str, url: str, *, headers: Mapping[str, str] | None = None, body: bytes | str = b"", json: Any = None
) -> Response:
    """Gives the response whatever its status. Redirects to granted origins are followed."""
    named = {str(name).lower(): str(value) for name, value in (headers or {}).items()}
    if json is not None:
        body = dump_json(json)
        named.setdefault("content-type", "application/json")
    response = ask(http.send, str(method), str(url), list(named.items()), to_bytes(body))
    return Response(response.status, dict(reversed(response.headers)), response.body)


def get(url: str, *, headers: Mapping[str, str] | None = None) -> Response:
    """A `GET`."""
    return request("GET", url, headers=headers)


def post(url: str, *, headers: Mapping[str, str] | None = None, body: bytes | str = b"", json: Any = None) -> Response:
    """A `POST`."""
    return request("POST", url, headers=headers, body=body, json=json)
