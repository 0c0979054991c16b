"""Decoding what people save, and escaping what Prometheus reads."""

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from dcgmi_py.text import decode
from hostengine.export.text import family, labels
from tests.properties.inputs import pieces, printable, saved, words

hostile = st.lists(pieces("\\", '"', "\n", "\\n", "}", '",a="', "#"), max_size=5).map("".join)


@given(st.lists(printable | st.just("")), st.data())
def test_text_reads_the_same_however_it_is_saved(lines, data):
    text = "\n".join(["#", *lines])
    assert decode(data.draw(saved(text))) == text


@given(st.lists(st.sampled_from("abc°µé€")).map(" ".join))  # Side by side, some would also be UTF-8.
def test_text_from_an_old_windows_reads_the_same(text):
    assert decode(text.encode("cp1252")) == text


@given(st.binary() | st.lists(st.sampled_from([b"\xff\xfe", b"\0", b"\r", b"\0\xd8", b"a"])).map(b"".join))
def test_any_bytes_give_text_that_can_be_served(data):
    text = decode(data)
    assert ("\r" in text, text.encode().decode()) == (False, text)


@given(st.dictionaries(words.map("l{}".format), hostile.filter(lambda text: "\udcff" not in text), max_size=3), hostile)
def test_labels_and_help_come_back_through_prometheuss_parser(pairs, help):
    (parsed,) = text_string_to_metric_families(family("metric", "gauge", f"<{help}>", [(labels(pairs.items()), 1)]))
    expected = {name: value.replace("\0", "\ufffd").replace("\r", "\ufffd") for name, value in pairs.items()}
    assert [(sample.labels, sample.value) for sample in parsed.samples] == [(expected, 1)]
    assert parsed.documentation == f"<{help}>"
