"""What replay tells the user about a log: refusals, and notes on what it worked around."""

from tdserve_client.errors import InvalidInput, TdserveError

LONGEST_QUOTE = 40
LONGEST_LIST = 12


def refusal(detail: str, line: int | None = None) -> TdserveError:
    return InvalidInput("bad_log", detail if line is None else f"line {line}: {detail}")


def quoted(text: str) -> str:
    """The user's text, made short and safe for one line of a terminal."""
    return repr(text if len(text) <= LONGEST_QUOTE else text[:LONGEST_QUOTE] + "...")


def listed(labels: list[str]) -> str:
    more = len(labels) - LONGEST_LIST
    return ", ".join(labels[:LONGEST_LIST]) + (f" and {more:,} more" if more > 0 else "")


class Notes:
    """Counts each kind of irregularity, and remembers where it first occurred."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int]] = {}

    def add(self, what: str, line: int, count: int = 1) -> None:
        first_line, total = self._seen.get(what, (line, 0))
        self._seen[what] = first_line, total + count

    def sentences(self) -> list[str]:
        return [
            f"{what}: line {line}" + (f" and {count - 1:,} more." if count > 1 else ".")
            for what, (line, count) in self._seen.items()
        ]
