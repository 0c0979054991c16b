import ctypes

from hostengine.dcgm.layouts import layout, rows


def test_each_struct_has_the_size_that_dcgms_headers_give_it():
    assert {name: ctypes.sizeof(layout(name)) for name in rows()} == {name: row.size for name, row in rows().items()}
