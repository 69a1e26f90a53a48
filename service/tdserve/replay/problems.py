"""What replay tells the user about a log: refusals, and notes on what it worked around."""

from collections import Counter

from tdserve_client.errors import InvalidInput, TdserveError

LONGEST_QUOTE = 40
LONGEST_LIST = 12
MOST_LINES = 200


def refusal(detail: str, line: int | None = None) -> TdserveError:
    return InvalidInput("bad_log", detail if line is None else f"line {line}: {detail}")


def quoted(text: str) -> str:
    """The user's text, made short and safe for one line of a terminal."""
    return repr(text if len(text) <= LONGEST_QUOTE else text[:LONGEST_QUOTE] + "...")


def listed(labels: list[str]) -> str:
    more = len(labels) - LONGEST_LIST
    return ", ".join(labels[:LONGEST_LIST]) + (f" and {more:,} more" if more > 0 else "")


class Notes:
    """Counts each kind of irregularity, and remembers where it occurred."""

    def __init__(self) -> None:
        self._lines: dict[str, list[int]] = {}
        self._counts: Counter[str] = Counter()

    def add(self, what: str, line: int, count: int = 1) -> None:
        """Only the first line is shown."""
        self._lines.setdefault(what, [line])
        self._counts[what] += count

    def add_each(self, what: str, lines: list[int]) -> None:
        if lines:
            shown = self._lines.setdefault(what, [])
            shown += lines[: MOST_LINES - len(shown)]
            self._counts[what] += len(lines)

    def sentences(self) -> list[str]:
        return [
            f"{what}: " + ", ".join(f"line {line}" for line in lines) + (f" and {more:,} more." if more else ".")
            for what, lines in self._lines.items()
            for more in [self._counts[what] - len(lines)]
        ]
