from dataclasses import dataclass


@dataclass
class Refused(Exception):
    code: str | int  # REST's, or DCGM's status.


def require(condition, code):
    if not condition:
        raise Refused(code)
