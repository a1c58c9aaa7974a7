"""Small pieces of English."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(error: BaseException) -> str:
    """An exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].endswith(":"):  # as Dynamo introduces a backend's error
        lines[0] += f" {lines[1]}"
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
