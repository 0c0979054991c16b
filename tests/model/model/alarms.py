"""What docs/policy.md and docs/health.md promise of a GPU that is too hot, or raises an XID."""

from tests.model.model.gpus import TEMP

LIMIT_C = 80
CLEAR_AFTER_S, XID_QUIET_S = 5, 60
DEFAULT_WATCH_S = 5
NOTICE_S = 3  # For a reading, and the review that follows it.


class Alarms:
    """An episode is its group, its GPU's UUID, and its XID or None for the temperature."""

    def __init__(self, model):
        self._model = model
        self.episodes = {}  # Each with the stay that it began in.
        self._overheated = set()

    def name(self, gpu):
        """A card that cannot be opened is taken for the one that its slot held."""
        return gpu.uuid or self._model.remembered[gpu.slot] or gpu.slot

    def armed(self):
        """The GPU of each group, UUID and condition."""
        model = self._model
        return {
            (group, self.name(gpu), condition): gpu
            for group, conditions in model.policies.items()
            for gpu in model.members(group)
            for condition in conditions
        }

    def follow(self, episodes, events, now):
        """Each episode begins and ends once, with its event and for a reason."""
        begun = {episode for episode, _ in episodes.items() - self.episodes.items()}
        ended = dict(self.episodes.items() - episodes.items())
        assert (events.count("policy_violation"), events.count("policy_cleared")) == (len(begun), len(ended))
        self.episodes = episodes
        if not episodes and not ended:
            return
        model, armed = self._model, self.armed()
        for group, uuid, xid in ended | episodes:
            gpu = armed.get((group, uuid, "xid" if xid else "max_temperature_c"))
            if (group, uuid, xid) in begun:
                assert gpu, "a policy fires for a GPU that it does not cover"
                is_violated = (gpu.stay, xid) in model.xids if xid else (model.value(gpu, TEMP, now) or 0) > LIMIT_C
                assert is_violated, "a policy fires without a cause"
            elif (group, uuid, xid) in ended:
                is_rebound = gpu and not ended[group, uuid, xid].endswith(f"/{gpu.stay}")
                assert not gpu or is_rebound or self._is_over(gpu, xid, now), (
                    "an episode ends while it is violated, or unknown"
                )
            elif not gpu:
                assert self._is_awaited(uuid), "an episode outlasts its GPU or its policy"

    def _is_awaited(self, uuid):
        """After a restart, an episode stays open until it is clear what has become of its GPU."""
        model = self._model
        may_be_there = not model.is_settled or any(self.name(gpu) == uuid for gpu in model.attached)
        return may_be_there and not model.is_driver_detached and all(gpu.uuid != uuid for gpu in model.gpus.values())

    def _is_over(self, gpu, xid, now):
        if xid:
            return gpu.state == "ok" and now - self._model.xids.get((gpu.stay, xid), 0) >= XID_QUIET_S
        return (self._model.value(gpu, TEMP, now) or LIMIT_C + 1) <= LIMIT_C

    def lapses(self, overheated, now):
        """Given the ids of the GPUs that health calls overheated."""
        model, armed = self._model, self.armed()
        for (group, uuid, condition), gpu in armed.items():
            is_hot = (model.value(gpu, TEMP, now) or 0) > LIMIT_C
            if condition != "xid" and is_hot and (group, uuid, None) not in self.episodes:
                yield NOTICE_S, "a policy does not fire", group, gpu.id
        for group, uuid, xid in self.episodes:
            gpu = armed.get((group, uuid, "xid" if xid else "max_temperature_c"))
            if gpu and xid and gpu.state == "ok":
                raised_at = model.xids.get((gpu.stay, xid))
                yield NOTICE_S + XID_QUIET_S, "an XID's episode does not end", group, gpu.id, xid, raised_at
            elif gpu and self._is_over(gpu, xid, now):
                yield NOTICE_S + CLEAR_AFTER_S, "an episode does not end", group, gpu.id

        thermal = [group for group, systems in model.health.items() if "thermal" in systems]
        watched = {gpu.id: gpu for group in thermal for gpu in model.members(group)}
        slow = {gpu.id: gpu for gpu in model.attached if model.is_all_watched and gpu.id not in watched}
        watched |= slow
        overheated = overheated & model.gpus.keys()  # The rest are from before a restart, and yet to be tried.
        assert overheated <= watched.keys(), "a GPU that is detached or not watched has an incident"
        for gpu in watched.values():
            last, was_raised = model.last(gpu, TEMP), (gpu.stay, gpu.id) in self._overheated
            if last and now - last.time <= 1 and gpu.state == "ok" and (last.value > LIMIT_C) != (gpu.id in overheated):
                limit_s = NOTICE_S + DEFAULT_WATCH_S * (gpu.id in slow)
                yield limit_s, "health is wrong about the heat", gpu.id, last.value
            readings = model.cache.get((gpu.stay, TEMP), [])[-2:]
            if was_raised and readings and all(reading.value > LIMIT_C for reading in readings):
                assert gpu.id in overheated, "an incident clears with no reading to say so"
        self._overheated = {(watched[number].stay, number) for number in overheated}
