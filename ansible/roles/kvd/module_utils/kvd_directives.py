"""Reads, writes and compares config lines in redis.conf syntax."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

# A key identifies one setting, user or sentinel option. Its value has the remaining arguments of each line.
Key = tuple[str, ...]
Directives = dict[Key, list[list[str]]]

ARGUMENT_PATTERN = re.compile(r""""((?:\\.|[^"\\])*)"|'((?:\\'|[^'])*)'|(\S+)""")
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "a": "\a"}


def decode_escape(match: re.Match[bytes]) -> bytes:
    if match[1]:
        return bytes.fromhex(match[1].decode())
    return ESCAPES.get(match[2].decode("latin-1"), "").encode() or match[2]


def split_arguments(line: str) -> list[str]:
    arguments = []
    for match in ARGUMENT_PATTERN.finditer(line):
        if match[1] is not None:
            pattern = rb"\\(?:x([0-9a-fA-F]{2})|(.))"
            decoded = re.sub(pattern, decode_escape, match[1].encode())
            arguments.append(decoded.decode(errors="surrogateescape"))
        elif match[2] is not None:
            arguments.append(match[2].replace("\\'", "'"))
        else:
            arguments.append(match[3])
    return arguments


def quote_argument(argument: str) -> str:
    if re.fullmatch(r"[\w#%&()*+,./:<=>@|~-]+", argument, re.ASCII):
        return argument
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\x{byte:02x}"
        for byte in argument.encode(errors="surrogateescape")
    )
    return f'"{escaped}"'


def format_line(*arguments: object) -> str:
    return " ".join(quote_argument(str(argument)) for argument in arguments)


def parse_directives(text: str) -> Directives:
    directives: Directives = {}
    for line in text.split("\n"):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, *arguments = split_arguments(line)
        key: Key = (name.lower(),)
        if key[0] in ("user", "role") and arguments:
            key += (arguments.pop(0),)
        elif key[0] == "sentinel" and arguments:
            key += (arguments.pop(0).lower(),)
        directives.setdefault(key, []).append(arguments)
    return directives


def get_last_arguments(directives: Directives, *key: str) -> list[str]:
    return directives.get(key, [[]])[-1]


def list_changed_keys(old: Directives, new: Directives) -> list[Key]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def list_setting_values(value: Any) -> list[str]:
    """Converts the value of an inventory setting to the text of each of its lines."""
    items: Iterable[Any] = value if isinstance(value, list) else [value]
    return [
        ("yes" if item else "no") if isinstance(item, bool) else str(item) or '""'
        for item in items
    ]


def format_settings(settings: Mapping[str, Any], template: str = "{} {}") -> list[str]:
    """Values are not quoted, so that one can have several arguments."""
    return [
        template.format(name, text)
        for name, value in settings.items()
        for text in list_setting_values(value)
    ]
