"""The one error that the server, the client and the in-process learner raise."""

from typing import Any


class TdserveError(Exception):
    """A refusal: an HTTP `status`, a stable `code`, a `detail` for people, and the `field` at fault, if one is.

    `expected` is the stream's next `seq` when `code` is "sequence".
    """

    def __init__(
        self, status: int, code: str, detail: str, field: str | None = None, expected: int | None = None
    ) -> None:
        super().__init__(status, code, detail, field, expected)
        self.status = status
        self.code = code
        self.detail = detail
        self.field = field
        self.expected = expected

    def __str__(self) -> str:
        return self.detail if self.field is None or self.field in self.detail else f"{self.field}: {self.detail}"

    def to_dict(self) -> dict[str, Any]:
        """The error as it travels."""
        optional = {"field": self.field, "expected": self.expected}
        present = {name: value for name, value in optional.items() if value is not None}
        return {"status": self.status, "code": self.code, "detail": self.detail, **present}
