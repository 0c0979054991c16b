"""The counters file, the web configuration and Slurm's job files."""

import csv
import io
import re

import pytest
import trustme
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from hostengine.core.fields import PUBLIC_FIELDS
from hostengine.export import ExportError, access, counters, slurm, web
from tests.properties.inputs import YAML, blanks, near, outcome, printable, reshaped, saved, words

HASH = f"$2y$10${'a' * 53}"
COUNTERS = '# Ours.\nDCGM_FI_DEV_GPU_TEMP, gauge, "Heat,\nnow."\nDCGM_FI_DEV_SERIAL, label, Serial.\n155;counter\n'
AUTHORITY = trustme.CA()
BOTH = AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
WEB = {
    "tls_server_config": {
        "cert_file": "both.pem",
        "key_file": "both.pem",
        "client_ca": AUTHORITY.cert_pem.bytes().decode(),
        "client_auth_type": "RequireAndVerifyClientCert",
        "client_allowed_sans": ["prometheus"],
        "min_version": "TLS13",
        "cipher_suites": ["TLS_AES_256_GCM_SHA384"],
        "curve_preferences": ["X25519"],
    },
    "rate_limit": {"interval": "1s", "burst": 5},
    "basic_auth_users": {"a": HASH},
    "http_server_config": {"http2": False, "headers": {"X-Frame-Options": "deny"}},
}

metrics = st.sampled_from([field.metric for field in PUBLIC_FIELDS if field.is_numeric])
helps = printable.map(lambda text: " ".join(f"A{text}.".split()))
rows = st.dictionaries(metrics, st.tuples(st.sampled_from(["gauge", "counter"]), helps), min_size=1, max_size=4)


@given(rows=rows, separator=st.sampled_from(",;\t|"), data=st.data())
def test_counters_come_back_however_a_spreadsheet_saves_them(save, rows, separator, data):
    text, quoting = io.StringIO(), data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    head = data.draw(st.lists(st.sampled_from([["Field", "Type", "Help"], ["# Ours"], ["", "", ""]]), max_size=2))
    spare = [""] * data.draw(st.integers(0, 2))
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([*head, *([name, *rest, *spare] for name, rest in rows.items())])
    found = counters.load(save(data.draw(saved(text.getvalue()))))
    assert {row.name: (row.type, row.help) for row in found.metrics} == rows


@given(content=near(COUNTERS, using=['"', "DCGM_", "gauge", "label", "#"]) | st.binary())
def test_any_counters_file_can_be_exported_or_is_refused(save, content):
    if found := outcome(counters.load, save(content), ExportError):
        for row in found.metrics:
            assert re.fullmatch(r"\w+ (gauge|counter|untyped) [^\0\n]+", f"{row.name} {row.type} {row.help}")


@pytest.mark.parametrize(
    "text", ['DCGM_FI_DEV_SERIAL,gauge,"' + "a\n" * 500_000, "DCGM_FI_" + "BIND_" * 200_000], ids=len
)
def test_the_longest_counters_file_comes_to_an_end(save, text):
    with pytest.raises(ExportError, match="line 1"):
        counters.load(save(text))


@given(users=st.sets(printable, max_size=3), value=words, is_flow=st.booleans(), data=st.data())
def test_a_web_configuration_comes_back_however_it_is_saved(save, users, value, is_flow, data):
    document = {
        "basic_auth_users": dict.fromkeys(users, HASH),
        "http_server_config": {"headers": {"X-XSS-Protection": value}},
    }
    text = yaml.dump(document, default_flow_style=is_flow, allow_unicode=True)
    found = web.load(save(data.draw(saved(text))))
    assert (dict(found.users), found.headers) == (
        document["basic_auth_users"],
        ((b"X-XSS-Protection", value.encode()),),
    )


@given(text=reshaped(WEB).map(yaml.dump) | near(yaml.dump(WEB | {"tls_server_config": None}), using=YAML))
@example(text="[" * 5000)
@example(text=r'a: "\UFFFFFFFF"')
@example(text=rf'basic_auth_users: {{"\ud800": {HASH}}}')
@example(text='http_server_config: {headers: {"a: b": c}}')
def test_any_web_configuration_can_be_served_or_is_refused(save, text):
    save(BOTH, "both.pem")
    if found := outcome(web.load, save(text), ExportError):
        access.Logins(found.users)
        assert all(re.fullmatch(rb"[\w-]+", name) and b"\n" not in value for name, value in found.headers)


@given(remark=printable)
@example(remark="Főtanúsítvány")
def test_remarks_between_certificates_do_not_count(save, remark):
    save(BOTH, "both.pem")
    tls = WEB["tls_server_config"] | {"client_ca": f"# {remark}\n{WEB['tls_server_config']['client_ca']}"}
    assert len(web.load(save(yaml.dump({"tls_server_config": tls}))).tls.context().get_ca_certs()) == 1


@given(again=st.sampled_from(["", " {}", " null", f" {{b: {HASH}}}"]))
def test_a_section_that_is_given_again_takes_no_password_away(save, again):
    with pytest.raises(ExportError, match="twice"):
        web.load(save(f"basic_auth_users: {{a: {HASH}}}\nbasic_auth_users:{again}\n"))


def test_aliases_of_aliases_are_not_spelt_out(save):
    levels = ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(60))
    with pytest.raises(ExportError, match="over the limit of 100,000 values"):
        web.load(save(f"basic_auth_users: {{a: [&a0 x, {levels}]}}"))


@given(jobs=st.lists(words | st.integers(0).map(str), min_size=1, max_size=9), blank=blanks, data=st.data())
def test_jobs_come_back_however_their_file_is_saved(save, jobs, blank, data):
    path = save(data.draw(saved("".join(f"{blank}{job}{blank}\n{blank}\n" for job in jobs))), "0")
    assert [file.jobs for file in slurm.read_folder(path.parent)] == [tuple(dict.fromkeys(jobs))]


@given(content=st.binary() | near("17\n18\n", using=["\n".join(map(str, range(99)))]))
def test_any_job_file_gives_a_few_jobs_or_an_error(save, content):
    for file in slurm.read_folder(save(content, "0").parent):
        assert bool(file.error) != (0 < len(file.jobs) <= slurm.JOBS_PER_FILE)
        assert all(job and job == job.strip() and "\n" not in job for job in file.jobs)
