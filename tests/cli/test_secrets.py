"""Wherever a secret is given, and whatever goes wrong, it is not printed."""

import logging
import os
import pickle
import traceback

import pytest

import streamdata as sd
from tests.helpers.proxy import Proxy, Reply
from tests.helpers.web import FileServer
from tests.sources.reading import put, refusal

SECRET = "s3cr3tW0rd"
CONFIG = (
    "sources: {web: {path: a.txt}}\ntransforms: [tokenize: bytes, pack: 4]\ntraining: {epochs: 1, global_batch_size: 1}"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    put(tmp_path / "a.txt", "The mill is quiet tonight.")
    put(tmp_path / "run.yaml", CONFIG)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[403, 404])
def links(request, tmp_path):
    """A signed link and one with a password, to a server that refuses both."""
    with FileServer(tmp_path) as files, Proxy(files.url) as proxy:
        proxy.script(Reply(request.param))
        yield [
            f"{proxy.url}/kept.yaml?Expires=9&Signature={SECRET}",
            proxy.url.replace("//", f"//ann:{SECRET}@") + "/k",
        ]


@pytest.mark.parametrize(
    "command",
    [
        "check LINK",
        "preview LINK",
        "check run.yaml LINK",
        "check run.yaml --set training.continue_from=LINK",
        "check run.yaml --set transforms.tokenize=LINK",
        "rehearse run.yaml --bookmarks LINK",
        "verify run.yaml --state LINK",
        "verify run.yaml --ledger LINK",
        "overlap run.yaml LINK",
    ],
)
def test_no_command_prints_a_links_secret(command, links, cli):
    for link in links:
        output = cli(*command.replace("LINK", link).split(), code=2)
        assert "127.0.0.1" in output and SECRET not in output


def test_no_traceback_or_repr_holds_a_links_secret(links):
    rows = sd.source("a.txt").tokenize("bytes").pack(4)
    for link in links:
        marked = rows.epochs(1, global_batch_size=1, bookmarks=link)
        assert SECRET not in repr(marked)
        for call in (rows.continue_from, sd.from_config, sd.source("a.txt").tokenize, lambda _, it=marked: list(it)):
            with pytest.raises(sd.StreamDataError) as caught:
                call(link)
            assert SECRET not in repr(caught.value) + "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "arguments",
    [
        *(["export", "run.yaml", "out", "--storage-option", f"{start}{SECRET}"] for start in ("secret:", "key ", "")),
        ["export", "run.yaml", "out", "--storage-option", f"secret:{SECRET}=="],
        ["check", "run.yaml", "--set", f"sources.web.storage_options.key:{SECRET}="],
        ["check", "run.yaml", "--set", f"sources.web.token: {SECRET}"],
    ],
)
def test_a_forgotten_equals_sign(arguments, cli):
    output = cli(*arguments, code=2)
    assert "KEY=VALUE" in output and SECRET not in output


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (f"storage_options: {{secret: *{SECRET} }}", "in quotes"),
        (f"storage_options: {{secret: !{SECRET} }}", "in quotes"),
        (f"storage_options: {{secret: !{SECRET}!x }}", "in quotes"),
        (f"storage_options: {{key:{SECRET}}}", "a space after the colon"),
        (f"storage_options: {{headers: 'Authorization: {SECRET}'}}", "headers should map names to values"),
        (f"token:{SECRET}", "unknown key"),
    ],
)
def test_a_secret_that_yaml_misreads(written, cause, tmp_path, cli):
    output = cli("check", put(tmp_path / "run.yaml", f"sources: {{web: {{path: a.txt, {written}}}}}"), code=2)
    assert "line 1" in output and cause in output and SECRET not in output


def test_every_error_and_log_line_loses_the_secrets_that_a_source_was_given(caplog):
    sd.source("a.txt", storage_options={"client_kwargs": {"aws_secret_access_key": "quoted-by-a-library"}})
    secrets = f"quoted-by-a-library, {os.environ['AWS_SECRET_ACCESS_KEY']} and az://box/a?sig={SECRET}: no"
    logging.getLogger("streamdata").warning("got %s", secrets)
    assert caplog.messages == ["got ***, *** and az://box/a: no"]
    assert str(sd.DataError(secrets)) == "***, *** and az://box/a: no"
    with pytest.raises(sd.ConfigError) as caught:
        sd.source("a.txt", format=secrets)
    assert SECRET not in repr(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_other_text_stays_as_it_is():
    text = "hf://datasets/a/b@v1 has no (?=x) or part-?.jsonl, nor s3://b/k?versionId=7. Did you mean 'token: x'?"
    assert str(sd.ConfigError(text)) == text
    assert "headers should map names" in refusal("a.txt", storage_options={"headers": "X-Key: 1"})
