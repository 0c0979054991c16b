"""One method for each route of the REST API."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from urllib.parse import quote

from dcgmi_py.errors import Refused
from dcgmi_py.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from dcgmi_py.types import Driver, Event, Field, FieldGroup, Gpu, Group, Node, Round, Sample, Slot, Watch

ATTACH_EXTRA_S = 120  # The engine gives a slow driver this long at most.
DETACH_EXTRA_S = 10


class Client:
    """Talks to the engine at `host`, which is HOST[:PORT], or https://HOST[:PORT] for TLS.

    Only changes need a token. Without one, a local engine's is read from its default state folder.
    A GPU goes by id, UUID, bus id, "index:N" or "minor:N", and a field by its id or any of its names.
    """

    def __init__(
        self, host: str = "localhost", *, token: str | None = None, ca_file: str | None = None, timeout_s: float = 15
    ) -> None:
        self._http = Transport(host, token, ca_file, timeout_s)

    @property
    def simulated(self) -> bool | None:
        """Whether the engine's GPUs are simulated. None until it has answered something."""
        return self._http.simulated

    def node(self) -> Node:
        return self._http.request("GET", "/v1/node")

    def driver(self) -> Driver:
        return self._http.request("GET", "/v1/driver")

    def detach_driver(self) -> Driver:
        """Return once nothing of the engine holds the driver. It stays detached until `attach_driver`."""
        return self._http.request("POST", "/v1/driver/detach", extra_s=DETACH_EXTRA_S)

    def attach_driver(self) -> Driver:
        """Return once every GPU has been tried. A failure leaves a detached driver detached."""
        return self._http.request("POST", "/v1/driver/attach", extra_s=ATTACH_EXTRA_S)

    def gpus(self) -> list[Gpu]:
        return self._http.request("GET", "/v1/gpus")

    def gpu(self, gpu: int | str) -> Gpu:
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}")

    def slots(self) -> list[Slot]:
        return self._http.request("GET", "/v1/slots")

    def forget_slot(self, pci_bus_id: str) -> None:
        """Acknowledge that a slot is empty on purpose."""
        self._http.request("DELETE", f"/v1/slots/{_segment(pci_bus_id)}")

    def groups(self) -> list[Group]:
        return self._http.request("GET", "/v1/groups")

    def group(self, group: int) -> Group:
        return self._http.request("GET", f"/v1/groups/{_segment(group)}")

    def create_group(self, name: str, entities: Sequence[int | str] = ()) -> Group:
        return self._http.request("POST", "/v1/groups", {"name": name, "entities": entities})

    def delete_group(self, group: int) -> None:
        """Delete a group, and its watches with it."""
        self._http.request("DELETE", f"/v1/groups/{_segment(group)}")

    def add_to_group(self, group: int, entities: Sequence[int | str]) -> Group:
        return self._http.request("POST", f"/v1/groups/{_segment(group)}/entities", {"entities": entities})

    def remove_from_group(self, group: int, entities: Sequence[int | str]) -> Group:
        return self._http.request("DELETE", f"/v1/groups/{_segment(group)}/entities", entities=entities)

    def fields(self) -> list[Field]:
        return self._http.request("GET", "/v1/fields")

    def field(self, field: int | str) -> Field:
        return self._http.request("GET", f"/v1/fields/{_segment(field)}")

    def field_groups(self) -> list[FieldGroup]:
        return self._http.request("GET", "/v1/field-groups")

    def field_group(self, field_group: int) -> FieldGroup:
        return self._http.request("GET", f"/v1/field-groups/{_segment(field_group)}")

    def create_field_group(self, name: str, fields: Sequence[int | str]) -> FieldGroup:
        return self._http.request("POST", "/v1/field-groups", {"name": name, "fields": fields})

    def delete_field_group(self, field_group: int) -> None:
        self._http.request("DELETE", f"/v1/field-groups/{_segment(field_group)}")

    def watches(self) -> list[Watch]:
        return self._http.request("GET", "/v1/watches")

    def watch(self, watch: int) -> Watch:
        return self._http.request("GET", f"/v1/watches/{_segment(watch)}")

    def create_watch(
        self,
        group: int,
        fields: Sequence[int | str] | None = None,
        *,
        field_group: int | None = None,
        interval_s: float,
        max_age_s: float,
    ) -> Watch:
        """Sample `fields`, or those of a field group, and keep their history until the watch is deleted."""
        what = {"group": group, "fields": fields, "field_group": field_group}
        return self._http.request("POST", "/v1/watches", what | {"interval_s": interval_s, "max_age_s": max_age_s})

    def delete_watch(self, watch: int) -> None:
        self._http.request("DELETE", f"/v1/watches/{_segment(watch)}")

    def samples(self, gpu: int | str, field: int | str, *, since: float | None = None) -> list[Sample]:
        """The cached samples, oldest first. `since` is in Unix seconds."""
        return self._http.request("GET", f"/v1/gpus/{_segment(gpu)}/fields/{_segment(field)}/samples", since=since)

    def stream_samples(
        self,
        fields: Sequence[int | str] | None = None,
        *,
        field_group: int | None = None,
        group: int | None = None,
        entities: Sequence[int | str] | None = None,
        interval_s: float = 1,
    ) -> Generator[Round]:
        """Sample all GPUs, a group or `entities` until the generator is closed. This needs no token."""
        if entities is not None and not entities:  # A query cannot tell an empty list from none.
            raise Refused(422, "invalid", "entities is empty: leave it out to sample all GPUs")
        return self._http.stream(
            "/v1/samples/stream",
            fields=fields,
            field_group=field_group,
            group=group,
            entities=entities,
            interval_s=interval_s,
        )

    def events(self, *, since: int = 0) -> list[Event]:
        """The journal after the event whose `seq` is `since`."""
        return self._http.request("GET", "/v1/events", since=since)

    def stream_events(self, *, since: int | None = None) -> Generator[Event]:
        """Events as they happen: from now on, or after `since`."""
        return self._http.stream("/v1/events/stream", since=since)


def _segment(name: int | str) -> str:
    return quote(str(name), safe="", errors="replace")
