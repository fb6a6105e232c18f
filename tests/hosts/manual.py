"""Takes commands from the manual, so that its examples cannot drift."""

import re
import shlex

from lab import PROJECT_ROOT, Host


def read_playbook_arguments(
    page: str, pattern: str, replacements: dict[str, str] | None = None
) -> list[str]:
    """The arguments of the one `$ ansible-playbook` line of `page` that match `pattern` in full.

    `replacements` maps the name of a variable on that line to the value to use in place of the page's.
    """
    text = (PROJECT_ROOT / page).read_text(encoding="utf-8")
    (line,) = re.findall(rf"^ *\$ ansible-playbook ({pattern})$", text, re.MULTILINE)
    arguments = shlex.split(line)
    for name, value in (replacements or {}).items():
        (index,) = (
            i for i, argument in enumerate(arguments) if argument.startswith(f"{name}=")
        )
        arguments[index] = f"{name}={value}"
    return arguments


def run_host_command(
    hosts: list[Host],
    page: str,
    pattern: str,
    replacements: dict[str, str] | None = None,
) -> str:
    """Runs the one line of `page` that has a prompt such as `h1#` and matches `pattern` in full, on that host.

    `replacements` maps text on that line to the text to use instead.
    """
    text = (PROJECT_ROOT / page).read_text(encoding="utf-8")
    ((name, command),) = set(re.findall(rf"^ *(h\d)# ({pattern})$", text, re.MULTILINE))
    for old, new in (replacements or {}).items():
        assert old in command
        command = command.replace(old, new)
    return next(host for host in hosts if host.name == name).run(command)
