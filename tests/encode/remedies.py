"""Reads an error as a user does, to follow the flags that it offers."""

import re
import shlex

_FLAG = r"""--(?!map|chat-template)[a-z-]+(?: (?!--)(?:(?:'[^']*'|"[^"]*")+|[^\s,]*[^\s,.]))?"""
_REMEDY = re.compile(rf"[Pp]ass ((?:(?:--as-chat|{_FLAG}) ?)+)(?:instead of your ((?:--[a-z-]+(?: and )?)+))?")


def remedies_in(message, **given):
    """For each remedy that is nothing but flags, the options of a user who had `given` and follows it."""
    found = []
    for flags, replaced in _REMEDY.findall(message):
        options = {name: value for name, value in given.items() if _flag(name) not in replaced.split()}
        words = shlex.split(flags)
        while words:
            name = words.pop(0)[2:].replace("-", "_")
            value = True if name == "as_chat" else words.pop(0)
            options[name] = [*options.get(name, []), value] if name == "ignore" else value
        found.append(options)
    return found


def _flag(name):
    return "--" + name.replace("_", "-")
