"""S3 and its kin. s3fs supplies the client and the credentials; retries are ours, a page or a range at a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
import botocore.exceptions as boto
import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from streamdata.core.errors import ConfigError, StorageError, first_line
from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import MAX_REQUESTS, Entry, Store, shared_client
from streamdata.sources.stores.retry import (
    DeniedError,
    LapsedError,
    MissingError,
    TransientError,
    failure_for,
    redact,
    replaced,
    retrying,
)

_SERVICE_MODELS = create_loader()  # shared, as parsing them is most of the cost of a client
_ACCESS_REMEDY = "Check the AWS credentials and bucket policy; for a public bucket set storage_options: {anon: true}."
_STALE_CREDENTIALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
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
_BAD_CREDENTIALS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.TokenRetrievalError,
    boto.SSOError,
    boto.ConfigParseError,
)


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    if "@" in bucket or re.match(r"[A-Z0-9]{16,}:", bucket):
        raise ConfigError("An S3 address holds credentials. Move them to the environment or to storage_options.")
    return bucket, key


def _connect(given: dict[str, Any], timeout: float) -> Any:
    config = {"connect_timeout": timeout, "read_timeout": timeout, "max_pool_connections": MAX_REQUESTS}
    config_kwargs = {"retries": {"total_max_attempts": 1}, **config, **given.get("config_kwargs", {})}
    try:
        filesystem = s3fs.S3FileSystem(**{**given, "config_kwargs": config_kwargs, "skip_instance_cache": True})
        if filesystem.session is None:
            filesystem.session = AioSession(**filesystem.kwargs)
            filesystem.session.register_component("data_loader", _SERVICE_MODELS)
        filesystem.connect()
    except _BROKEN as error:  # the credentials may come from a service
        raise TransientError(first_line(error), unreachable=True) from None
    except (TypeError, ValueError, boto.BotoCoreError) as error:
        cause = redact(first_line(error))
        raise ConfigError(f"S3 cannot be set up: {cause}. Check storage_options against s3fs's.") from None
    return filesystem


class S3Store(Store):
    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        connect = partial(_connect, options.storage_options, options.timeout)
        self._filesystem = shared_client(connect, options, ("AWS_",))

    def show(self, path: str) -> str:
        return path

    def stat(self, path: str) -> Entry | None:
        key = _split(path)[1]
        if not key:
            return None
        try:
            reply = retrying(lambda: self._call("head_object", path, Key=key), path, self.options)
        except MissingError:
            return None
        return Entry(path, reply["ContentLength"], reply.get("ETag", "").strip('"'))

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        key = _split(prefix)[1]
        root = prefix.removesuffix(key)
        request = {"Prefix": key} | ({"Delimiter": "/"} if depth == 1 else {})
        while True:
            page = retrying(lambda: self._call("list_objects_v2", prefix, **request), prefix, self.options)
            for found in page.get("Contents", ()):
                if not found["Key"].endswith("/"):
                    yield Entry(root + found["Key"], found["Size"], found.get("ETag", "").strip('"'))
            if not page["IsTruncated"]:
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        try:
            reply = self._call("get_object", file.path, Key=_split(file.path)[1], Range=f"bytes={start}-{stop - 1}")
        except ConfigError as error:  # it could be set up for the listing, so a profile has gone since
            raise LapsedError(str(error)) from None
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
        raise _refusal(error, method, path) from None
    except _BAD_CREDENTIALS:
        raise LapsedError(f"{path}: access denied, as no credentials were found. {_ACCESS_REMEDY}") from None
    except RuntimeError as error:
        if "still expired" in str(error):  # aiobotocore has no class for it
            raise _expired(path, "also after a refresh") from None
        raise
    except (*_BROKEN, boto.FlexibleChecksumError) as error:
        unreachable = isinstance(error, boto.EndpointConnectionError | boto.ConnectTimeoutError | boto.SSLError)
        raise TransientError(first_line(error), unreachable=unreachable) from None
    except boto.BotoCoreError as error:
        raise StorageError(f"{path}: {redact(first_line(error))}. Check the bucket's name and the options.") from None
    if method == "list_objects_v2" and "IsTruncated" not in reply:
        raise TransientError("the listing was cut short")
    return reply


def _expired(path: str, sign: str) -> LapsedError:
    return LapsedError(f"{path}: access denied, as the credentials have expired or are void ({sign}). Renew them.")


def _refusal(error: Any, method: str, path: str) -> Exception:
    metadata, code = error.response["ResponseMetadata"], error.response.get("Error", {}).get("Code") or ""
    status = 503 if code in _PASSING_CODES else metadata["HTTPStatusCode"]
    if code in _STALE_CREDENTIALS or (error.operation_name.startswith("AssumeRole") and status < 500):
        return _expired(path, code)
    if (method, status) == ("head_object", 400):  # with no body to say so, this is how expired credentials show
        return DeniedError(f"{path}: access denied (HTTP 400). {_ACCESS_REMEDY}")
    return failure_for(status, metadata.get("HTTPHeaders", {}), path, _ACCESS_REMEDY, "" if code.isdigit() else code)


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
