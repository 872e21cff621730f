"""A real S3 server on loopback, with credentials of its own."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from evo.locations import located
from tests import support

SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    """SeaweedFS. It keeps its data through a restart."""

    def __init__(self, host="127.0.0.1"):
        self.program = shutil.which("weed")
        support.need(self.program, "SeaweedFS is not installed: `scripts/test --all` does that")
        self.folder, self.host = Path(tempfile.mkdtemp(prefix="weed-")), host
        self.ports = {}
        for name in (f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")):
            while (port := support.free_port()) in self.ports.values():
                pass
            self.ports[name] = port
        self.key, self.secret = "tester", secrets.token_hex(16)
        self.endpoint = f"http://{host}:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {
            "name": "tester",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.start()

    def start(self):
        options = [f"-{name}={port}" for name, port in self.ports.items()]
        options += [
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            f"-s3.ip.bind={self.host}",
            "-master.telemetry=false",
        ]
        options += ["-s3", f"-s3.config={self.folder}/s3.json", "-s3.port.iceberg=0", "-volume.max=100"]
        options += [f"-{service}.localSocket={self.folder}/{service}.sock" for service in ("filer", "s3")]
        options += ["-master.volumeSizeLimitMB=4000", "-volume.preStopSeconds=0"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [self.program, "server", *options], stdout=log, stderr=log, cwd=self.folder
            )
        support.until(self._takes_a_write, seconds=120, every=0.3)

    def client(self):
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": self.key, "aws_secret_access_key": self.secret}
        quick = Config(retries={"max_attempts": 0}, connect_timeout=2, read_timeout=10)
        return boto3.client("s3", "us-east-1", endpoint_url=self.endpoint, config=quick, **keys)

    def address(self):
        """One that nothing has used."""
        return located(f"s3://evo-runs/{secrets.token_hex(4)}")

    def contents(self, address):
        """Every object under an address, as another client sees it."""
        client, prefix = self.client(), "/".join(address.parts) + "/"
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=address.bucket, Prefix=prefix)
        keys = [one["Key"] for page in pages for one in page.get("Contents", ())]
        return {
            k.removeprefix(prefix): client.get_object(Bucket=address.bucket, Key=k)["Body"].read()
            for k in keys
        }

    def restart(self, seconds=0):
        self.kill()
        time.sleep(seconds)
        self.start()

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _takes_a_write(self):
        from botocore.exceptions import BotoCoreError, ClientError

        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            client = self.client()
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="evo-runs")
            client.put_object(Bucket="evo-runs", Key="ready", Body=os.urandom(4096))
            return client.get_object(Bucket="evo-runs", Key="ready")["Body"].read()
        except (BotoCoreError, ClientError):
            return False
