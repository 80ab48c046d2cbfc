"""The only place that imports boto3."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

from gpu_fabric.spec import Problem, SpecError

_PERMISSION = {"ec2": "ec2:DescribeInstanceTypes", "ssm": "ssm:GetParameters"}


@contextlib.contextmanager
def client(service: Literal["ec2", "ssm"], session: Any) -> Iterator[Any]:
    """A client whose failures become a `SpecError`."""
    try:
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise _failure("needs boto3; run `pip install 'gpu-fabric[aws]'`, or leave the look-up out") from None
    config = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard"})
    try:
        with contextlib.closing((session or boto3.Session()).client(service, config=config)) as opened:
            yield opened
    except (BotoCoreError, ClientError) as error:
        fix = f"check AWS_REGION and that the credentials allow {_PERMISSION[service]}, or leave the look-up out"
        raise _failure(f"failed ({error}); {fix}") from None


def error_code(error: Exception) -> str:
    return str(getattr(error, "response", {}).get("Error", {}).get("Code", ""))


def _failure(message: str) -> SpecError:
    return SpecError([Problem((), f"asking AWS {message}")], "the look-up")
