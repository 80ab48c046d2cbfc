"""One JSON object a line, on standard error."""

import json
import logging

from gpu_fabric.kube import timestamps


class _JsonFormatter(logging.Formatter):
    def __init__(self, fields: dict[str, str]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": timestamps.stamp(record.created, micro=True),
            "level": record.levelname.lower(),
            "logger": record.name,
            **self._fields,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str, **fields: str) -> None:
    """`fields` go on every line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(fields))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gpu_fabric").setLevel(level.upper())
