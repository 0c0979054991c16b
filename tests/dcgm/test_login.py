from tests.dcgm.client import CORE, DcgmClient


def test_the_api_port_tells_a_dcgm_client_its_version(engine):
    with DcgmClient(engine.address) as client:
        message = client.message(CORE, 10, "dcgm_core_msg_hostengine_version_v1", 1)
        assert client.ask(message) == 0
        assert message.version.rawBuildInfoString.startswith(b"version:4.")
