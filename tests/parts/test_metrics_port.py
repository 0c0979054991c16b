import asyncio
import base64
import gzip
import zlib
from types import SimpleNamespace
from unittest.mock import patch

import bcrypt
import pytest
from prometheus_client import PROCESS_COLLECTOR
from prometheus_client.exposition import gzip_accepted
from prometheus_client.parser import text_string_to_metric_families

from hostengine.export import process, text
from hostengine.export.app import Exporter
from hostengine.export.web_config import WebConfig


def test_a_page_is_compressed_once_however_often_it_is_scraped():
    pages = [b"first 1\n"] * 3 + [b"second 2\n"] * 3
    exporter = Exporter(None, SimpleNamespace(text=iter(pages).__next__), WebConfig())
    scope = {"method": "GET", "path": "/metrics", "headers": [(b"accept-encoding", b"gzip")]}
    sent = []

    async def send(message):
        sent.append(message)

    with patch("zlib.compress", wraps=zlib.compress) as compress:
        for _ in pages:
            asyncio.run(exporter(scope, None, send))
    assert [gzip.decompress(message["body"]) for message in sent[1::2]] == pages
    assert compress.call_count == 2


def scrape(**headers):
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return {"method": "GET", "path": "/metrics", "headers": pairs, "client": ("127.0.0.1", 1)}


@pytest.mark.parametrize("offer", ["gzip", "br, GZip ; q=0.5", "gzip;q=0", "gzip;q=0.000", "gzip;q=x", "xgzip", "*"])
def test_gzip_is_chosen_as_by_prometheus_client(offer):
    exporter = Exporter(None, SimpleNamespace(text=lambda: b"page"), WebConfig())
    _, _, body = exporter.answer_at_once(scrape(accept_encoding=offer))
    assert (body != b"page") == gzip_accepted(offer)


def test_only_a_login_that_was_found_good_is_answered_at_once():
    users = (("a", bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode()),)
    exporter = Exporter(None, SimpleNamespace(text=lambda: b"page"), WebConfig(users=users))
    right, wrong = (scrape(authorization=f"Basic {base64.b64encode(each).decode()}") for each in (b"a:right", b"a:no"))
    sent = []

    async def send(message):
        sent.append(message)

    assert exporter.answer_at_once(right) is None
    for scope in (right, wrong):
        asyncio.run(exporter(scope, None, send))
    assert [message["status"] for message in sent[::2]] == [200, 401]
    assert exporter.answer_at_once(right) == (200, sent[0]["headers"], sent[1]["body"])
    assert exporter.answer_at_once(wrong) is exporter.answer_at_once(scrape()) is None


def test_the_process_series_are_those_of_prometheus_client():
    ours = list(text_string_to_metric_families(process.render()))
    for own, other in zip(ours, PROCESS_COLLECTOR.collect(), strict=True):
        assert (own.name, own.type, own.documentation) == (other.name, other.type, other.documentation)
        assert own.samples[0].value == pytest.approx(other.samples[0].value, rel=0.05, abs=3)


def test_remembered_labels_are_those_that_would_be_written_anew():
    rows = [(value, 0) for value in (1, True, 1.0, "1", None, 'a"')] * 2
    for names in (("a",), ("b",)):
        assert list(text.labelled(names, rows)) == [(text.labels([(*names, value)]), 0) for value, _ in rows]
