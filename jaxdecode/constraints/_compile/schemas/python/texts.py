"""Schemas for the strings that Pydantic parses into other types. Each takes a core schema."""

import base64
import datetime
import re
import string
from typing import Any

import pydantic

from jaxdecode.constraints._compile.schemas import formats
from jaxdecode.constraints._compile.schemas.loading import Json
from jaxdecode.constraints._compile.schemas.nodes import REFUSAL

Core = Any  # One of Pydantic's core schemas.

BOUNDS = ("gt", "ge", "lt", "le")
CHECKED_LATER = "checked_later"  # Marks a core schema whose limits apply to the parsed value.
ASCII = r"[\x00-\x7f]*"
STRIPPED = r"(\S([\s\S]*\S)?)?"
COMPLEX = r"-?\d+(\.\d+)?(j|[+-]\d+(\.\d+)?j)?"
_DAY = datetime.timedelta(days=1)

# email-validator refuses the domains that are reserved for special uses.
_RESERVED = ["arpa", "invalid", "local", "localhost", "onion", "test"]
_LONGEST_EMAIL = 68  # Up to here, neither the mailbox nor a label can be too long.


def matching(pattern: str) -> Json:
    # Python's \d has other scripts' digits, which a reader such as Grammar would then allow.
    return {"type": "string", "pattern": "^(" + pattern.replace(r"\d", "[0-9]") + ")$"}


def refused(name: str, why: str) -> Json:
    return {REFUSAL: [name, why]}


def _none_of(words: list[str]) -> str:
    """Other runs of small letters. It has no look-ahead, which Grammar could not read."""
    firsts = sorted({word[0] for word in words if word})
    options = [c + _none_of([word[1:] for word in words if word[:1] == c]) for c in firsts]
    if others := "".join(c for c in string.ascii_lowercase if c not in firsts):
        options.append(f"[{others}][a-z]*")
    return f"({'|'.join(options)}){'' if '' in words else '?'}"


def email(named: bool) -> Json:
    last = _none_of(["", *_RESERVED, *string.ascii_lowercase])
    address = rf"{formats.MAILBOX}@({formats.LABEL}\.)+{last}"
    form = f"{address}|[a-zA-Z0-9]+( [a-zA-Z0-9]+)* <{address}>" if named else address
    return matching(form) | {"maxLength": _LONGEST_EMAIL}


def url(schema: Core) -> Json:
    schemes = schema.get("allowed_schemes") or ["http", "https"]
    longest = {"maxLength": schema["max_length"]} if "max_length" in schema else {}
    if schemes == ["http", "https"] and CHECKED_LATER not in schema:
        return {"type": "string", "format": "uri"} | longest
    # Limits that Pydantic checks later are on the normal form, which may be shorter or longer.
    # It drops an empty password, a default port, and segments such as `..`.
    keeps_length = schema.get("min_length", 0) > len("a://b")
    user = formats.FULL_USER if keeps_length else formats.USER
    host = formats.HOST_NAME + (formats.HIGH_PORT if keeps_length else formats.PORT)
    letter = f"({formats.PLAIN}|:)"
    if "file" in schemes:  # It takes no user and no port, and loses its host before `/c:`.
        bare = schemes == ["file"] and not schema.get("host_required")
        user, host, letter = ("", "", letter) if bare else ("", formats.DOMAIN, formats.PLAIN)
    segment = rf"(\.?[a-zA-Z0-9_~-]{letter}*)?" if keeps_length else f"{letter}*"
    if schema["type"] == "multi-host-url":
        host += f"(,{host})*"
    start = f"({'|'.join(map(re.escape, schemes))})://{user}{host}"
    found = matching(f"{start}(/{segment}){'*' if host else '+'}{formats.QUERY}")
    if schema.get(CHECKED_LATER) and longest:
        # The normal form escapes quotes, and adds `/` or a default path, and a default port.
        port = f":{schema['default_port']}" if "default_port" in schema else ""
        added = len(port) + len(schema.get("default_path", "/")) - 1
        rule = matching("[^/]*//[^/?#']*/[^']*")
        found["allOf"] = [rule | {"maxLength": max(schema["max_length"] - added, 0)}]
    return found | longest


