"""Users reserve GPUs, wait for them, and leave."""

from tests.model.machine import KILLED
from tests.model.model.callers import REMOTE, REST, STRANGERS, TOKEN_HOLDER, USERS, Caller
from tests.model.model.refusals import Refused
from tests.model.model.reservations import QUOTA_S, Reservation
from tests.model.rules import PICK, pick, rule

CALLERS = (*USERS * 4, *[TOKEN_HOLDER] * 4, *STRANGERS)
MOST = 6
UNKNOWN = 999_999


@rule(
    when=lambda m: len(m.reservations.all) < MOST,
    weight=4,
    caller=CALLERS,
    count=(1, 1, 1, 2, 2, 3, 5),
    named=(*[None] * 120, *PICK),
    is_shared=(False, False, True),
    hold_s=(None, None, None, 2, 6, QUOTA_S + 1),
    wait_s=(None, 4, 600, 600),
)
def reserve(m, caller, count, named, is_shared, hold_s, wait_s):
    reservations, known = m.reservations, [gpu.uuid for gpu in m.model.gpus.values() if gpu.uuid]
    uuids = [pick(known, named)] if named is not None and known else []
    pid = next(m.numbers) if wait_s or not hold_s else None
    asked = Reservation(caller, len(uuids) or count, frozenset(uuids), is_shared, hold_s, wait_s, pid)
    asked.deadline = wait_s and m.rig.now + wait_s
    new = {
        "shared": is_shared,
        "hold_s": hold_s,
        "wait_s": wait_s,
        **({"entities": uuids} if uuids else {"count": count}),
    }
    if pid:
        reservations.alive.add(pid)
        new["process"] = {"pid": pid, "started": 1, "key": "0" * 32}
    _check_answer(m, asked, m.rig.client(caller).ask("POST", "/reservations", new))


def _check_answer(m, asked, request):
    reservations, asked_at = m.reservations, m.rig.now
    refusal = m.expect(reservations.admit, asked)
    answer = m.answer(request)
    is_recorded, reservations.asked = any(each is asked for each in reservations.all.values()), None
    if answer is KILLED:
        return
    if refusal:
        assert answer == refusal
    elif isinstance(answer, Refused):
        assert not is_recorded
        if m.rig.now == asked_at:  # Else a GPU has not answered, and much may have changed meanwhile.
            assert answer == Refused("too_few_gpus")
            assert reservations.may_be_refused(asked, m.referee.sound_gpus()), "free GPUs are refused"
    else:
        assert is_recorded or m.rig.now > asked_at
        assert set(answer["uuids"]) <= asked.uuids


@rule(lambda m: [*m.reservations.all, *m.reservations.all, UNKNOWN], caller=CALLERS)
def end_reservation(m, number, caller):
    m.request(caller, "end", number, of=m.reservations)
    assert m.reservations.ending not in m.reservations.all


@rule(lambda m: [each.pid for each in m.reservations.all.values() if each.pid in m.reservations.alive], weight=2)
def end_command(m, pid):
    m.reservations.alive.remove(pid)


@rule(when=lambda m: m.reservations.all, weight=0.5)
def look_at_reservations(m):
    """A stranger sees each one's GPUs and its place, and no names."""
    client = m.rig.client(Caller(REST, REMOTE))
    m.read(client.ask("GET", "/reservations"))  # This drops those that are over, and the queue may then move up.
    shown = m.read(client.ask("GET", "/reservations"))
    places = {number: place for place, number in enumerate(m.reservations.waiting, 1)}
    assert [(each["id"], set(each["uuids"]), each["place"], each["uid"]) for each in shown] == [
        (number, each.uuids, places.get(number), None) for number, each in m.reservations.all.items()
    ]
