import pytest
import trustme

from hostengine.export import ExportError, web

TLS = "tls_server_config:\n  cert_file: both.pem\n  key_file: both.pem\n"


@pytest.fixture
def load(tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    trustme.CA().private_key_pem.write_to_path(tmp_path / "other.pem")

    def read(text, encoding="utf-8"):
        (tmp_path / "web.yml").write_bytes(text.encode(encoding))
        return web.load(tmp_path / "web.yml")

    return read


def test_a_file_from_windows_reads_the_same_and_an_empty_one_asks_for_nothing(load):
    assert load(TLS).tls
    assert load(f"# Ours.\n{TLS}".replace("\n", "\r\n"), "utf-8-sig") == load(TLS)
    assert load("") == load("basic_auth_users:\n") == web.WebConfig()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("basic_auth_user:\n  a: b", "'basic_auth_user' is not supported"),
        ("basic_auth_users:\n  a: plain", "bcrypt hash"),
        ("basic_auth_users:\n\ta: b", "line 2: this is not YAML"),
        (TLS + "  client_allowed_sans: [a]", "'client_allowed_sans' is not supported"),
        (TLS + "  client_auth_type: RequireAnyClientCert", "must be one of"),
        (TLS + "  client_ca_file: both.pem", "go together"),
        (TLS + "  min_version: TLS10", "TLS12, TLS13"),
        (TLS.replace("key_file: both", "key_file: other"), "their own key"),
        (TLS.replace("key_file: both", "key_file: absent"), "absent.pem: No such file"),
        ('http_server_config:\n  headers: {A: "b\\r\\nC: d"}', "header 'A'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, text, words):
    with pytest.raises(ExportError, match=words):
        load(text)


@pytest.mark.parametrize("left", ["", "tls_server_config:\n", TLS, TLS + "basic_auth_users:\n"])
def test_a_reload_never_takes_a_guard_away(load, tmp_path, left):
    known = load(f"{TLS}basic_auth_users:\n  a: $2y$10${'a' * 53}\n")
    (tmp_path / "web.yml").write_text(left)
    with pytest.raises(ExportError, match=r"no longer asks for .*passwords"):
        web.load(tmp_path / "web.yml", known)
