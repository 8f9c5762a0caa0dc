import pytest
import sentencepiece

from streamdata.trm import TRMTokenizer
from tests.trm.oracle import MODEL


@pytest.fixture
def tokenizer():
    return TRMTokenizer(MODEL)


@pytest.fixture(scope="session")
def reference():
    return sentencepiece.SentencePieceProcessor(model_file=str(MODEL))
