"""The common forms of each `format` of JSON Schema, and some of Pydantic. Every match is of it."""

_LEAP = "(0[48]|[2468][048]|[13579][26])"
DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
)
CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?"
_TIME = rf"{CLOCK}(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOURS = r"T(\d{1,4}H(\d\d?M(\d\d?S)?)?|\d{1,4}M(\d\d?S)?|\d{1,4}S)"
_CALENDAR = r"(\d{1,4}D|\d\d?M(\d\d?D)?|\d{1,3}Y(\d\d?M(\d\d?D)?)?)"

LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
DOMAIN = rf"({LABEL}\.)+[a-zA-Z]{{2,}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_VERSIONED_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-N[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"{_GROUP}(:{_GROUP}){{7}}",
        f"::{_groups(7)}",
        *(f"({_GROUP}:){{{before}}}:{_groups(7 - before)}" for before in range(1, 8)),
    ]
)
# A label has at most 63 characters, and a hyphen at neither end.
_SHORT_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,31}"

PLAIN = rf"([a-zA-Z0-9_.~!$&'()*+,;=@-]|%{_HEX}{{2}})"
PATH = f"(/({PLAIN}|:)*)*"
QUERY = rf"(\?({PLAIN}|[:/?])*)?(#({PLAIN}|[:/?])*)?"
_USER_PART = f"([a-zA-Z0-9_.~-]|%{_HEX}{{2}})"
PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
HIGH_PORT = r"(:([1-9]\d{3}|[1-5]\d{4}))?"
HOST_NAME = f"({DOMAIN}|[a-zA-Z](-?{LABEL})?|{_IPV4})"
USER = f"({_USER_PART}+(:{_USER_PART}*)?@)?"
FULL_USER = f"({_USER_PART}+(:{_USER_PART}+)?@)?"
_URL = f"https?://{HOST_NAME}{PORT}{PATH}{QUERY}"
_URI = f"[a-z][a-z0-9+.-]*:(//{HOST_NAME}{PORT}{PATH}|/?({PLAIN}|:)+{PATH}|//(/{PLAIN}*)+){QUERY}"
_REFERENCE = f"{_URI}|/?({PLAIN}+{PATH})?{QUERY}"
MAILBOX = r"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*"
_EMAIL = f"{MAILBOX}@{DOMAIN}"
_POINTER = "(/([^/~]|~[01])*)*"
_REGEX_ATOM = r"([\w ./:@,=-]|\\[dswDSW.]|\[\^?(a-z|A-Z|0-9|[_ .])+-?\])[*+?]?"


def _prefixes(low: int, high: int) -> str:
    return f"/({'|'.join(map(str, range(low, high + 1)))})"


# A network has no bits set past its prefix. These are the ones that end with a whole group.
_V4_NETWORK = "|".join(
    r"\.".join([_OCTET] * n + ["0"] * (4 - n)) + _prefixes(8 * n, 32) for n in range(5)
)
_V6_NETWORK = "|".join(
    [f"({_IPV6})/128", *(":".join([_GROUP] * n) + "::" + _prefixes(16 * n, 128) for n in range(8))]
)
_PYDANTIC_ADDRESSES = {
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": (_V4_INTERFACE := f"{_IPV4}({_prefixes(0, 32)})?"),
    "ipv6interface": (_V6_INTERFACE := f"({_IPV6})({_prefixes(0, 128)})?"),
    "ipvanyinterface": f"{_V4_INTERFACE}|{_V6_INTERFACE}",
    "ipv4network": _V4_NETWORK,
    "ipv6network": _V6_NETWORK,
    "ipvanynetwork": f"{_V4_NETWORK}|{_V6_NETWORK}",
}

FORMATS = {
    **_PYDANTIC_ADDRESSES,
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    "duration": rf"P({_CALENDAR}({_HOURS})?|{_HOURS}|\d{{1,3}}W)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": _VERSIONED_UUID.replace("N", str(n)) for n in range(1, 9)},
    "fraction": r"-?\d+(/[1-9]\d*)?",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **dict.fromkeys(("hostname", "idn-hostname"), rf"{_SHORT_LABEL}(\.{_SHORT_LABEL})*"),
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": r"([\w.~:/?#@!$&()*+,;=-]|\{[+#./;?&]?\w+(,\w+)*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": rf"\^?({_REGEX_ATOM}|\(({_REGEX_ATOM}|\|)*\)[*+?]?|\|)*\$?",
}
# Pydantic's HttpUrl is a "uri" too, so other schemes come only where the schema asks for them.
PREFERRED = dict.fromkeys(("uri", "iri"), _URL)
LONGEST = dict.fromkeys(("hostname", "idn-hostname"), 253)
