"""What only S3 has: paged listings, policies and credentials."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import streamdata as sd
from tests.helpers.data import write_jsonl, write_shards
from tests.helpers.proxy import Proxy, Reply, s3_error
from tests.helpers.web import unused_url


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy


def through(proxy, url, storage_options=None, **options):
    return sd.source(url, storage_options={"endpoint_url": proxy.url, **(storage_options or {})}, **options)


def test_files_folders_patterns_and_odd_names(s3, proxy, tmp_path):
    names = ["a/x y+z.jsonl", "a/강물%20#.jsonl", "a/deep/[1].jsonl", "ab/x.jsonl"]
    for name in names:
        write_jsonl(tmp_path / name, [{"text": name}])
    (tmp_path / "a/empty.jsonl").touch()
    url = s3.upload(tmp_path)
    s3.client.put_object(Bucket=url[5:], Key="a/marker/", Body=b"")
    below_a = sorted(names[:3])
    for path, expected in [
        ("", sorted(names)),
        ("/a", below_a),
        ("/a/", below_a),
        ("/a/*.jsonl", names[:2]),
        ("/a/**/*.jsonl", below_a),
        ("/a?/x.jsonl", names[3:]),
        *((f"/{name}", [name]) for name in names),
    ]:
        assert [record["text"] for record in through(proxy, url + path)] == expected, path


def test_more_than_a_thousand_keys_with_a_page_that_breaks(s3, proxy):
    bucket, filled = s3.bucket(), (0, 999, 1000, 1004)

    def put(n):
        s3.client.put_object(Bucket=bucket, Key=f"{n:04}.{'jsonl' if n in filled else 'log'}", Body=b'{"n": %d}' % n)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(1005)))
    for fault in ("cut", Reply(503), Reply(200)):
        proxy.script(fault, 1, lambda request: "continuation-token" in request.path)
    assert list(through(proxy, f"s3://{bucket}/*.jsonl")) == [{"n": n} for n in filled]
    assert ["continuation-token" in request.path for request in proxy.log if request.lists] == [False] + [True] * 4


def test_an_anonymous_bucket(s3, proxy, tmp_path, monkeypatch):
    records = write_shards(tmp_path, 10, files=2)
    url = s3.upload(tmp_path)
    anyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    anyone["Resource"] = [f"arn:aws:s3:::{url[5:]}", f"arn:aws:s3:::{url[5:]}/*"]
    s3.client.put_bucket_policy(Bucket=url[5:], Policy=json.dumps({"Version": "2012-10-17", "Statement": [anyone]}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(sd.StorageError, match=r"no credentials were found.*anon: true"):
        through(proxy, url)
    assert list(through(proxy, url, {"anon": True})) == records
    assert not any("authorization" in request.headers for request in proxy.log)


def test_wrong_credentials_are_named(s3, proxy, tmp_path):
    if s3.kind == "moto":
        pytest.skip("moto checks no signatures")
    write_shards(tmp_path, 10)
    url = s3.upload(tmp_path)
    with pytest.raises(sd.StorageError, match=r"access denied \(HTTP 403, SignatureDoesNotMatch\)") as caught:
        through(proxy, url, {"key": os.environ["AWS_ACCESS_KEY_ID"], "secret": "a-wrong-secret"})
    assert "a-wrong-secret" not in str(caught.value)


def test_the_endpoint_may_come_from_the_environment_or_client_kwargs(s3, proxy, tmp_path, monkeypatch):
    records = write_shards(tmp_path, 10)
    url = s3.upload(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    assert list(sd.source(url, storage_options={"client_kwargs": s3.options})) == records
    assert not proxy.log
    assert list(sd.source(url)) == records
    assert proxy.log


@pytest.mark.parametrize(
    ("refusal", "late"),
    [(s3_error(403, "AccessDenied"), 0), (s3_error(403, "InvalidAccessKeyId"), 3), (s3_error(400, "ExpiredToken"), 3)],
)
def test_credentials_rotate_in_the_middle_of_a_file(s3, proxy, refusal, late, tmp_path, monkeypatch):
    write_shards(tmp_path / "data", 3000)
    url, file = s3.upload(tmp_path / "data"), tmp_path / "credentials"
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    source = through(proxy, url)

    def revoked(request):
        """Past the file's head the first key is refused. The second is let through, to a reply of our own."""
        if not request.start or f"Credential={key}/" not in request.headers["authorization"]:
            return False
        if len(proxy.faults) == late:
            file.write_text("[default]\naws_access_key_id=second-key\naws_secret_access_key=second-secret\n")
        return True

    data = (tmp_path / "data/part-000.jsonl").read_bytes()
    rest = Reply(206, {"Content-Range": f"bytes 16384-{len(data) - 1}/{len(data)}"}, data[16384:])
    proxy.script(refusal, when=revoked)
    proxy.script(rest, when=lambda request: "Credential=second-key/" in request.headers["authorization"])
    shuffled = source.shuffle()  # which reads the head apart from the rest
    assert list(shuffled) == list(sd.source(tmp_path / "data").shuffle())
    assert proxy.faults[: late + 1] == [refusal] * (late + 1) and proxy.faults[-1] == rest


