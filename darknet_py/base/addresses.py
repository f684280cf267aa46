"""Hiding the secrets in a camera's address.

Makers put passwords and keys anywhere in a URL, under any name. So a part is shown only if it is plainly harmless.
Every error, warning and log record passes through `without_secrets`, and so does all that a command writes to stderr.
Rows and file names take a stream's name from `shown_address`.
"""

import re

HIDDEN = "***"

_SCHEME = r"[a-z][a-z0-9+]{1,15}://|(?:https?|rt[sm]?p[st]?|srt|udp|tcp|ftp):[/\\]"  # a Path has only one slash
_ADDRESS_IN_TEXT = re.compile(
    rf"""
    (?: (?<![\w+]) (?:{_SCHEME}) (?:[^\s/]*:[^\n/]*@)?  # a scheme, and any password, which may have blanks
      | (?<![^\s'"(]) (?:[\w.-]+:[^\s\\]+@ | \d+(?:\.\d+){{3}}[:/])  # or, with no scheme, a password or an IP address
    ) \S+? (?=[:;,.'")]*(?:\s|$))  # and the rest of the word, without the sentence's punctuation
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PARTS = re.compile(rf"((?:{_SCHEME})?)([^/?#]*@)?([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"([\w.-]*|\[[\w:.%]+\])(:\d{1,5})?")
_PUBLIC_PAGE = re.compile(r"https://(github\.com|(data\.)?pjreddie\.com|(\w+\.)?pytorch\.org)(/[\w./-]*)?")

_WORD = (
    "amp|api|av|axis|bin|cam|camera|cgi|ch|channels?|feed|h26[45]|hls|image|index|isapi|jpe?g|live|m3u8|main|media|"
    "mjpe?g|mp4|onvif|playlist|preview|profile|realmonitor|sdp|snapshot|stream|streaming|sub|tcp|ts|udp|unicast|videos?"
)
_NUMBER = r"\d{1,3}(?!\d)"  # a PIN is longer
_USUAL_WORDS = rf"(?:{_NUMBER}[_.]?)?(?:(?:{_WORD})[-_.]?(?:{_NUMBER}[-_.]?){{0,2}}){{0,6}}"
_FILE_NAME = r"(?-i:[a-z]{1,12}(?:[-_][a-z]{1,12})*[-_]?\d{0,4})\.(?:avi|jpg|mjpg|mkv|mov|mp4|png|webm|weights)"
_SETTING = "action|camera|ch|channel|codec|fps|height|profile|quality|resolution|stream|subtype|transport|width"
_HARMLESS_IN_A_PATH = re.compile(rf"{_USUAL_WORDS}|{_FILE_NAME}", re.IGNORECASE)
_HARMLESS_IN_A_QUERY = re.compile(rf"((?:{_SETTING})=(?:\d{{1,4}}(?:x\d{{1,4}})?|{_USUAL_WORDS}))?", re.IGNORECASE)
_USUAL_NAME = re.compile(rf"(?:{_SETTING}|auth|key|pass|password|pwd|src|token|user|username)=", re.IGNORECASE)
_SEPARATOR = re.compile(r"([/?&;#]|_(?=[a-z]+=))")  # some cameras have /user=a_password=b_channel=1


def without_secrets(text: str) -> str:
    """The text with each URL in it as `shown_address` gives it."""
    return _ADDRESS_IN_TEXT.sub(lambda found: shown_address(found[0]), text)


def shown_address(address: str) -> str:
    """The address with no user and password before its host, and with *** for each later part that may be secret."""
    if _PUBLIC_PAGE.fullmatch(address):  # where our own messages send people
        return address
    scheme, _, host, rest = _PARTS.findall(address)[0]
    if not _HOST.fullmatch(host) or "@" in rest.partition("=")[0]:  # a password with a slash hides where the host is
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
    return scheme + host + "".join(pieces)
