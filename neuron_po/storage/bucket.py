"""The objects under one s3:// prefix, through boto3, with its failures put into words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neuron_po.errors import NeuronPoError, Refused, RunFailed, first_line

SCHEME = "s3://"
CONNECT_SECONDS, READ_SECONDS = 10, 30
MISSING = ("NoSuchKey", "404")
_DENIED = ("AccessDenied", "403", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "AllAccessDisabled")

Listing = dict[str, str]
"""Each object's name below the prefix, with its ETag."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and location.startswith(SCHEME)


def error_code(error: BaseException) -> str | None:
    return _service_error(error).get("Code")


def _service_error(error: BaseException) -> dict[str, str]:
    """boto3's managed uploads wrap the service's error in one of their own."""
    for candidate in (error, error.__context__):
        if isinstance(response := getattr(candidate, "response", None), dict):
            return response.get("Error", {})
    return {}


class Bucket:
    def __init__(self, url: str, key: str) -> None:
        """`key` is the job key or flag that gave the URL."""
        self.url, self.key = url.rstrip("/"), key
        self.name, _, prefix = url.removeprefix(SCHEME).rstrip("/").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise Refused(f"{key}: an s3:// URL needs boto3. Install the `s3` extra.") from None
        config = Config(connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS, retries={"mode": "standard"})
        try:
            with self.explained():
                self.client = boto3.Session().client("s3", config=config)
        except Refused:
            raise
        except ValueError as error:
            raise Refused(f"{key}: an AWS setting is not valid. {first_line(error)}") from None

    @contextmanager
    def explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> NeuronPoError:
        from botocore.exceptions import NoCredentialsError, ParamValidationError, ProfileNotFound

        code = error_code(error)
        if code == "NoSuchBucket":
            return Refused(f"{self.key}: the bucket {self.name} does not exist. Create it, or correct {self.url}.")
        if code in _DENIED:
            return Refused(
                f"{self.key}: access to {self.url} is denied ({code}: {_service_error(error).get('Message')}).\n"
                "Check your AWS credentials. Reading needs s3:ListBucket and s3:GetObject, and writing also "
                "s3:PutObject, s3:DeleteObject and s3:AbortMultipartUpload. With a KMS key, add kms:Decrypt and "
                "kms:GenerateDataKey."
            )
        if isinstance(error, NoCredentialsError | ProfileNotFound):
            return Refused(f"{self.key}: {self.url} needs AWS credentials ({error}). Run `aws configure`.")
        if isinstance(error, ParamValidationError):
            return Refused(f"{self.key}: {self.url} is not a valid s3://bucket/prefix.")
        return RunFailed(f"{self.key}: {self.url} cannot be reached: {first_line(error)}")

    def address(self, name: str) -> dict[str, Any]:
        return {"Bucket": self.name, "Key": self.prefix + name}

    def _items(self, start: str, group: str, **options: str) -> list[dict[str, Any]]:
        with self.explained():
            paginator = self.client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self.name, Prefix=self.prefix + start, **options)
            return [item for page in pages for item in page.get(group, [])]

    def folders(self, folder: str) -> list[str]:
        items = self._items(folder and f"{folder}/", "CommonPrefixes", Delimiter="/")
        return [item["Prefix"].removeprefix(self.prefix).rstrip("/") for item in items]

    def files(self, folder: str) -> list[str]:
        return list(self.listing(folder and f"{folder}/"))

    def get(self, name: str, root: Path) -> None:
        if not self.download(name, root / name):
            raise RunFailed(f"{self.key}: {self.url} lacks {name}.")

    def put(self, files: dict[str, Path], advance: Callable[[int], None]) -> None:
        for name, path in files.items():
            self.upload(name, path)
            advance(1)

    def listing(self, start: str = "") -> Listing:
        """The objects whose names begin with `start`, less any that could not be a file inside a folder."""
        # A directory bucket (S3 Express) lists only whole folders.
        asked = start[: start.rfind("/") + 1] if self.name.endswith("--x-s3") else start
        listing = {item["Key"].removeprefix(self.prefix): item["ETag"] for item in self._items(asked, "Contents")}
        return {
            name: etag
            for name, etag in listing.items()
            if name.startswith(start) and not {"", ".", ".."} & set(name.split("/"))
        }

    def download(self, name: str, path: Path) -> bool:
        """False if the object has gone since it was listed."""
        with self.explained():
            try:
                self.client.download_file(**self.address(name), Filename=str(path))
            except self.client.exceptions.ClientError as error:
                if error_code(error) not in MISSING:
                    raise
                return False
        return True

    def upload(self, name: str, path: Path) -> str:
        """Return the ETag. An object appears whole or not at all."""
        with self.explained():
            self.client.upload_file(Filename=str(path), **self.address(name))
            return self.client.head_object(**self.address(name))["ETag"]

    def write(self, name: str, content: bytes) -> str:
        with self.explained():
            return self.client.put_object(**self.address(name), Body=content)["ETag"]

    def delete(self, name: str) -> None:
        with self.explained():
            self.client.delete_object(**self.address(name))
