"""Class labels and group IDs, as spreadsheets and data frames spell them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from .. import InputError
from .readers.delimited import is_number

_FLOAT_INTEGER_PATTERN = re.compile(r"([-+]?\d+)[.,]0{1,2}")
# "Na" is sodium, and "none" is a common class.
_MISSING_VALUE_PATTERN = re.compile(r"(?i:#[a-z/0]+[!?]|#?n/a|nan|null|<na>|\?)|NA")
_LIST_SEPARATOR_PATTERN = re.compile("[;,|]")


def canonicalize(text: str) -> str:
    """Remove the differences that a user does not intend: Unicode form, spacing, and the ".0" of "1.0"."""
    visible = "".join(character for character in text if character not in "\u200b\u200e\u200f\ufeff")
    text = " ".join(unicodedata.normalize("NFC", visible).split())
    return match[1] if (match := _FLOAT_INTEGER_PATTERN.fullmatch(text)) else text


def get_similarity_key(text: str) -> str:
    """Return a key that is equal for spellings that probably, but not certainly, mean the same."""
    text = unicodedata.normalize("NFKC", canonicalize(text)).casefold()
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?", text):
        whole, _, fraction = text.replace(",", ".").removeprefix("+").partition(".")
        return f"{whole.lstrip('0') or 0}.{fraction.rstrip('0')}".rstrip(".")
    return re.sub(r"(?<=[^\W\d])[-_ ]+(?=\w)", " ", text)


def is_missing_value(text: str) -> bool:
    """Return whether `text` is a marker for a missing value, or a spreadsheet's error."""
    return _MISSING_VALUE_PATTERN.fullmatch(text) is not None


def _split_list(label: str) -> set[str]:
    parts = [label] if is_number(label) else _LIST_SEPARATOR_PATTERN.split(label)
    return {part.strip("[]{}()'\" ") for part in parts} - {""}


def resolve_labels(
    labels: Sequence[str], known_classes: Collection[str], format_location: Callable[[int], str]
) -> list[str]:
    """Return each label's class name, and reject the labels that do not name one class unambiguously.

    Args:
        labels: each sample's label.
        known_classes: the classes of a run. They are always accepted, and set the spelling.
        format_location: describes an index of `labels` in error messages.
    """
    distinct_labels = dict.fromkeys(labels)
    spellings = {canonicalize(name): name for name in known_classes}
    for label in sorted(distinct_labels, key=lambda label: (len(label), label)):
        spellings.setdefault(canonicalize(label), label)
    classes = {
        label: label if label in known_classes else spellings[canonicalize(label)]
        for label in distinct_labels
    }
    part_counts = Counter(part for name in set(classes.values()) for part in _split_list(name))
    names_by_key = {get_similarity_key(name): name for name in known_classes}
    for label, name in classes.items():
        parts, similar_name = _split_list(name), names_by_key.setdefault(get_similarity_key(name), name)
        if name in known_classes:
            continue
        if is_missing_value(name):
            problem = f"the label {name!r} is a missing value; label the sample, or remove it"
        elif similar_name != name:
            problem = (
                f"the labels {similar_name!r} and {name!r} differ only in case or notation; "
                "use the same spelling, or rename one"
            )
        elif len(parts) > 1 and (any(part_counts[part] > 1 for part in parts) or ";" in name or "|" in name):
            problem = f"the label {name!r} lists several classes; give each sample one name, with no , ; or |"
        else:
            continue
        raise InputError(f"{format_location(labels.index(label))}: {problem}")
    return [classes[label] for label in labels]
