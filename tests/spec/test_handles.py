import numpy as np
import pytest

import nnplug_spec as spec
from nnplug_spec import MemorySource, TensorHandleError, TensorInfo
from support.mocks import Factory, Memory

INFO = TensorInfo((2, 3))


def values():
    return np.arange(6, dtype=np.float32).reshape(2, 3)


def test_strides_are_dense_bytes_outermost_first():
    assert spec.ScopedTensorHandle(TensorInfo((2, 3, 4), spec.DataType.SIGNED16)).strides == (
        24,
        8,
        2,
    )


def test_a_scoped_handle_starts_empty_and_allocates_once():
    handle = spec.ScopedTensorHandle(INFO)
    with pytest.raises(TensorHandleError, match="no memory yet"):
        handle.map()
    assert not handle.clone().has_memory
    handle.allocate()
    with pytest.raises(TensorHandleError, match="already has memory"):
        handle.allocate()


def test_a_scoped_handle_copies_deeply_and_survives_assignment_to_itself():
    source = values()
    handle = spec.ScopedTensorHandle(INFO, source=source)
    twin = handle.clone()
    source[...] = twin.get_tensor()[...] = -1
    handle.assign(handle)
    np.testing.assert_array_equal(handle.map(), values())
    with pytest.raises(TensorHandleError, match="cannot assign"):
        handle.assign(np.zeros(5, np.float32))


@pytest.mark.parametrize("kind", [spec.PassthroughTensorHandle, spec.ConstPassthroughTensorHandle])
def test_a_passthrough_handle_borrows_and_never_allocates(kind):
    array = values()
    handle = kind(INFO, array)
    assert handle.map().ctypes.data == array.ctypes.data
    assert handle.map().flags.writeable == (kind is spec.PassthroughTensorHandle)
    assert not handle.get_const_tensor().flags.writeable
    with pytest.raises(TensorHandleError, match="never allocates"):
        handle.allocate()
    with pytest.raises(TensorHandleError, match="dense"):
        kind(INFO, values().T)


def test_a_const_handle_cannot_be_filled():
    with pytest.raises(TensorHandleError, match="read-only"):
        spec.ConstPassthroughTensorHandle(INFO, values()).copy_in_from(values())


def test_typed_access_checks_the_type():
    handle = spec.ScopedTensorHandle(INFO, source=values())
    assert handle.get_tensor(np.float32).sum() == 15
    for access in (handle.get_tensor, handle.get_const_tensor):
        with pytest.raises(TensorHandleError, match="cannot be accessed as int32"):
            access(np.int32)


def test_a_managed_guard_maps_once_read_only_and_always_unmaps():
    handle = Factory(Memory("m")).create_tensor_handle(INFO)
    handle.allocate()
    with (
        pytest.raises(ValueError, match="read-only"),
        spec.ManagedConstTensorHandle(handle) as guard,
    ):
        guard.map()
        assert handle.mapped == 1
        guard.map()[0, 0] = 1
    assert handle.mapped == 0


def test_views_nest_follow_an_import_and_die_with_their_parent():
    factory = spec.HostTensorHandleFactory()
    parent = factory.create_tensor_handle(INFO, managed=False)
    columns = factory.create_sub_tensor_handle(parent, (2, 2), (0, 1))
    row = factory.create_sub_tensor_handle(columns, (1, 2), (1, 0))
    assert (row.parent, columns.parent, row.is_dense, columns.is_dense) == (
        columns,
        parent,
        True,
        False,
    )
    assert factory.create_sub_tensor_handle(parent, (2, 2), (0, 2)) is None
    for scale in (1, 10):
        parent.import_memory(values() * scale, MemorySource.MALLOC)
        assert row.map().tolist() == [[4 * scale, 5 * scale]]
    parent.unimport()
    assert not row.has_memory
    parent.release()
    for use in (parent.map, row.map, parent.allocate):
        with pytest.raises(TensorHandleError, match="released"):
            use()


@pytest.mark.parametrize(
    "array",
    [
        values().T,
        values().astype(">f4"),
        values().astype(np.float64),
        np.zeros(25, np.uint8)[1:].view(np.float32),
        np.zeros(5, np.float32),
    ],
)
def test_host_memory_imports_only_what_it_can_read_as_it_lies(array):
    handle = spec.HostTensorHandleFactory().create_tensor_handle(INFO, managed=False)
    assert not handle.can_be_imported(array, MemorySource.MALLOC)
    with pytest.raises(TensorHandleError):
        handle.import_memory(array, MemorySource.MALLOC)


def test_a_dynamic_handle_takes_each_shape_that_its_declaration_allows():
    handle = spec.DynamicTensorHandle(TensorInfo((spec.DYNAMIC, 3)))
    for rows in (2, 0, 1):
        handle.copy_in_from(values()[:rows])
        assert handle.map().tolist() == values()[:rows].tolist()
    with pytest.raises(TensorHandleError, match="does not fit"):
        handle.copy_in_from(values().T)
