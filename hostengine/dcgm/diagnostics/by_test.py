"""Versions 11 and 12 of the response: lists of results, errors and info, which each test points into."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from dcgmi_py import types
from dcgmi_py.diagnostics.documents import INTERNAL_ERROR
from dcgmi_py.diagnostics.results import CATEGORIES, sentence, without_alarm_words
from hostengine.dcgm.diagnostics.results import failures_of, left_out, lines_of, worst_of
from hostengine.dcgm.entities import EntityGroup, Pair
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import cut, fill, write_text

NO_ENTITY = Pair(EntityGroup.NONE, 0)
NO_TEST = 0x70  # An error with this id is about the run as a whole.
BLANK_TEXT = "<<<NULL>>>"


class Message(NamedTuple):
    test: int
    entity: Pair
    text: str
    finding: types.Finding | None = None


def write_report(response: Struct, report: types.Diagnostic) -> None:
    response.numEntities = fill(response.entities, [(_gpu(device["id"]),) for device in report["devices"]])
    for entity, device in zip(response.entities, report["devices"], strict=False):
        write_text(entity, "serialNum", device["serial"] or BLANK_TEXT)
        write_text(entity, "skuDeviceId", device["device_id"] or "")
    _write_results(response, report)
    errors = _fitted(_errors(report), len(response.errors), report)
    response.numErrors = len(errors)
    for index, message in enumerate(errors):
        _write_message(response.errors[index], message)
    info = _fitted(_info(report), len(response.info), report)
    response.numInfo = len(info)
    for index, message in enumerate(info):
        _write_message(response.info[index], message)
    for number, test in enumerate(response.tests[: response.numTests]):
        test.numErrors = fill(test.errorIndices, _indices(errors, number))
        test.numInfo = fill(test.infoIndices, _indices(info, number))


def write_system_error(response: Struct, text: str) -> None:
    """dcgmi prints this in place of its table, so it is only for a run that has no failure to show."""
    error = response.errors[0]
    _write_message(error, Message(NO_TEST, NO_ENTITY, text))
    error.code = INTERNAL_ERROR["error_id"]
    error.category = INTERNAL_ERROR["error_category"]
    error.severity = INTERNAL_ERROR["error_severity"]
    response.numErrors = 1


def _write_results(response: Struct, report: types.Diagnostic) -> None:
    results = report["results"]
    tests = report["tests"]
    rows = [(_gpu(result["gpu"]), worst_of([result]), tests.index(result["test"])) for result in results]
    response.numResults = fill(response.results, rows)
    categories = [category for category in CATEGORIES if any(result["category"] == category for result in results)]
    response.numCategories = len(categories)
    for slot, category in zip(response.categories, categories, strict=False):
        slot.value = cut(category, len(slot))
    response.numTests = fill(response.tests, [() for _ in tests])
    for test, name in zip(response.tests, tests, strict=False):
        indices = [index for index, result in enumerate(results) if result["test"] == name]
        write_text(test, "name", name)
        write_text(test, "pluginName", name)
        test.result = worst_of(results[index] for index in indices)
        test.categoryIndex = categories.index(results[indices[0]]["category"])
        test.numResults = fill(test.resultIndices, indices)


def _errors(report: types.Diagnostic) -> list[Message]:
    return _in_turns(
        [
            [_about(report, result, sentence(finding), finding) for finding in failures_of(result)]
            for result in report["results"]
        ]
    )


def _info(report: types.Diagnostic) -> list[Message]:
    notes = ["the GPUs are simulated"] if report["simulated"] else []
    if report["reason"]:
        notes.append(f"the diagnostic was stopped: {report['reason']}")
    notes += report["notes"]
    results = sorted(report["results"], key=lambda result: result["status"] == "pass")
    lines = _in_turns([[_about(report, result, line) for line in lines_of(result)] for result in results])
    return [*(Message(0, NO_ENTITY, without_alarm_words(note)) for note in notes), *lines]


def _about(
    report: types.Diagnostic, result: types.TestResult, text: str, finding: types.Finding | None = None
) -> Message:
    return Message(report["tests"].index(result["test"]), _gpu(result["gpu"]), text, finding)


def _in_turns(lists: Sequence[Sequence[Message]]) -> list[Message]:
    """Each result's first message comes before any second one, so that one GPU cannot take all the room."""
    return [message for turn in zip_longest(*lists) for message in turn if message]


def _fitted(messages: list[Message], room: int, report: types.Diagnostic) -> list[Message]:
    """If some do not fit, the last place says so."""
    if len(messages) <= room:
        return messages
    rest = messages[room - 1 :]
    return [*messages[: room - 1], rest[0]._replace(entity=NO_ENTITY, text=left_out(len(rest), report))]


def _write_message(slot: Struct, message: Message) -> None:
    slot.entity = message.entity
    slot.testId = message.test
    write_text(slot, "msg", message.text)
    if message.finding:
        slot.code = message.finding["error_id"]
        slot.category = message.finding["error_category"]
        slot.severity = message.finding["error_severity"]


def _indices(messages: Sequence[Message], test: int) -> list[int]:
    return [index for index, message in enumerate(messages) if message.test == test]


def _gpu(number: int) -> Pair:
    return Pair(EntityGroup.GPU, number)
