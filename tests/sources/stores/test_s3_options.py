"""Addresses and options that s3fs knows. What only AWS can answer is scripted."""

import pytest
import s3fs

import streamdata as sd
from tests.helpers.data import write_shards
from tests.helpers.proxy import Proxy, Reply, s3_error
from tests.helpers.web import Server, ranged
from tests.sources.reading import as_csv, read, records, refusal

GUARDS = {"x-amz-request-payer": "requester", "x-amz-expected-bucket-owner": "111122223333"}


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


def test_additional_keywords_go_with_every_request_that_takes_them_as_in_s3fs(s3, proxy, tmp_path):
    expected, url = write_shards(tmp_path, 4), s3.upload(tmp_path)
    keywords = {"RequestPayer": "requester", "ExpectedBucketOwner": "111122223333", "ACL": "private"}
    options = {"endpoint_url": proxy.url, "s3_additional_kwargs": keywords}
    s3fs.S3FileSystem(**options).cat_file(f"{url}/part-000.jsonl", start=0, end=9)
    assert read(url, storage_options=options) == read(f"{url}/part-000.jsonl", storage_options=options) == expected
    assert {(request.method, request.lists) for request in proxy.log} == {
        ("GET", True),
        ("GET", False),
        ("HEAD", False),
    }
    assert all(GUARDS.items() <= request.headers.items() for request in proxy.log)


def test_a_version_is_read_by_its_id_or_as_it_was_listed(s3):
    bucket, old, new = s3.bucket(), records(3), records(4, seed=1)
    s3.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in ("a.csv", "deleted.csv"):
        s3.client.put_object(Bucket=bucket, Key=key, Body=as_csv(new))
    s3.client.delete_object(Bucket=bucket, Key="deleted.csv")
    version = s3.client.put_object(Bucket=bucket, Key="a.csv", Body=as_csv(old))["VersionId"]
    url, aware = f"s3://{bucket}/a.csv", s3.options | {"version_aware": True}
    listed = [sd.source(path, storage_options=aware) for path in (url, f"s3://{bucket}")]
    s3.client.put_object(Bucket=bucket, Key="a.csv", Body=as_csv(new))
    assert read(f"{url}?versionId={version}", storage_options=s3.options) == old
    assert [list(source) for source in listed] == [old, old]
    assert read(url, storage_options=aware) == new
    absent = "00000000-0000-4000-8000-000000000000"
    assert "not found" in refusal(f"{url}?versionId={absent}", storage_options=s3.options)


class OneFile(Server):
    """Plays AWS as the client's proxy, so that the host names of access points need not exist."""

    def __init__(self):
        self.asked = []
        super().__init__()
        self.options = {"endpoint_url": "http://localhost", "config_kwargs": {"proxies": {"http": self.url}}}

    def answer(self, request):
        self.asked.append(request.path)
        if "?session" in request.path:
            keys = "<SessionToken>t</SessionToken><SecretAccessKey>s</SecretAccessKey><AccessKeyId>k</AccessKeyId>"
            until = "<Expiration>2999-01-01T00:00:00Z</Expiration>"
            return Reply(200, body=f"<Result><Credentials>{keys}{until}</Credentials></Result>".encode())
        if "list-type" in request.path:
            file = "<Contents><Key>web/part-0.txt</Key><Size>4</Size></Contents>"
            return Reply(200, body=f"<Result><IsTruncated>false</IsTruncated>{file}</Result>".encode())
        return ranged(b"weir", request, {}) if request.path.endswith("/web/part-0.txt") else Reply(404)


@pytest.mark.parametrize("below", ["", "/", "/web", "/web/part-*", "/web/part-0.txt"])
def test_an_access_point(below):
    with OneFile() as aws:
        url = f"s3://arn:aws:s3:us-east-1:111122223333:accesspoint/mills{below}"
        assert read(url, storage_options=aws.options) == [{"text": "weir"}]
        assert all(path.startswith("http://mills-111122223333.localhost/") for path in aws.asked)


def test_an_express_bucket_is_asked_only_for_whole_folders():
    with OneFile() as aws:
        assert read("s3://mills--use1-az4--x-s3/web/part-*", storage_options=aws.options) == [{"text": "weir"}]
        assert "no file matches" in refusal("s3://mills--use1-az4--x-s3/web/other-*", storage_options=aws.options)
        assert {path.split("prefix=")[1].split("&")[0] for path in aws.asked if "list-type" in path} == {"web%2F"}


def said(status, code, message):
    return Reply(status, body=f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


@pytest.mark.parametrize(
    ("head", "get", "cause"),
    [
        (None, s3_error(403, "InvalidObjectState"), "archived in Glacier. Restore it"),
        (Reply(400), said(400, "InvalidRequest", "It was stored using Server Side Encryption."), "SSECustomerKey"),
        (None, said(403, "AccessDenied", "This user may not perform kms:Decrypt."), "KMS key"),
    ],
)
def test_a_file_that_no_credentials_would_open_gets_its_cause(head, get, cause, s3, proxy, tmp_path):
    write_shards(tmp_path, 4)
    url = s3.upload(tmp_path)
    proxy.script(head, when=lambda request: request.method == "HEAD")
    proxy.script(get, when=lambda request: request.method == "GET" and not request.lists)
    for path in (url, f"{url}/part-000.jsonl"):
        message = refusal(path, storage_options={"endpoint_url": proxy.url})
        assert "part-000.jsonl" in message and cause in message and "credentials" not in message
