"""Users' text in a form that can neither hide anything nor rearrange the page."""

import regex

# Joiners stay, since emoji and several scripts are spelt with them.
_UNSEEN = regex.compile(r"[[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Noncharacter_Code_Point}]--[\n\u200c\u200d]]", regex.V1)


def visible(text: str) -> str:
    """Control and direction characters, and lone surrogates, are written as their numbers."""
    return str(_UNSEEN.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", text).replace("\n", "↵\n"))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most + 20 else f"{text[:most]}… ({len(text) - most:,} more characters)"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def failure_text(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *(f"({note})" for note in getattr(error, "__notes__", ()))])
