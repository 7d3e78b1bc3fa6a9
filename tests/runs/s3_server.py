"""moto's S3 server on loopback, behind a gate at which a test watches, holds up or fails requests."""

import logging
import threading
import uuid
from pathlib import Path

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from neuron_po.files import files_under


def refusal(code, status, message="No."):
    return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status)


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self.port = create_backend_app("s3"), 0
        self.gate = None
        """Called with the method and the key of each of the product's requests. It may return a response."""
        self.start()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._client = boto3.client(
            "s3", endpoint_url=self.endpoint, aws_access_key_id="test", aws_secret_access_key="-"
        )

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._answer, threaded=True)
        self.port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request, respond):
        is_gated = self.gate and "Credential=test/" not in request["HTTP_AUTHORIZATION"]
        key = request["PATH_INFO"].lstrip("/").partition("/")[2]
        response = self.gate(request["REQUEST_METHOD"], key) if is_gated else None
        return (response or self._moto)(request, respond)

    def new_bucket(self):
        self.gate, self.bucket = None, uuid.uuid4().hex
        self.url = f"s3://{self.bucket}"
        self._client.create_bucket(Bucket=self.bucket)

    def names(self, prefix=""):
        return [
            item["Key"] for item in self._client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])
        ]

    def read(self, key):
        return self._client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def write(self, key, content):
        self._client.put_object(Bucket=self.bucket, Key=key, Body=content)

    def delete(self, prefix):
        for key in self.names(prefix):
            self._client.delete_object(Bucket=self.bucket, Key=key)

    def upload(self, path, key):
        """A file or a folder. Returns its URL."""
        path = Path(path)
        for file in files_under(path) or [path]:
            self.write((key / file.relative_to(path)).as_posix(), file.read_bytes())
        return f"{self.url}/{key}"
