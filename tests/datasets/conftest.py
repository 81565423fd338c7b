from tests.cli.conftest import flowrt_command
from tests.s3 import s3, s3_endpoint

__all__ = ["flowrt_command", "s3", "s3_endpoint"]
