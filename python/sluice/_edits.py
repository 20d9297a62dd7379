"""The part of `Client` that edits, scans, exports and imports parameters."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from . import _native
from ._errors import InvalidArgumentError
from ._job import Path
from ._optimizers import Optimizer, optimizer_options
from ._pending import wait
from ._results import VariableInfo, wait_for_listing
from ._variables import (
    Array,
    Device,
    SelectedRows,
    Transfer,
    as_array,
    as_ids,
    is_torch,
    name_list,
    on_host,
    resolve,
)


def _lend_ids(ids: Array) -> _native.Tensor:
    return Transfer().tensor(on_host(ids).reshape(-1))


def _as_floats(values: Array) -> Array:
    array = as_array(on_host(values))
    if is_torch(array):
        return array.float()
    if array.dtype.kind in "cOSU":
        raise InvalidArgumentError(f"values must be real numbers, not {array.dtype}")
    return array.astype(np.float32, copy=False)


class Edits:
    """Any client that may write can edit a running job.

    An edit that is refused changes nothing on any server. In a synchronous job it takes effect
    between two steps. Values are converted to float32.
    """

    _handle: _native.Client

    def set_rows(self, table: str, ids: Array, values: Array) -> None:
        """Creates or replaces rows, with fresh optimizer state. `values` is [*ids.shape, width]."""
        ids, values = as_ids(ids), _as_floats(values)
        if values.ndim == 0 or tuple(values.shape[:-1]) != tuple(ids.shape):
            raise InvalidArgumentError(
                f"set rows of {table!r}: ids of shape {tuple(ids.shape)} need one row each,"
                f" but the values have shape {tuple(values.shape)}"
            )
        rows = Transfer().tensor(values.reshape(len(ids.reshape(-1)), values.shape[-1]))
        wait(self._handle.set_rows(table, _lend_ids(ids), rows))

    def delete_rows(self, table: str, ids: Array) -> None:
        """Erases rows, with their optimizer state. Ids that have no row are fine."""
        wait(self._handle.delete_rows(table, _lend_ids(as_ids(ids))))

    def has_rows(self, table: str, ids: Array) -> Array:
        """Whether each id has a row, shaped like `ids` and beside them."""
        ids = as_ids(ids)
        call = self._handle.has_rows(table, _lend_ids(ids))
        wait(call)
        found = Transfer("cpu" if is_torch(ids) else None).results(call)[table].reshape(ids.shape)
        return found.to(ids.device) if is_torch(ids) else found

    def scan_rows(self, table: str, *, device: Device = None) -> Iterator[SelectedRows]:
        """A table's rows in no order, in batches of about 12 MiB at most.

        A row that exists throughout comes once and whole, but the rows of a running job are not
        all from one step.
        """
        place, cursor = resolve(device), _native.ScanCursor()
        while not cursor.done():
            call, after = self._handle.scan_rows(table, cursor)
            wait(call)
            cursor = after()
            rows = Transfer(None if place is None else "cpu").results(call)[table]
            if len(rows.rows):
                values = rows.values if place is None else rows.values.to(place)
                yield SelectedRows(rows.rows, values, rows.height)

    def set_parameter(self, name: str, value: Array) -> None:
        """Replaces the values of a dense parameter, and keeps its optimizer state."""
        wait(self._handle.set_parameter(name, Transfer().tensor(_as_floats(value))))

    def set_optimizer(self, optimizer: Optimizer, names: Iterable[str] | None = None) -> None:
        """For the named parameters and tables, or for all. Another kind starts with fresh state."""
        chosen = [] if names is None else name_list(names)
        if chosen or names is None:
            wait(self._handle.set_optimizer(optimizer_options(optimizer), chosen))

    def drop(self, name: str) -> None:
        """Removes a table or a dense parameter, and frees its memory."""
        wait(self._handle.drop(name))

    def export_weights(self, path: Path, names: Iterable[str] | None = None) -> list[VariableInfo]:
        """Writes the named variables and scopes, or all, as safetensors, and returns its tensors.

        A table is NAME [rows, width] and NAME.ids [rows]. Optimizer state is left out.
        """
        return wait_for_listing(*self._handle.export_weights(os.fspath(path), _chosen(names)))

    def import_weights(self, path: Path, names: Iterable[str] | None = None) -> list[VariableInfo]:
        """Loads what `export_weights` wrote, and returns the variables that it has set.

        A job that declares them then trains on from there. If it fails halfway, call it again.
        """
        return wait_for_listing(*self._handle.import_weights(os.fspath(path), _chosen(names)))


def _chosen(names: Iterable[str] | None) -> list[str]:
    if names is None:
        return []
    if not (chosen := name_list(names)):
        raise InvalidArgumentError("names is empty; pass None to choose all")
    return chosen
