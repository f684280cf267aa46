"""Hiding the secrets in a camera's address.

Makers put passwords and keys anywhere in a URL, under any name. So a part is shown only if it is plainly harmless.
Every error, warning and log record passes through `without_secrets`, which knows a URL by its scheme. An address whose
scheme is missing or mistyped looks like a path, so `shown_path` hides it where it turns out to be no file.
Rows and file names take a stream's name from `shown_address`.
"""

import os
import re

HIDDEN = "***"

_USUAL_SCHEME = r"(?:https?|rt[sm]?p[st]?|srt|udp|tcp|ftp)"
_SCHEME = rf"[a-z][a-z0-9+]{{1,15}}://|{_USUAL_SCHEME}(?::[/\\]|//)"  # a Path has only one slash
_URL_IN_TEXT = re.compile(
    rf"""
    (?<![\w+]) (?:{_SCHEME}) (?:[^\s/]*:[^\n/]*@)?  # a scheme, and any password, which may have blanks
    \S+? (?=[:;,.'")]*(?:\s|$))                     # the rest of the word, without the sentence's punctuation
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIKE_AN_ADDRESS = re.compile(
    rf"""
    [\s'"]* (?: {_SCHEME} | {_USUAL_SCHEME}\W*[/\\]         # a scheme, or what is left of one
      | (?:[^/\\]{{2,}}: | [^/]*//) .*@                     # a password before a host
      | (?:localhost | [\w-]+(?:[.:][\w-]+)+ | \[.*\]:\d+) /  # a host
    )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_QUERY = re.compile(r"\?.*=")
_PARTS = re.compile(rf"((?:{_SCHEME})?)([^/?#]*@)?([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"([\w.-]*|\[[\w:.%]+\])(:\d{1,5})?")
_PUBLIC_PAGE = re.compile(r"https://(github\.com|(data\.)?pjreddie\.com|(\w+\.)?pytorch\.org)(/[\w./-]*)?")

_WORD = (
    "amp|api|av|axis|bin|cam|camera|cgi|ch|channels?|feed|h26[45]|hls|image|index|isapi|jpe?g|live|m3u8|main|media|"
    "mjpe?g|mp4|onvif|playlist|preview|profile|realmonitor|sdp|snapshot|stream|streaming|sub|tcp|ts|udp|unicast|videos?"
)
_NUMBER = r"\d{1,3}(?!\d)"  # a PIN is longer
_USUAL_WORDS = rf"(?:{_NUMBER}[_.]?)?(?:(?:{_WORD})[-_.]?(?:{_NUMBER}[-_.]?){{0,2}}){{0,6}}"
_SETTING = "action|camera|ch|channel|codec|fps|height|profile|quality|resolution|stream|subtype|transport|width"
_HARMLESS_IN_A_PATH = re.compile(_USUAL_WORDS, re.IGNORECASE)
_HARMLESS_IN_A_QUERY = re.compile(rf"((?:{_SETTING})=(?:\d{{1,4}}(?:x\d{{1,4}})?|{_USUAL_WORDS}))?", re.IGNORECASE)
_USUAL_NAME = re.compile(rf"(?:{_SETTING}|auth|key|pass|password|pwd|src|token|user|username)=", re.IGNORECASE)
_SEPARATOR = re.compile(r"([/?&;#]|_(?=[a-z]+=))")  # some cameras have /user=a_password=b_channel=1


def without_secrets(text: str) -> str:
    """The text with each URL in it as `shown_address` gives it."""
    return _URL_IN_TEXT.sub(lambda found: shown_address(found[0]), text)


def shown_path(path: str | os.PathLike[str]) -> str:
    """What the user gave as a path, for a message. If it is no file and may be an address, its secrets are hidden."""
    name = os.fspath(path)
    has_query = _QUERY.search(name)
    if not (has_query or _LIKE_AN_ADDRESS.match(name)) or os.path.lexists(name):
        return name
    if not has_query and os.path.dirname(name).strip("/") and os.path.isdir(os.path.dirname(name)):
        return name
    return shown_address(name)


def shown_address(address: str) -> str:
    """The address with no user and password before its host, and with *** for each later part that may be secret."""
    if _PUBLIC_PAGE.fullmatch(address):  # where our own messages send people
        return address
    scheme, login, host, rest = _PARTS.findall(address)[0]
    if not _HOST.fullmatch(host) or "@" in rest:  # a password with / ? or # in it hides where the host is
        return scheme + HIDDEN
    pieces = _SEPARATOR.split(rest)  # the separators are at the odd places
    harmless = _HARMLESS_IN_A_PATH
    for place in range(2, len(pieces), 2):
        piece = pieces[place]
        if "=" in piece or pieces[place - 1] != "/":  # from here on, a bare word may be the rest of a password
            harmless = _HARMLESS_IN_A_QUERY
        if not harmless.fullmatch(piece):
            name = _USUAL_NAME.match(piece)
            pieces[place] = name[0] + HIDDEN if name else HIDDEN
    if login and not scheme:  # this may be a file's name after all, so the message shows that a part is left out
        host = f"{HIDDEN}@{host}"
    return scheme + host + "".join(pieces)
