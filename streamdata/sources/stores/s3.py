"""S3 and its kin. s3fs supplies the client and the credentials; retries are ours, a page or a range at a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import aiohttp
import botocore.exceptions as boto
import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from streamdata.sources.options import SourceOptions
from streamdata.sources.stores.base import MAX_REQUESTS, VERSION_MARK, Entry, Store, shared_client
from streamdata.sources.stores.retry import (
    DeniedError,
    LapsedError,
    MissingError,
    TransientError,
    failure_for,
    replaced,
    retrying,
)
from streamdata.support.errors import ConfigError, StorageError, first_line

_SERVICE_MODELS = create_loader()  # shared, as parsing them is most of the cost of a client
_ACCESS_REMEDY = "Check the AWS credentials and bucket policy; for a public bucket set storage_options: {anon: true}."
_STALE_CREDENTIALS = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId"}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling"}
_EXPRESS_SUFFIXES = ("--x-s3", "--xa-s3")
# The method, where its reply has the files, and the parameters that ask for the next page.
_LISTING = ("list_objects_v2", "Contents", ["ContinuationToken"])
_LISTING_OF_VERSIONS = ("list_object_versions", "Versions", ["KeyMarker", "VersionIdMarker"])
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


class _UnexplainedError(DeniedError):
    """HTTP 400 to a HEAD request, which has no body. Expired credentials show so, and a missing encryption key."""


class _Address(NamedTuple):
    bucket: str  # or an access point's ARN
    key: str
    version_id: str | None


@cache
def _address_parser() -> Any:
    return s3fs.S3FileSystem(anon=True, skip_instance_cache=True)  # it never connects


def _address(path: str) -> _Address:
    inside = path.partition("://")[2]
    bucket = _address_parser().split_path(inside)[0]  # its key may gain or lose a last slash
    if "@" in bucket or re.match(r"[A-Z0-9]{16,}:", bucket):
        raise ConfigError("An S3 address holds credentials. Move them to the environment or to storage_options.")
    key, _, version_id = inside[len(bucket) + 1 :].partition(VERSION_MARK)
    return _Address(bucket, key, version_id or None)


def _object(key: str, version_id: str | None) -> dict[str, str]:
    return {"Key": key} | ({"VersionId": version_id} if version_id else {})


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
        cause = first_line(error)
        raise ConfigError(f"S3 cannot be set up: {cause}. Check storage_options against s3fs's.") from None
    return filesystem


class S3Store(Store):
    def __init__(self, options: SourceOptions) -> None:
        super().__init__(options)
        connect = partial(_connect, options.storage_options, options.timeout)
        self._filesystem = shared_client(connect, options, ("AWS_",))

    @property
    def _pins_versions(self) -> bool:
        """As in s3fs, a file is then read as it was listed, whatever is uploaded later."""
        return bool(self.options.storage_options.get("version_aware"))

    def show(self, path: str) -> str:
        return path.partition(VERSION_MARK)[0]

    def stat(self, path: str) -> Entry | None:
        _, key, version_id = _address(path)
        if not key:
            return None
        try:
            reply = retrying(lambda: self._head(path, _object(key, version_id)), path, self.options)
        except MissingError:
            return None
        return Entry(path, reply["ContentLength"], self._version_of(reply))

    def _head(self, path: str, request: dict[str, str]) -> Any:
        try:
            return self._call("head_object", path, **request)
        except _UnexplainedError:
            self._call("get_object", path, **request, Range="bytes=0-0")  # whose refusal has a body with the cause
            raise

    def _version_of(self, described: dict[str, Any]) -> str:
        pinned = self._pins_versions and described.get("VersionId")
        return str(described.get("ETag", "")).strip('"') + (f"{VERSION_MARK}{pinned}" if pinned else "")

    def walk(self, prefix: str, depth: int | None) -> Iterator[Entry]:
        bucket, key, _ = _address(prefix)
        root = prefix.removesuffix(key)
        if bucket.endswith(_EXPRESS_SUFFIXES):  # these list only whole folders
            key = key[: key.rfind("/") + 1]
        request = {"Prefix": key} | ({"Delimiter": "/"} if depth == 1 else {})
        method, files, markers = _LISTING_OF_VERSIONS if self._pins_versions else _LISTING
        while True:
            page = retrying(lambda: self._call(method, prefix, **request), prefix, self.options)
            for file in page.get(files, ()):
                if not file["Key"].endswith("/") and file.get("IsLatest", True):
                    yield Entry(root + file["Key"], file["Size"], self._version_of(file))
            if not page["IsTruncated"]:
                return
            request.update({marker: page[f"Next{marker}"] for marker in markers})

    def fetch(self, file: Entry, start: int, stop: int) -> Iterator[bytes]:
        _, key, named_version = _address(file.path)
        listed_etag, _, listed_version = file.version.partition(VERSION_MARK)
        request = _object(key, named_version or listed_version)
        try:
            reply = self._call("get_object", file.path, **request, Range=f"bytes={start}-{stop - 1}")
        except ConfigError as error:  # it could be set up for the listing, so a profile has gone since
            raise LapsedError(str(error)) from None
        served = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.get("ContentRange", f"bytes 0-0/{file.size}"))
        etag = reply.get("ETag", "").strip('"')
        if served is None or int(served[1]) != start:
            raise StorageError(f"{file.path}: the server did not send the range asked for. Check the endpoint.")
        if int(served[2]) != file.size or (etag and listed_etag and etag != listed_etag):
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
        reply = sync(filesystem.loop, _send, filesystem, method, _address(path).bucket, request)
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
        raise StorageError(f"{path}: {first_line(error)}. Check the bucket's name and the options.") from None
    if method.startswith("list_") and "IsTruncated" not in reply:
        raise TransientError("the listing was cut short")
    return reply


def _expired(path: str, sign: str) -> LapsedError:
    return LapsedError(f"{path}: access denied, as the credentials have expired or are void ({sign}). Renew them.")


def _refusal(error: Any, method: str, path: str) -> Exception:
    metadata, code = error.response["ResponseMetadata"], error.response.get("Error", {}).get("Code") or ""
    status = 503 if code in _PASSING_CODES else metadata["HTTPStatusCode"]
    if code in _STALE_CREDENTIALS or (error.operation_name.startswith("AssumeRole") and status < 500):
        return _expired(path, code)
    if (method, status) == ("head_object", 400):
        return _UnexplainedError(f"{path}: access denied (HTTP 400). {_ACCESS_REMEDY}")
    if code == "InvalidObjectState":
        return StorageError(f"{path} is archived in Glacier. Restore it (aws s3api restore-object), or leave it out.")
    said = error.response.get("Error", {}).get("Message") or ""
    if status == 400 and re.search("Server Side Encryption|customer", said, re.IGNORECASE):
        return StorageError(
            f"{path}: the key for its encryption (SSE-C) is missing or does not fit ({said.rstrip('.')}). Set "
            "storage_options: {s3_additional_kwargs: {SSECustomerAlgorithm: AES256, SSECustomerKey: ...}}."
        )
    if status == 403 and "kms:" in said:
        return DeniedError(f"{path}: access to the KMS key that encrypts it is denied. Allow kms:Decrypt on that key.")
    return failure_for(status, metadata.get("HTTPHeaders", {}), path, _ACCESS_REMEDY, "" if code.isdigit() else code)


def _standing_parameters(filesystem: Any, client: Any, method: str) -> dict[str, Any]:
    """As in s3fs, each request gets those of `s3_additional_kwargs` and `requester_pays` that it takes."""
    parameters = filesystem.s3_additional_kwargs | filesystem.req_kw
    taken = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape.members
    return {name: value for name, value in parameters.items() if name in taken and value is not None}


async def _send(filesystem: Any, method: str, bucket: str, request: dict[str, str]) -> Any:
    client = await filesystem.get_s3(bucket)
    reply = await getattr(client, method)(**_standing_parameters(filesystem, client, method) | request, Bucket=bucket)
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
