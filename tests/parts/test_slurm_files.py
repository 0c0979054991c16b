"""What the Slurm hooks write as root, in folders where users may have left links."""

import os
import stat

import pytest

from dcgmi_py.slurm import files

USER = 4242
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def test_a_link_in_a_files_place_is_not_followed(tmp_path):
    other = tmp_path / "other"
    other.write_text("kept\n")
    for name in ("7.txt", "GPU-1", "log"):
        (tmp_path / name).symlink_to(other)
    files.write_report(str(tmp_path), "7", "report", None)
    files.add_label(str(tmp_path), "7", ["GPU-1"])
    with pytest.raises(OSError, match="symbolic links"):
        files.append(str(tmp_path / "log"), "line")
    assert [(tmp_path / name).read_text() for name in ("other", "7.txt", "GPU-1")] == ["kept\n", "report", "7\n"]


@as_root
def test_only_roots_link_can_lead_to_the_folder(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "absolute").symlink_to(tmp_path / "real")
    link = tmp_path / "link"
    link.symlink_to("absolute")
    files.write_report(str(link / "reports"), "7", "report", USER)
    os.lchown(link, USER, USER)
    with pytest.raises(PermissionError, match="a link of the user 4242"):
        files.write_report(str(link / "reports"), "8", "report", USER)
    assert os.listdir(tmp_path / "real/reports") == ["7.txt"]


@pytest.mark.parametrize(("before", "after"), [(0o700, 0o711), (0o750, 0o750)])
def test_only_the_folder_of_an_earlier_epilog_is_opened_to_users(tmp_path, before, after):
    tmp_path.chmod(before)
    files.write_report(str(tmp_path), "7", "report", None)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == after
