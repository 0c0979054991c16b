import os

import pytest

from hostengine.hotplug.kmsg import KernelLog


@pytest.fixture
def kmsg(tmp_path):
    (tmp_path / "dev").mkdir()
    with open(tmp_path / "dev/kmsg", "wb", buffering=0) as file:
        yield file


@pytest.mark.parametrize(
    ("line", "found"),
    [
        (b"4,7,5,-;NVRM: Xid (PCI:0000:1a:00): 31, pid=42, name=python, Ch 00", ("00000000:1A:00.0", 31, None, False)),
        (b"4,7,5,-,caller=T9;NVRM: Xid (PCI:0018:01:00): 149, EVT Fatal XC0", ("00000018:01:00.0", 149, None, True)),
        (b"4,7,5,-;NVRM: Xid (PCI:0000:1a:00): 145, name=Fatal, Nonfatal", ("00000000:1A:00.0", 145, None, False)),
        (b"4,7,5,-;NVRM: Xid (PCI:0000:1a:00 GPU-I:05 GPU-CI:00): 94, \xff", ("00000000:1A:00.0", 94, 5, False)),
        (b"12,7,5,-;NVRM: Xid (PCI:0000:1a:00): 79, written by a program", None),
        (b"4,7,5,-;audit: comm=NVRM: Xid (PCI:0000:1a:00): 79,", None),
        (b"4,7,5,-;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal", None),
        (b" SUBSYSTEM=pci", None),
    ],
)
def test_a_line(tmp_path, kmsg, line, found):
    kmsg.write(line + b"\n")
    assert [(s.bus_id, s.code, s.instance, s.is_fatal) for s in KernelLog(tmp_path).poll()] == [found] * bool(found)


def xid(number, code):
    return b"4,%d,5,-;NVRM: Xid (PCI:0000:1a:00): %d, text\n" % (number, code)


def test_the_past_counts_from_the_last_load_of_the_module_and_once(tmp_path, kmsg):
    kmsg.write(xid(1, 79) + b"4,2,5,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n" + xid(3, 48) + xid(4, 63)[:20])
    log = KernelLog(tmp_path)
    assert [sighting.code for sighting in log.poll()] == [48]
    kmsg.write(xid(4, 63)[20:])
    assert [sighting.code for sighting in log.poll()] == [63]
    kmsg.write(xid(5, 13))
    following = KernelLog(tmp_path)
    following.last = log.last
    assert [sighting.code for sighting in following.poll()] == [13]


def test_overwritten_records_do_not_end_the_reading(tmp_path, kmsg, monkeypatch):
    answers = [BrokenPipeError(), xid(9, 79), BlockingIOError()]

    def read(file, size):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    log = KernelLog(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "read", read)
        found = log.poll()
    assert ([sighting.code for sighting in found], log.error) == ([79], None)


def test_a_log_that_cannot_be_read_says_why(tmp_path):
    log = KernelLog(tmp_path)
    assert log.poll() == []
    assert "No such file" in log.error
