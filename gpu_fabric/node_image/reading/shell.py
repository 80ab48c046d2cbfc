"""A shell script as the plain commands in it. Nothing is run: branches, loops and functions are all read once."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_EXPANSIONS = 256
_LONGEST_EXPANSION = 2048

# A closing quote is optional, so that no text is scanned twice.
_SINGLE = r"'([^']*+)'?"
_DOUBLE = r'"((?:[^"\\]|\\[\s\S])*+)"?'
_TOKEN = re.compile(
    r"(?P<skip>[^\S\n]+|\\\n|#.*)"
    r"|(?P<redirect>\d?(?:<<<|<<-?|<|>>|>[&|]?)|&>>?)"
    r"|(?P<pipe>\|(?!\|)\s*+)"
    r"|(?P<end>\|\||[;&()`\n])"
    rf"|(?P<word>(?:[^\s;&|<>()`'\"\\]++|\\[\s\S]?|{_SINGLE}|{_DOUBLE})+)"
)
_VARIABLE = r"\$(?:(\w++)|\{(\w++)(?::?-)?\})"
_WORD_PART = re.compile(rf"{_SINGLE}|{_DOUBLE}|\\([\s\S])|([^'\"\\]+)")
_IN_DOUBLE_QUOTES = re.compile(rf'{_VARIABLE}|\\([$`"\\\n])')
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_KEYWORDS = ("!", "{", "}", "do", "elif", "else", "if", "then", "until", "while", "export", "local", "readonly")


@dataclass
class Command:
    words: list[str] = field(default_factory=list)
    here: str | None = None
    """Its input, from a here-document or here-string."""
    piped: bool = False
    """Whether its input is the output of the command before it."""
    target: str | None = None
    """The file that its output goes to."""


class Script(NamedTuple):
    commands: list[Command]
    variables: dict[str, str]
    """The last value of each. An unknown variable stays as it was written, with its $."""
    unended: bool
    """Whether a here-document takes the rest of the script, for want of its last line."""


def parse(text: str) -> Script:
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._variables: dict[str, str] = {}
        self._expansions, self._unended = 0, False
        self._awaited: list[tuple[Command, str, str]] = []  # here-documents, which start on the next line

    def parse(self) -> Script:
        commands, redirect = [Command()], ""
        while token := _TOKEN.match(self._text, self._at):
            self._at = token.end()
            if token["word"]:
                self._word(commands[-1], token["word"], redirect)
                redirect = ""
            elif token["redirect"]:
                redirect = token["redirect"]
            elif token["pipe"] or token["end"]:
                if "\n" in token[0]:
                    self._here_documents()
                commands.append(Command(piped=bool(token["pipe"])))
        return Script([command for command in commands if command.words], self._variables, self._unended)

    def _word(self, command: Command, written: str, redirect: str) -> None:
        word = _WORD_PART.sub(self._unquoted, written)
        if redirect in ("<<", "<<-"):
            self._awaited.append((command, written, redirect))
        elif redirect == "<<<":
            command.here = word
        elif redirect:
            if redirect.lstrip("1&") in (">", ">>", ">|"):
                command.target = word
        elif command.words:
            command.words.append(word)
        elif found := _ASSIGNMENT.match(word):
            name, appends, value = found.groups()
            self._variables[name] = (self._expand(name, f"${name}") if appends else "") + value
        elif word not in _KEYWORDS:
            command.words.append(word)

    def _here_documents(self) -> None:
        for command, written, redirect in self._awaited:
            delimiter, indent = re.sub(r"['\"\\]", "", written), "\t*+" if redirect == "<<-" else ""
            end = re.compile(f"^{indent}{re.escape(delimiter)}$", re.MULTILINE).search(self._text, self._at)
            body = self._text[self._at : end.start() if end else None]
            command.here = _IN_DOUBLE_QUOTES.sub(self._expanded, body) if delimiter == written else body
            self._unended |= end is None
            self._at = min(end.end() + 1, len(self._text)) if end else len(self._text)
        self._awaited.clear()

    def _unquoted(self, part: re.Match[str]) -> str:
        single, double, escaped, bare = part.groups()
        if escaped is not None:
            return escaped.strip("\n")
        return single if single is not None else _IN_DOUBLE_QUOTES.sub(self._expanded, double or bare or "")

    def _expanded(self, found: re.Match[str]) -> str:
        return found[3].strip("\n") if found[3] else self._expand(found[1] or found[2], found[0])

    def _expand(self, name: str, written: str) -> str:
        value = self._variables.get(name)
        if value is None or len(value) > _LONGEST_EXPANSION or self._expansions >= _MOST_EXPANSIONS:
            return written
        self._expansions += 1
        return value
