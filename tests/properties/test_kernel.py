"""What the kernel writes: its log, and the files of /proc. Any user chooses some of the text in them."""

import os
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hostengine.core.host import parse_bus_id
from hostengine.core.parts import Parts
from hostengine.export import pods
from hostengine.hotplug import processes
from hostengine.hotplug.holders import take_census
from hostengine.hotplug.kernel_log import KernelLog
from tests.properties.inputs import HUGE, chunks, near, pieces, words

RECORD = "4,7,5,-;NVRM: Xid (PCI:0000:1a:00 GPU-I:05): 31, pid=42, name=python, Fatal"

xids = st.tuples(st.integers(0, 255), st.integers(1, 999), st.none() | st.integers(0, 14))
file_names = st.lists(pieces("/dev/nvidia0", "\r", "\x1c"), max_size=4).map(lambda parts: os.fsencode("".join(parts)))
file_names = (file_names | st.binary(max_size=8)).map(lambda name: name.replace(b"\0", b"")[:200])


def sightings(path, parts):
    found = []
    parts_of_engine = Parts([])
    log = KernelLog(path.parents[1], parts_of_engine)
    try:
        for part in parts:
            with path.open("ab") as file:
                file.write(part)
            found += log.poll()
    finally:
        os.close(log._kmsg._file)
    assert not parts_of_engine.failures
    return found


@pytest.fixture
def holders(tmp_path, save):
    def of_one_process(opened=b"/dev/null", mapped=b"", name=b"python", cgroup="0::/"):
        shutil.rmtree(tmp_path / "proc", ignore_errors=True)
        save(b"7f00-7f01 rw-s 00000000 00:05 9     %s\n" % mapped.replace(b"\n", rb"\012"), "proc/7/maps")
        save(b"Name:\t%s\nPPid:\t1\nUid:\t5\t5\t5\t5\n" % name.replace(b"\n", rb"\n"), "proc/7/status")
        save(name + b"\n", "proc/7/comm")
        save(f"{cgroup}\n", "proc/7/cgroup")
        (tmp_path / "proc/7/fd").mkdir()
        try:
            save(b"", os.fsdecode(target := opened.lstrip(b"/")))
        except OSError:  # It is no file's name.
            return []
        (tmp_path / "proc/7/fd/3").symlink_to(tmp_path.resolve() / os.fsdecode(target))
        return take_census(tmp_path, {0: "00000000:18:00.0"}).processes

    return of_one_process


@given(raised=st.lists(xids, max_size=4), name=words, data=st.data())
def test_each_xid_comes_back_once_wherever_the_reads_end(save, raised, name, data):
    text = "".join(
        f"4,{number},5,-;NVRM: Xid (PCI:0000:{bus:02x}:00{'' if part is None else f' GPU-I:{part:02}'}): {code}, "
        f"name={name}\n SUBSYSTEM=pci\n"
        for number, (bus, code, part) in enumerate(raised)
    )
    found = sightings(save(b"", "dev/kmsg"), data.draw(chunks(text.encode())))
    assert [(int(each.bus_id[9:11], 16), each.code, each.instance) for each in found] == raised


@given(priority=st.integers(8, 2047), text=near(RECORD))
def test_no_program_can_log_an_xid(save, priority, text):
    line = f"{priority},7,5,-;{text}".replace("\n", r"\x0a").encode(errors="replace")
    assert sightings(save(b"", "dev/kmsg"), [line + b"\n"]) == []


@given(text=near(RECORD).filter(lambda text: HUGE not in text))  # The kernel's numbers have 64 bits.
def test_any_record_is_an_xid_of_a_card_or_is_passed_over(save, text):
    for found in sightings(save(b"", "dev/kmsg"), [text.encode(errors="replace") + b"\n"]):
        assert (parse_bus_id(found.bus_id), str(found.code) in text) == (found.bus_id, True)


@given(name=file_names)
@example(name=b"\r\r/dev/nvidia0")
def test_no_name_of_a_mapped_file_makes_a_holder(holders, name):
    assert holders(mapped=b"/home/a" + name) == []


@given(name=file_names, node=file_names.map(lambda name: name.replace(b"/", b"")), cgroup=near("0::/a.slice/b.service"))
@example(name=b"a", node=b"\xff", cgroup="0::/")
def test_no_name_hides_a_holder_or_gets_to_a_terminal(holders, name, node, cgroup):
    (found,) = holders(opened=b"/dev/nvidia" + node, name=name, cgroup=cgroup)
    assert (found.uid, "".join([found.command, found.unit or "", *found.devices]).isprintable()) == (5, True)


@given(unit=words, container=st.binary(min_size=32, max_size=32).map(bytes.hex), job=st.integers(0), data=st.data())
def test_a_cgroup_gives_the_unit_the_container_and_the_job(holders, unit, container, job, data):
    path, expected = data.draw(
        st.sampled_from(
            [
                (f"/user.slice/user@5.service/{unit}.service", (f"{unit}.service", None, None)),
                (f"/docker/{container}", (None, container[:12], None)),
                (f"/a.slice/crio-{container}.scope/b", (f"crio-{container}.scope", container[:12], None)),
                (f"/slurm/uid_5/job_{job}/step_0", (None, None, str(job))),
            ]
        )
    )
    cgroup = data.draw(st.sampled_from([f"0::{path}", f"3:cpu,cpuacct:/\n2:devices:{path}\n0::/"]))
    (found,) = holders(opened=b"/dev/nvidia0", cgroup=cgroup)
    assert (found.unit, found.container, found.job) == expected


@given(st.uuids().map(str), st.sampled_from(["/kubepods/pod{}/a", "/kubepods-besteffort-pod{}.slice"]), st.booleans())
def test_a_cgroup_gives_the_pod(uid, form, is_systemd):
    spelt = uid.replace("-", "_") if is_systemd else uid
    assert processes._POD_UID.search(f"0::{form.format(spelt)}\n")[1] == spelt


@given(st.sampled_from(["nvidia0", "nvidia0/gi1", "GPU-1a"]), st.sampled_from(["::", "/vgpu"]), st.integers(0))
def test_a_shared_device_gives_its_name_and_its_replica(device, mark, replica):
    assert pods._REPLICA.fullmatch(f"{device}{mark}{replica}").groups() == (device, str(replica))
    assert pods._REPLICA.fullmatch(device).groups() == (device, None)