@pytest.mark.parametrize("lapse", ["expired", "no file", "no profile", "half a file"])
def test_credentials_that_lapse_for_a_while_are_waited_for(s3, proxy, lapse, tmp_path, monkeypatch):
    records = write_shards(tmp_path / "data", 10)
    url, file, issued = s3.upload(tmp_path / "data"), tmp_path / "credentials", tmp_path / "issued.json"
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    profile = "training" if lapse == "no profile" else "default"

    def issue(seconds):
        """Credentials this near their end are asked for again at each request."""
        until = (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
        issued.write_text(
            json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": until})
        )
        file.write_text(f"[{profile}]\ncredential_process=cat {issued}\n")

    issue(300)
    options = {"profile": profile} if lapse == "no profile" else {}
    hasty, patient = (through(proxy, url, options, patience=patience) for patience in (0.1, 60))
    issue(-300)
    if lapse == "half a file":
        file.write_text("[defau")
    elif lapse != "expired":
        file.unlink()
    with pytest.raises(sd.StorageError, match=r"part-000.jsonl: gave up .*(credentials|profile).*patience"):
        list(hasty)
    with pytest.raises(sd.StreamDataError, match=r"credentials|profile") as caught:
        through(proxy, url, options)
    assert "gave up" not in str(caught.value)  # at the start there is nothing to wait for
    renewal = threading.Timer(0.3, issue, [300])
    renewal.start()
    assert list(patient) == records
    renewal.join()


def test_sources_with_the_same_settings_share_their_connections(s3, proxy, tmp_path):
    records = write_shards(tmp_path, 6, files=6)
    url = s3.upload(tmp_path)
    sources = [through(proxy, f"{url}/part-00{number}.jsonl") for number in range(6)]
    assert [record for source in sources for record in source] == records
    assert len({request.port for request in proxy.log}) == 1


def test_credentials_that_expired_before_the_start_are_named_at_once(proxy):
    proxy.script(Reply(400), when=lambda request: request.method == "HEAD")
    proxy.script(s3_error(400, "ExpiredToken"))
    with pytest.raises(sd.StorageError, match="the credentials have expired"):
        through(proxy, "s3://bucket/part.jsonl")


def test_mistakes_are_named(s3, proxy):
    bucket = s3.bucket()
    for url, options, message in [
        ("s3://no-such-bucket/*.jsonl", {}, r"no-such-bucket.*not found \(HTTP 404, NoSuchBucket\)"),
        (f"s3://{bucket}/a.jsonl", {}, r"a\.jsonl: not found"),
        (f"s3://{bucket}/*.jsonl", {}, "no file matches"),
        ("s3://not a name/a.jsonl", {}, "bucket's name"),
        (f"s3://{bucket}", {"acess_key": "hidden-value"}, "acess_key.*storage_options"),
        (f"s3://user:hidden-value@{bucket}/a.jsonl", {}, "holds credentials"),
    ]:
        with pytest.raises(sd.StreamDataError, match=message) as caught:
            through(proxy, url, options)
        assert "hidden-value" not in str(caught.value)


def test_an_endpoint_that_nobody_listens_on():
    with unused_url() as endpoint, pytest.raises(sd.StorageError, match=rf"a.jsonl: gave up.*{endpoint}.*endpoint"):
        sd.source("s3://bucket/a.jsonl", storage_options={"endpoint_url": endpoint}, patience=0.2)
