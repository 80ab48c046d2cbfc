"""MIME multipart user data, written the same way every time."""

import base64
import email
import email.policy
import hashlib
import re
from email.message import Message
from typing import NamedTuple

from gpu_fabric.problems import Problem, SpecError

CLOUD_CONFIG = "text/cloud-config"
CLOUD_CONFIG_HEADER = "#cloud-config\n"
SCRIPT = "text/x-shellscript"
UNKNOWN = "text/plain"

_MAX_PARTS = 64
_LONGEST_HEADER = 998
_MAX_HEADER_BYTES = 32 * 1024
_TYPE_BY_FIRST_LINE = {
    "#cloud-config-archive": "text/cloud-config-archive",
    "#cloud-config-jsonp": "text/cloud-config-jsonp",
    "#cloud-config": CLOUD_CONFIG,
    "#cloud-boothook": "text/cloud-boothook",
    "#include-once": "text/x-include-once-url",
    "#include": "text/x-include-url",
    "#part-handler": "text/part-handler",
    "## template: jinja": "text/jinja2",
    "#!": SCRIPT,
}
_REWRITTEN_HEADERS = ("content-type", "content-transfer-encoding", "mime-version")


class Part(NamedTuple):
    type: str
    text: str
    headers: tuple[tuple[str, str], ...] = ()


def split(text: str) -> list[Part]:
    """The parts of a MIME message, or the one part that any other text is. Raises `SpecError`."""
    if not re.match(r"(?i)(content-type|mime-version|from nobody)\b", text):
        return [_typed(Part(UNKNOWN, text))] if text else []
    parts = []
    for message in _parse(text).walk():
        payload = message.get_payload(decode=True)
        if message.defects:
            fix = "check the boundary lines, the last of which ends with --, and the empty line after each header"
            raise SpecError([Problem((), f"not valid MIME ({type(message.defects[0]).__name__}); {fix}")])
        _check_nothing_is_outside(message)
        if isinstance(payload, bytes):
            kind = message.get_content_type()
            headers = tuple(
                (k, _ascii_header(k, v)) for k, v in message.raw_items() if k.lower() not in _REWRITTEN_HEADERS
            )
            parts.append(_typed(Part(kind, _decode(payload, message.get_content_charset(), kind), headers)))
    return [part for part in parts if part.text.strip()]


def join(parts: list[Part]) -> str:
    bodies = [_encode(part) for part in parts]
    # No part can hold its own digest, so none can end early.
    boundary = f"gpu-fabric-{hashlib.sha256(''.join(bodies).encode()).hexdigest()[:24]}"
    head = f'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="{boundary}"\n\n'
    return head + "".join(f"--{boundary}\n{body}\n" for body in bodies) + f"--{boundary}--\n"


def _parse(text: str) -> Message:
    """The message, with limits checked as it is read: Python takes quadratic time over a header's parameters."""
    parts = header_bytes = 0

    class Bounded(Message):
        def attach(self, payload: Message | str) -> None:
            nonlocal parts
            if (parts := parts + 1) > _MAX_PARTS:
                raise SpecError([Problem((), f"it has more than {_MAX_PARTS} MIME parts; join some of them")])
            super().attach(payload)

        def set_raw(self, name: str, value: str) -> None:
            nonlocal header_bytes
            if name.lower() == "content-type":
                _check_length(name, value)
            if (header_bytes := header_bytes + len(name) + len(value)) > _MAX_HEADER_BYTES:
                fix = "remove some, or check the empty line that ends them"
                raise SpecError([Problem((), f"its MIME headers have over {_MAX_HEADER_BYTES // 1024} KiB; {fix}")])
            super().set_raw(name, value)

    return email.message_from_bytes(text.encode(), Bounded)


def _check_length(name: str, value: str) -> None:
    if len(value) > _LONGEST_HEADER:
        raise SpecError([Problem((), f"the MIME header {name} has over {_LONGEST_HEADER} characters; shorten it")])


def _check_nothing_is_outside(message: Message) -> None:
    """Refuses text outside the parts. MIME ignores text before the first boundary line and after the closing one."""
    boundary = f"--{message.get_boundary()}"
    if (message.epilogue or "").replace(f"{boundary}--", "").strip():
        fix = f"text follows the closing line {boundary}--, and would be lost; end only the last part with that line"
        raise SpecError([Problem((), fix)])
    if re.search(r"(?im)^(content-type:|#!|#cloud-)", message.preamble or ""):
        fix = f"a part precedes the first line {boundary}, and would be lost; put such a line above it"
        raise SpecError([Problem((), fix)])


def _ascii_header(name: str, raw: str) -> str:
    """A header in ASCII. Other characters are encoded as MIME asks: in a file name, by RFC 2231."""
    if raw.isascii():
        return raw
    text = raw.encode(errors="surrogateescape").decode().replace("\n", "")
    _check_length(name, text)
    # Only Content-Disposition is read for its parameters. Any other header is free text.
    policy = email.policy.default
    try:
        header = policy.header_factory(name if name.lower() == "content-disposition" else "Comments", text)
        return str(header.fold(policy=policy)).partition(":")[2].strip()
    except (RecursionError, LookupError, ValueError):
        raise SpecError([Problem((), f"the MIME header {name} is malformed; check its brackets and quotes")]) from None


def _typed(part: Part) -> Part:
    """A part with its content type. Like cloud-init, go by the first line where the declared type says little."""
    if part.type in (UNKNOWN, SCRIPT):
        start = part.text.lstrip().lower()
        return part._replace(type=next((t for s, t in _TYPE_BY_FIRST_LINE.items() if start.startswith(s)), part.type))
    return part


def _decode(payload: bytes, charset: str | None, kind: str) -> str:
    for encoding in ("utf-8-sig", charset or "utf-8"):
        try:
            return payload.decode(encoding).replace("\r\n", "\n")
        except (ValueError, LookupError):
            continue
    raise SpecError([Problem((), f"a MIME part of type {kind} is not text; give it unpacked, as UTF-8")])


def _encode(part: Part) -> str:
    extra = "".join(f"{name}: {value}\n" for name, value in part.headers)
    if part.text.isascii():
        return f"Content-Type: {part.type}\n{extra}\n{part.text}"
    # cloud-init garbles other characters unless they are encoded.
    body = base64.encodebytes(part.text.encode()).decode()
    return f'Content-Type: {part.type}; charset="utf-8"\nContent-Transfer-Encoding: base64\n{extra}\n{body}'