def encoded(encoding: str, limits: Core, ascii_only: bool = False) -> Json:
    """`hex`, `base64` or `base64url`, of as many bytes as `limits` allows."""
    low, high = limits.get("min_length", 0), limits.get("max_length")

    def repeated(group: str, size: int, rest: int) -> list[str]:
        fewest, most = (
            max(0, -((rest - low) // size)),
            "" if high is None else (high - rest) // size,
        )
        return [f"({group}){{{fewest},{most}}}"] if most == "" or int(most) >= fewest else []

    if encoding == "hex":
        return matching("|".join(repeated("[0-9a-fA-F]{2}", 1, 0)))
    encode = base64.b64encode if encoding == "base64" else base64.urlsafe_b64encode
    alphabet = [encode(bytes([value << 2]))[:1].decode() for value in range(64)]

    def digit(zeros: int, top_bit: int = 0) -> str:
        """The digits in which these bits are clear. `top_bit` is that of a byte."""
        mask = zeros | top_bit * ascii_only
        return f"[{re.escape(''.join(c for i, c in enumerate(alphabet) if not i & mask))}]"

    first, second = digit(0, 32), digit(0, 8)
    endings = ["", f"{first}{digit(15)}==", f"{first}{second}{digit(3)}="]
    group = f"{first}{second}{digit(0, 2)}{digit(0)}"
    options = (whole + end for n, end in enumerate(endings) for whole in repeated(group, 3, n))
    return matching("|".join(options))


def _beyond(text: str, later: bool, or_equal: bool) -> Json:
    """Strings whose start, of the form of `text`, comes after it or before it."""
    options = [re.escape(text) + ("" if later else "([^.]|$)")] if or_equal else []
    for i, char in enumerate(text):
        if char.isdigit():
            before, _, after = string.digits.partition(char)
            if digits := after if later else before:
                options.append(f"{re.escape(text[:i])}[{digits}]")
    return {"pattern": f"^({'|'.join(options)})"} if options else {"not": {}}


def _bounds(schema: Core, kind: type) -> list[tuple[str, Any]]:
    read = pydantic.TypeAdapter[Any](kind).validate_python
    bounds = [(key, read(schema[key])) for key in BOUNDS if key in schema]
    if side := schema.get("now_op"):
        now: datetime.date = datetime.date.today()
        if kind is datetime.datetime:
            # A text is checked some time after this, and one with no offset in an unknown zone.
            now, naive = datetime.datetime.now(datetime.UTC), schema.get("tz_constraint") == "naive"
            now += _DAY if side == "future" else -_DAY * naive
        bounds.append(("gt" if side == "future" else "lt", now))
    return bounds


def moment(schema: Core) -> Json:
    """A date, a time or both. Where there are bounds, it has their offset and compares as text."""
    name, zone = schema["type"], schema.get("tz_constraint")
    bounds = _bounds(schema, getattr(datetime, name))
    offsets = [b.utcoffset() for _, b in bounds if name != "date" and b.utcoffset() is not None]
    if isinstance(zone, int):
        offsets.insert(0, datetime.timedelta(seconds=zone))
    offset = offsets[0] if offsets else datetime.timedelta() if zone == "aware" else None
    if name == "time" and len(set(offsets)) > 1:
        return refused("time", "its bounds are in different time zones")
    rules = []
    for key, bound in bounds:
        if name == "datetime" and offset is not None and bound.utcoffset() is not None:
            bound = bound.astimezone(datetime.timezone(offset))
        whole = not getattr(bound, "microsecond", 0)
        text = bound.isoformat()[: {"date": 10, "time": 8, "datetime": 19}[name]]
        or_equal = {"gt": False, "ge": whole, "lt": not whole, "le": True}[key]
        rules.append(_beyond(text, key in ("gt", "ge"), or_equal))
    clock = formats.CLOCK if name == "time" else f"{formats.DATE}T{formats.CLOCK}"
    if name == "date" or not (bounds or offsets or zone == "naive"):
        form = {"type": "string", "format": name.replace("datetime", "date-time")}
    elif zone == "naive" or offset is None:
        form = matching(clock)
    else:
        suffix = datetime.time(tzinfo=datetime.timezone(offset)).isoformat()[8:]
        form = matching(f"{clock}({re.escape(suffix)}{'' if offset else '|Z'})")
    if schema.get("microseconds_precision") == "error":
        rules.append({"pattern": r"^[^.]*(\.[0-9]{1,6}([^0-9].*)?)?$"})
    return form | ({"allOf": rules} if rules else {})
