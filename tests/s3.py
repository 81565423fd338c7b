"""An S3 mock on loopback, in a process of its own. Import the `s3` fixture to use it."""

import os
import subprocess
import sys
import time
import uuid

import fsspec
import pytest

from tests.ports import is_listening, spare_port


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("moto")
    port = spare_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    endpoint, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    environment = os.environ | s3_environment(endpoint)
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            while not is_listening(port):
                assert server.poll() is None, "the S3 mock did not start"
                time.sleep(0.05)
            yield endpoint
        finally:
            server.kill()


def s3_environment(endpoint):
    """What points a process at the mock, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """The URL of a new bucket."""
    for name, value in s3_environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    explicit = {"endpoint_url": s3_endpoint, "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", explicit)
    bucket = f"s3://{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(bucket)
    return bucket
