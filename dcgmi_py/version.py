__version__ = "0.1.0"


def dcgm_version(program: str) -> str:
    """Under DCGM's names, the first line has the release that they follow, since scripts demand one."""
    return f"{program}  version: 4.6.0\nThis is hostengine {__version__} in DCGM's place."
