"""Keeps the recordings and the cards' records on the disk, within their limit."""

import asyncio
from collections.abc import Callable
from copy import deepcopy

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.modules.recorder.cards import Cards
from hostengine.modules.recorder.files import CARDS, DiskFull, Files, name_of, pack
from hostengine.modules.recorder.recording import Heading, Snapshot, StoredRecording, importance
from hostengine.store import StoreError

DEFAULT_MB = 100
MAX_RECORDINGS = 1000
MAX_UNSAVED = 128  # That wait in memory for the disk.


class Archive:
    def __init__(self, files: Files, tell: Callable[[str], None]) -> None:
        """It reads the disk, so it is made before the engine runs."""
        self.limit_mb = DEFAULT_MB
        self.headings: dict[int, Heading] = {}  # Oldest first.
        self.error: str | None = None  # Of the last save.
        self._files = files
        self._tell = tell
        self._unsaved: dict[int, Snapshot] = {}
        self._sizes: dict[str, int] = {}  # By file.
        try:
            self._sizes = files.sizes()
        except StoreError as error:
            tell(str(error))
        self.cards = self._load_cards()
        numbers = sorted(int(stem) for name in self._sizes if (stem := name.removesuffix(".json.gz")).isdecimal())
        self._damaged = [name_of(number) for number in numbers if not self._load_heading(number)]
        if self._damaged:
            tell(f"{len(self._damaged)} of the recordings in {files.path} cannot be read, such as {self._damaged[0]}")
        named = (each["recording"] or 0 for card in self.cards.records.values() for each in card["history"])
        self.last_id = max([0, *numbers, *named])

    @property
    def has_news(self) -> bool:
        return bool(self._unsaved) or self.cards.has_news

    def put(self, heading: Heading, snapshot: Snapshot) -> None:
        number = heading["entry"]["id"]
        self.headings[number] = heading
        self._unsaved[number] = snapshot
        if len(self._unsaved) > MAX_UNSAVED:
            least = min(self._unsaved, key=self._importance)
            del self._unsaved[least]
            if name_of(least) not in self._sizes:
                del self.headings[least]

    def entry(self, number: int) -> types.RecordingEntry:
        if number not in self.headings:
            raise Refusal(Code.UNKNOWN_RECORDING, f"there is no recording {number}: `dcgmi_py recordings` lists them")
        entry = deepcopy(self.headings[number]["entry"])
        entry["error"] = self.error if number in self._unsaved else None
        return entry

    async def read(self, number: int, fresher: Snapshot | None) -> StoredRecording:
        entry = self.entry(number)
        if snapshot := fresher or self._unsaved.get(number):
            return StoredRecording(entry, await asyncio.to_thread(snapshot.contents))
        try:
            return StoredRecording(entry, (await asyncio.to_thread(self._files.read, name_of(number)))[-1])
        except StoreError as error:
            raise Refusal(Code.STORAGE, str(error)) from None

    async def save(self) -> None:
        """What is not stored stays for the next try."""
        try:
            while self.has_news:
                if self._unsaved:
                    await self._save_recording(max(self._unsaved, key=self._importance))
                if self.cards.has_news:
                    await self._save_cards()
            await self._make_room()
            self.error = None
        except StoreError as error:
            if not self.error:
                self._tell(f"{error}. New recordings are kept in memory until that works")
            self.error = str(error)

    async def _save_recording(self, number: int) -> None:
        snapshot = self._unsaved[number]
        name = name_of(number)
        data = await asyncio.to_thread(lambda: pack(snapshot.heading, snapshot.contents()))
        await self._make_room({name: len(data)})
        if number not in self.headings:
            self._tell(f"recording {number} is not kept: more important ones fill the {self.limit_mb} MB")
            return
        await self._write(name, data, may_displace=_is_real_failure(snapshot.heading))
        if self._unsaved.get(number) is snapshot:
            del self._unsaved[number]

    async def _save_cards(self) -> None:
        # Events and slots never change once they are made.
        records = [
            {**card, "history": [*card["history"]], "counts": deepcopy(card["counts"])}
            for card in self.cards.records.values()
        ]
        self.cards.has_news = False
        try:
            data = await asyncio.to_thread(pack, records)
            await self._make_room(dict.fromkeys(CARDS, len(data)))
            for name in CARDS:
                await self._write(name, data, may_displace=True)
        except BaseException:
            self.cards.has_news = True
            raise

    async def _write(self, name: str, data: bytes, may_displace: bool) -> None:
        """With `may_displace`, drills and warnings make way on a full disk."""
        while True:
            try:
                await asyncio.to_thread(self._files.write, name, data)
            except DiskFull:
                stored = (number for number in self.headings if name_of(number) in self._sizes)
                least = min(stored, key=self._importance, default=None)
                if not may_displace or least is None or _is_real_failure(self.headings[least]):
                    raise
                del self.headings[least], self._sizes[name_of(least)]
                self._unsaved.pop(least, None)
                await asyncio.to_thread(self._files.delete, [name_of(least)])
            else:
                self._sizes[name] = len(data)
                return

    async def _make_room(self, coming: dict[str, int] | None = None) -> None:
        """Damaged files go first, then drills, then warnings, and of each the oldest."""
        sizes = self._sizes | (coming or {})
        excess = sum(sizes.values()) - self.limit_mb * 10**6
        doomed = []
        while excess > 0 and self._damaged:
            doomed.append(self._damaged.pop())
            excess -= sizes[doomed[-1]]
        while self.headings and (excess > 0 or len(self.headings) > MAX_RECORDINGS):
            least = min(self.headings, key=self._importance)
            del self.headings[least]
            self._unsaved.pop(least, None)
            doomed.append(name_of(least))
            excess -= sizes.get(doomed[-1], 0)
        if doomed:
            self._sizes = {name: size for name, size in self._sizes.items() if name not in doomed}
            await asyncio.to_thread(self._files.delete, doomed)

    def _importance(self, number: int) -> tuple[bool, bool, int]:
        return importance(self.headings[number]["entry"])

    def _load_heading(self, number: int) -> bool:
        try:
            [heading] = self._files.read(name_of(number), lines=1)
            if heading["entry"]["state"] == "recording":
                heading["entry"]["state"] = "interrupted"
            self.headings[number] = Heading(entry=heading["entry"], keys=heading["keys"])
        except (StoreError, LookupError, TypeError):
            return False
        return True

    def _load_cards(self) -> Cards:
        """The two files are written one after the other, so the first is never the older."""
        is_damaged = False
        for name in CARDS:
            if name in self._sizes:
                try:
                    cards = Cards(self._files.read(name)[0])
                except (StoreError, LookupError, TypeError) as error:
                    is_damaged = True
                    self._tell(f"one of the two copies of the cards' records is damaged: {error}")
                else:
                    cards.has_news = is_damaged
                    return cards
        return Cards([])


def _is_real_failure(heading: Heading) -> bool:
    return heading["entry"]["severity"] == "failure" and not heading["entry"]["injected"]
