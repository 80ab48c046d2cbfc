"""Kubernetes' timestamps."""

from datetime import UTC, datetime


def stamp(seconds: float, *, micro: bool = False) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ")


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
