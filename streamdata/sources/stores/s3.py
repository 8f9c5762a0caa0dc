"""S3 and its kin. s3fs supplies the client and the credentials; retries are ours, a page or a range at a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import aiohttp
import botocore.exceptions as boto
import s3fs
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from streamdata.core.errors import ConfigError, StorageError, first_line
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import MAX_REQUESTS, Entry, PerProcess, Store
from streamdata.sources.stores.retry import (
    DeniedError,
    MissingError,
    TransientError,
    failure_for,
    redact,
    replaced,
    retrying,
)

_ACCESS_REMEDY = "Check the AWS credentials and bucket policy; for a public bucket set storage_options: {anon: true}."
_STALE_CREDENTIALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling"}
_BROKEN = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,
    ResponseParserError,
    aiohttp.ClientError,
    OSError,
)


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


class S3Store(Store):
    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        self._filesystem = PerProcess(self._connect)

    def show(self, path: str) -> str:
        return path

    def _connect(self) -> Any:
        options = dict(self.options.storage_options)
        options["config_kwargs"] = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": self.options.timeout,
            "read_timeout": self.options.timeout,
            "max_pool_connections": MAX_REQUESTS,
            **options.get("config_kwargs", {}),
        }
        try:
            filesystem = s3fs.S3FileSystem(**{**options, "skip_instance_cache": True})
            filesystem.connect()
        except (TypeError, ValueError, boto.BotoCoreError) as error:
            cause = redact(first_line(error))
            raise ConfigError(f"S3 cannot be set up: {cause}. Check storage_options against s3fs's.") from None
        return filesystem

    def stat(self, path: str) -> Entry | None:
        key = _split(path)[1]
        if not key:
            return None
        try:
            reply = retrying(lambda: self._call("head_object", path, Key=key), path, self.options.patience)
        except MissingError:
            return None
        return Entry(path, reply["ContentLength"], reply.get("ETag", "").strip('"'))

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        key = _split(prefix)[1]
        root = prefix.removesuffix(key)
        request = {"Prefix": key} | ({"Delimiter": "/"} if depth == 1 else {})
        while True:
            page = retrying(lambda: self._call("list_objects_v2", prefix, **request), prefix, self.options.patience)
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Entry(root + found["Key"], found["Size"], found.get("ETag", "").strip('"'))
            if not page["IsTruncated"]:
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        reply = self._call("get_object", file.path, Key=_split(file.path)[1], Range=f"bytes={start}-{stop - 1}")
        served = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.get("ContentRange", f"bytes 0-0/{file.size}"))
        version = reply.get("ETag", "").strip('"')
        if served is None or int(served[1]) != start:
            raise StorageError(f"{file.path}: the server did not send the range asked for. Check the endpoint.")
        if int(served[2]) != file.size or (version and file.version and version != file.version):
            raise replaced(file.path)
        yield reply["Body"][: stop - start]

    def _call(self, method: str, path: str, **request: str) -> Any:
        filesystem = self._filesystem.get()
        try:
            return _request(filesystem, method, path, request)
        except DeniedError:
            # The credentials may have been rotated: go through the chain again before believing it.
            self._filesystem.discard(filesystem)
            return _request(self._filesystem.get(), method, path, request)


def _request(filesystem: Any, method: str, path: str, request: dict[str, str]) -> Any:
    try:
        reply = sync(filesystem.loop, _send, filesystem, method, _split(path)[0], request)
    except boto.ClientError as error:
        metadata, code = error.response["ResponseMetadata"], error.response.get("Error", {}).get("Code")
        status = 403 if code in _STALE_CREDENTIALS else 503 if code in _PASSING_CODES else metadata["HTTPStatusCode"]
        raise failure_for(status, metadata.get("HTTPHeaders", {}), path, _ACCESS_REMEDY) from None
    except (boto.NoCredentialsError, boto.PartialCredentialsError):
        raise DeniedError(f"{path}: access denied, as no credentials were found. {_ACCESS_REMEDY}") from None
    except _BROKEN as error:
        unreachable = isinstance(error, boto.EndpointConnectionError | boto.ConnectTimeoutError | boto.SSLError)
        raise TransientError(first_line(error), unreachable=unreachable) from None
    except boto.BotoCoreError as error:
        raise StorageError(f"{path}: {redact(first_line(error))}. Check the bucket's name and the options.") from None
    if method == "list_objects_v2" and "IsTruncated" not in reply:
        raise TransientError("the listing was cut short")
    return reply


async def _send(filesystem: Any, method: str, bucket: str, request: dict[str, str]) -> Any:
    client = await filesystem.get_s3(bucket)
    extra = filesystem.s3_additional_kwargs.items() if "Key" in request else ()
    customer_key = {name: value for name, value in extra if name.startswith("SSECustomer")}
    reply = await getattr(client, method)(Bucket=bucket, **request, **filesystem.req_kw, **customer_key)
    if "Body" in reply:
        parts = []
        try:
            while part := await reply["Body"].read(1 << 22):
                parts.append(part)
        except _BROKEN:
            if not parts:  # otherwise keep what came; the caller asks for the rest
                raise
        finally:
            with suppress(Exception):
                reply["Body"].close()
        reply["Body"] = b"".join(parts)
    return reply
