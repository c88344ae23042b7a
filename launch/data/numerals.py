"""Numbers as people write them: 1234.5, 1.2e3, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from launch.runtime.console import UserError

_SEPARATORS = {".": ", '\u2019", ",": ". '\u2019"}
"""For each decimal mark, those that may then stand between thousands."""
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d?\d?([{others}])\d{{3}}(\2\d{{3}})*)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, others in _SEPARATORS.items()
}


def _readings(text: str) -> dict[str, float]:
    """Return the text's value under each decimal mark that gives it one."""
    if any(unicodedata.category(sign) == "No" for sign in text):
        return {}  # A superscript or a fraction, which would be normalised to plain digits.
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    values = {
        mark: float(re.sub(f"[{_SEPARATORS[mark]}]", "", text).replace(",", "."))
        for mark, form in _FORMS.items()
        if form.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def is_number(text: str) -> bool:
    return bool(_readings(text))


def parsed(
    texts: Sequence[str], place_of: Callable[[int], str], likely_mark: str = ""
) -> list[float]:
    """Read a column of numbers. A text such as 1,234 has the decimal mark that the others show.

    Args:
        place_of: Names a row in a message.
        likely_mark: Serves for 1,234 if no text shows its mark, and without one that is refused.
            1.234 then has a decimal point, unless it is among whole numbers and a comma is likely.
            Beside a whole number of three digits, both are refused.
    """
    readings = [*map(_readings, texts)]
    shown = {mark for own in readings if len(own) == 1 for mark in own}

    # Beside a whole number such as 987, either mark may well stand between thousands.
    has_hundreds = any(re.fullmatch(r"[-+]?\d{3}", text) for text in texts)
    doubts_points = likely_mark == "," and any(text.isdecimal() for text in texts)

    def value(row: int) -> float:
        text, own = texts[row], readings[row]
        if not own:
            cause = f"{text!r:.60} is not a number" if text else "the number is missing"
            raise UserError(f"{place_of(row)}: {cause}. Give a plain number, or drop the row.")
        if len(values := {*own.values()}) == 1:
            return values.pop()
        of_point = "" if doubts_points else "."
        marks = shown or {"" if has_hundreds else of_point if "." in text else likely_mark}
        if marks not in ({"."}, {","}):
            low, high = sorted(values, key=abs)
            raise UserError(
                f"{place_of(row)}: {text!r} may be {low:g} or {high:g}. Write {high:g} with no "
                f"mark, or {low:g} as {text}0."
            )
        return own[min(marks)]

    return [value(row) for row in range(len(texts))]
