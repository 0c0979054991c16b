"""Reads of every kind. Any may be refused, none may fail, and the ids in them must hold."""

from contextlib import closing, suppress

from dcgmi_py import Refused
from tests.chaos.rig import SLOTS
from tests.harness import POWER, TEMP

JOB = "throughout"


def first_round(client, gpu):
    with closing(client.stream_samples([TEMP, POWER], interval_s=0.1)) as rounds:
        return next(rounds)


READS = (
    lambda client, gpu: client.node(),
    lambda client, gpu: client.slots(),
    lambda client, gpu: client.health(),
    lambda client, gpu: client.incidents(),
    lambda client, gpu: client.policy(),
    lambda client, gpu: client.job(JOB),
    lambda client, gpu: client.holders(),
    lambda client, gpu: client.selection(2),
    lambda client, gpu: client.samples(gpu, TEMP),
    lambda client, gpu: client.readings(gpu, [TEMP, POWER]),
    lambda client, gpu: client.topology(gpu),
    lambda client, gpu: client.config(gpu),
    first_round,
)


class Reader:
    def __init__(self, rig, random):
        self._rig, self._random = rig, random

    def step(self):
        rig = self._rig
        with suppress(Refused), rig.asking() as life:
            life.check_ids((gpu["id"], gpu["uuid"]) for gpu in rig.client.gpus())
            rig.count("reads", 2)
            self._random.choice(READS)(rig.client, self._random.choice(SLOTS))
