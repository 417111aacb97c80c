"""How people and loggers spell numbers, dates and "missing". The patterns suit `re` and Arrow."""

import re

_MONTHS = """january januar janvier enero janeiro gennaio januari jän
february februar février febrero fevereiro febbraio februari
march märz mrz mars marzo março maart mrt
april avril abril aprile
may mai mayo maio maggio mei
june juni juin junio junho giugno
july juli juillet julio julho luglio
august août agosto augustus
september septembre septiembre setembro settembre
october oktober octobre octubre outubro ottobre
november novembre noviembre novembro
december dezember décembre diciembre dezembro dicembre"""
_NUMBERED = [(name, n) for n, line in enumerate(_MONTHS.splitlines(), 1) for name in line.split()]
MONTHS = {name[:end]: n for name, n in _NUMBERED for end in (3, 4, None) if name[:end] != "jui"}

_WORD = r"[a-zà-ÿ]{3,10}"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_GAP = r"[-/., ]{0,2}"
_DATES = (
    r"\d{4}[-/._ ] ?\d{1,2}[-/._ ] ?\d{1,2}",
    r"\d{1,2}[-/.] ?\d{1,2}[-/.] ?(?:\d{4}|\d{2})",
    r"\d\d \d\d (?:19|20)\d\d",
    r"\d{4} ?[年년] ?\d{1,2} ?[月월](?: ?\d{1,2} ?[日일]?)?",
    rf"\d{{4}}{_GAP}{_WORD}{_GAP}{_DAY}",
    rf"(?:{_DAY}{_GAP}{_WORD}{_GAP}|{_WORD}{_GAP}{_DAY}[-/, ]{{1,2}})(?:\d{{4}}|\d{{2}})",
    r"(?:19|20)\d\d[01]\d[0-3]\d",
    rf"(?:\d{{4}}(?:[-/m]\d{{1,2}}|[- ]?q[1-4]|[- ]{_WORD})|(?:\d{{1,2}}/|q[1-4][- ])\d{{4}})$",
    rf"{_WORD}{_GAP}(?:\d{{4}}|\d{{2}})$",
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?:mo|di|mi|do|fr|sa|so)(?:[a-z]*(?:tag|woch))?"
# What keeps a spreadsheet's hands off a date, and a controller's type prefix such as DT#.
_OPENING = r"""="|['\[]|[a-z]+#"""
DATE_AND_CLOCK = (
    rf"(?i)^(?:{_OPENING}|(?:{_WEEKDAY})\.?,? )?(?P<date>{'|'.join(_DATES)})"
    r'(?: ?(?:星期|周).|["\]])?(?:[-t_:,. ]+(?P<clock>.*))?$'
)
# "18:00 31.01.2024" and "Wed Jan 31 18:00:00 2024", and how to put the date first.
DATE_LAST = (
    (r"(?i)^(\d\d?:[\d:.]+(?: ?[ap]m)?),? +(.*\d[-/. ].*\d\d)$", r"\2 \1"),
    (r"^(\w{3} \w{3}) +(\d\d?) (\d\d:.+) (\d{4})$", r"\1 \2 \4 \3"),
)

CLOCK = re.compile(
    r"(?i)(?P<before>上午|下午|오전|오후)? ?(?P<hour>\d{1,5}(?=:)|\d{1,2})"
    r"(?:[-:._h时]?(?P<minute>\d\d|(?<=:)\d)分?"
    r"(?:[-:._]?(?P<second>\d\d|(?<=:)\d)秒?(?:[.,:](?P<fraction>\d+))?)?)?"
    r"\s?(?P<after>[ap]\.?\s?m\.?|[ap]$)?\s?(?:uhr|[h时])?"
    r"\s?(?P<zone>[a-z]{1,4})?\s?(?P<offset>[-+]\d\d?(?::?\d\d)?)?(?: [a-z]{3,4})?"
    r'(?:\s-\s\d.*|["\]]| ?[(\[].*)?'  # an interval's end, a closing mark or a zone's long name
)
_PLAIN_CLOCK = re.compile(
    r"\d:\d\d|^\d\d?\.\d\d\.\d\d$|\dh\d\d|(?i:\d ?[ap]m$)|\d时|^\d\d\s-\s\d\d$"
)

UNIT = r" ?(?:[%‰°º$€£¥]|[a-zA-Zµμ])[a-zA-Z%°/²³23]{0,6}"
_NUMBER = re.compile(
    r"[-+−(<>]? *[$€£¥]?(?:\d{1,3}(?:,\d\d)*(?:[.,'’\s]\d{3})+(?:[.,]\d+)?|\d*[.,．]?\d+\.?)"
    rf"(?:[eE][-+]?\d+|D[-+]\d+)?[-)]?[*#†]?(?:(?= |[%°]){UNIT})?"
)

# The first kind is missing anywhere. The second could be a label, so only among numbers.
_ALWAYS_MISSING = (
    r"n/a|nan|null|<na>|nat|-+|–|—|\?+|\*+|#+|#-\d+|#[a-z][a-z/0]+[!?]?|(?:bad|no) ?(?:data|input)"
    r"|i/o timeout|comm fail|calc failed|not connect|pt created|scan off|intf shut"
)
_MISSING_NUMBER = (
    r"n\.?[ad]\.?|none|nil|missing|bad|err(?:or)?|invalid|fault|offline|[-+]?inf(?:inity)?|\.|/+"
)
ALWAYS_MISSING = re.compile(_ALWAYS_MISSING, re.IGNORECASE)
MISSING = re.compile(f"{_ALWAYS_MISSING}|{_MISSING_NUMBER}", re.IGNORECASE)

TIME_NAME = re.compile(
    r"(?i)(?<![a-z])(?:(?:date|time)(?:time|stamp)?|datum|zeit(?:stempel|punkt)?|uhrzeit|fecha|hora"
    r"|t[m_]stamp|heure|tijd|epoch|unix|utc|ts|ds|dt|yyyymm(?:dd)?(?:hh)?(?:mm)?)(?![a-z])|时间|日期|时刻|日時"
)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    """Whether the cell holds a date. Bare digits count as a number instead."""
    return _clock_after_date(cell) is not None


def _clock_after_date(cell: str) -> str | None:
    if is_number(cell) and cell[5:].lower() not in MONTHS:  # 2024 JAN has no unit
        return None
    for pattern, replacement in DATE_LAST:
        cell = re.sub(pattern, replacement, cell)
    match = re.match(DATE_AND_CLOCK, cell)
    if match and all(word in MONTHS for word in re.findall(_WORD, match["date"].lower())):
        return match["clock"] or "0:00"
    return None


def is_clock(cell: str) -> bool:
    return bool(_PLAIN_CLOCK.search(cell) and CLOCK.fullmatch(cell))


def is_value(cell: str) -> bool:
    return is_number(cell) or is_clock(cell) or bool(CLOCK.fullmatch(_clock_after_date(cell) or ""))
