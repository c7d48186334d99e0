"""The common forms of each `format` that JSON Schema defines. Every match is of that format."""

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    r"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_LEAP}|{_LEAP}00)-02-29)"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK = r"T(\d{1,4}H(\d\d?M(\d\d?S)?)?|\d{1,4}M(\d\d?S)?|\d{1,4}S)"
_CALENDAR = r"(\d{1,4}D|\d\d?M(\d\d?D)?|\d{1,3}Y(\d\d?M(\d\d?D)?)?)"

_LABEL = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"
_DOMAIN = rf"({_LABEL}\.)+[a-zA-Z]{{2,}}"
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

_PLAIN = rf"([\w.~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_PATH = f"(/({_PLAIN}|:)*)*"
_QUERY = rf"(\?({_PLAIN}|[:/?])*)?(#({_PLAIN}|[:/?])*)?"
_PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
_HOST = f"({_DOMAIN}|localhost|{_IPV4}){_PORT}"
_URL = f"https?://{_HOST}{_PATH}{_QUERY}"
_URI = f"[a-z][a-z0-9+.-]*:(//{_HOST}{_PATH}|/?({_PLAIN}|:)+{_PATH}|//(/{_PLAIN}*)+){_QUERY}"
_REFERENCE = f"{_URI}|/?({_PLAIN}+{_PATH})?{_QUERY}"
_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@{_DOMAIN}"
_POINTER = "(/([^/~]|~[01])*)*"
_REGEX_ATOM = r"([\w ./:@,=-]|\\[dswDSW.]|\[\^?(a-z|A-Z|0-9|[_ .])+-?\])[*+?]?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|\d{{1,3}}W)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": _VERSIONED_UUID.replace("N", str(n)) for n in range(1, 9)},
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
