"""The errors that the server, the client and the in-process learner raise, split by what the caller can do next.

TdserveError        anything else: a wrong token, no memory, a fault of the server's
    InvalidInput    mend `field`, and call again
    NotFound        create the session
    Conflict        the session or the stream is not in the state that the call expects
    Diverged        use smaller steps or another algorithm, and reset the session
    Unavailable     wait, and call again
"""

from typing import Any

# The codes whose HTTP status is not their class's. In-process errors have the status that a server would answer with.
_STATUS_OF_CODE = {
    "incomplete": 400,
    "unsafe": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "bad_method": 405,
    "timeout": 408,
    "too_large": 413,
    "unsupported_encoding": 415,
    "http_error": 502,
    "out_of_memory": 507,
}


class TdserveError(Exception):
    """A refusal: an HTTP `status`, a stable `code`, a `detail` for people, and the `field` at fault, if one is.

    `learned` counts the transitions of the call that are learned all the same. `expected` is the stream's next `seq`
    when `code` is "sequence".
    """

    status = 500

    def __init__(self, code: str, detail: str, field: str | None = None, expected: int | None = None) -> None:
        super().__init__(code, detail, field, expected)
        self.status = _STATUS_OF_CODE.get(code, self.status)
        self.code = code
        self.detail = detail
        self.field = field
        self.expected = expected
        self.learned = 0

    def __str__(self) -> str:
        return self.detail if self.field is None or self.field in self.detail else f"{self.field}: {self.detail}"

    def to_dict(self) -> dict[str, Any]:
        """The error as it travels."""
        optional = {"field": self.field, "expected": self.expected}
        present = {name: value for name, value in optional.items() if value is not None}
        return {"status": self.status, "code": self.code, "detail": self.detail, **present}


class InvalidInput(TdserveError):
    status = 422


class NotFound(TdserveError):
    status = 404


class Conflict(TdserveError):
    status = 409


class Diverged(TdserveError):
    status = 409


class Unavailable(TdserveError):
    status = 503


_KIND_OF_STATUS = {
    404: NotFound,
    409: Conflict,
    413: InvalidInput,
    415: InvalidInput,
    422: InvalidInput,
    503: Unavailable,
}


def from_dict(fields: dict[str, Any]) -> TdserveError:
    """The error that `to_dict` made these fields of."""
    kind = Diverged if fields["code"] == "diverged" else _KIND_OF_STATUS.get(fields["status"], TdserveError)
    error = kind(fields["code"], fields["detail"], fields.get("field"), fields.get("expected"))
    error.status = fields["status"]
    return error
