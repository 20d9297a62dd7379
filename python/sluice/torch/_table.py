import itertools
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error, InvalidArgumentError
from .._optimizers import Optimizer as Rule
from . import _calls
from ._limit import TooLargeError, fits
from ._rows import FirstRows, Rows, all_ids, rows_in_a_batch

_unnamed = itertools.count()
# A table keeps these tensors, and one made in inference mode could not be changed outside it.
_writable_later = torch.inference_mode(False)


@dataclass
class TableSettings:
    height: int | None
    width: int
    padding: int | None
    name: str | None
    options: dict[str, Any] = field(default_factory=dict)
    """For Client.declare_table."""
    guessed_seed: int | None = None

    def guess_seed(self, name: str | None) -> None:
        """The first rows follow from the name on the servers, which may not be known yet."""
        if self.guessed_seed is None:
            chosen = self.name or name or f"unnamed table {next(_unnamed)}"
            self.guessed_seed = zlib.crc32(chosen.encode())

    @property
    def init_scale(self) -> float:
        return float(self.options.get("init_scale", 0.01))

    def first_rows(self) -> FirstRows:
        self.guess_seed(None)
        seed: Any = self.options.get("seed", self.guessed_seed)
        return FirstRows(self.width, seed, self.init_scale, self.padding)


class LocalTable:
    """A table that no optimizer has put on servers: a new one, a loaded one or a copy."""

    def __init__(self, settings: TableSettings, rows: Rows | None = None) -> None:
        self.settings = settings
        self.rows = rows
        """Those that may differ from the first rows. None until it is read or written whole."""
        self.pretrained = False
        self.original: weakref.ref[RemoteTable] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "original": None}

    def before_read(self) -> None:
        pass

    def amends(self) -> bool:
        return True

    def amend(self, ids: Tensor, fetched: Tensor) -> Tensor:
        return self.read(ids)

    def read(self, ids: Tensor) -> Tensor:
        rows, height = self.rows or Rows.none(self.settings.width), self.settings.height
        if height and ids.numel() and not 0 <= int(ids.min()) <= int(ids.max()) < height:
            raise IndexError(f"an id is outside the table's height {height}")
        if len(rows) == height:
            return rows.values[ids]
        return rows.over(ids, self.settings.first_rows()(ids))

    @_writable_later
    def lend(self, like: Tensor, *, anew: bool = False) -> Rows:
        """All rows, with the dtype and device of `like`. Writing to them changes the table."""
        rows = self.rows or Rows.none(self.settings.width)
        height, original = self.settings.height, self.original and self.original()
        if height:
            check_size(self.settings, height * (len(rows) < height))
            ids = rows.ids if len(rows) == height else all_ids(height)
        elif original and not anew:
            # An average of the two pairs their rows by position.
            ids = torch.cat([rows.ids, original.lend(like).ids]).unique()
        else:
            ids = rows.ids
        values = rows.values if len(ids) == len(rows) else read_in_batches(self, ids)
        self.rows = Rows(ids, values.to(like))
        return self.rows

    @_writable_later
    def load(self, rows: Rows) -> None:
        if self.rows is not None and torch.equal(self.rows.ids, rows.ids):
            self.rows.values.copy_(rows.values)
        else:
            self.rows = Rows(rows.ids.clone(), rows.values.clone())

    @_writable_later
    def copy(self) -> "LocalTable":
        rows = self.rows
        own = None if rows is None else Rows(rows.ids, rows.values.clone())
        copy = LocalTable(_copy_of(self.settings), own)
        copy.pretrained, copy.original = self.pretrained, self.original
        return copy

    def changed_rows(self) -> Rows:
        """Those that the servers would not give by themselves."""
        if not self.rows:
            return Rows.none(self.settings.width)
        if not self.settings.height:
            return Rows(self.rows.ids, self.rows.values.to("cpu", torch.float32))
        return self.rows.differing(read_in_batches(LocalTable(self.settings), self.rows.ids))


class RemoteTable:
    """A table on the servers, with this rank's edits that they do not have yet."""

    def __init__(self, client: Client, name: str, local: LocalTable, rule: Rule) -> None:
        """Declares it. A pretrained one is a dense parameter there, and starts from its rows."""
        self.client, self.name, self.settings = client, name, local.settings
        self.pretrained = local if local.pretrained else None
        self.defers = False
        """Whether edits wait for `send_edits`, because other ranks may still be reading."""
        self.edits = self._no_edits = Rows.none(self.settings.width)
        self._erases = False
        # What `lend` gave, and the values that it had then.
        self._loan: tuple[Rows, Tensor] | None = None
        settings = self.settings
        settings.name = name
        settings.options.setdefault("seed", zlib.crc32(name.encode()))
        if local.pretrained and local.rows is not None:
            client.declare(name, local.rows.values.float(), rule)
        else:
            options: dict[str, Any] = {
                "height": settings.height or 0,
                "padding_id": settings.padding,
            }
            client.declare_table(name, settings.width, rule, **(settings.options | options))

    def before_read(self) -> None:
        self.end_loan()

    def amends(self) -> bool:
        """Whether the rows that the servers give must pass through `amend`."""
        return self.edits is not self._no_edits and len(self.edits) > 0

    def amend(self, ids: Tensor, fetched: Tensor) -> Tensor:
        return self.edits.over(ids, fetched)

    def read(self, ids: Tensor) -> Tensor:
        self.before_read()
        return self.amend(ids, fetch(self.client, self.settings, ids))

    @_writable_later
    def lend(self, like: Tensor, *, anew: bool = False) -> Rows:
        """As LocalTable's, until the next read or step. `anew` fetches even if some are on loan."""
        if self._loan is not None and not anew:
            return self._loan[0]
        earlier = self._loan and self._loan[0]
        rows = self._read_whole()
        lent = Rows(rows.ids, rows.values.to(like, copy=True))
        if earlier and torch.equal(earlier.ids, rows.ids) and earlier.values.dtype == like.dtype:
            earlier.values.copy_(lent.values)
            lent = earlier
        self._loan = lent, rows.values
        return lent

    def end_loan(self) -> None:
        if self._loan is not None:
            (lent, before), self._loan = self._loan, None
            self._edit(lent.differing(before))

    def load(self, rows: Rows) -> None:
        """Rows that it holds already stay as they are, so they need not exist."""
        self.end_loan()
        changed = rows.differing(read_in_batches(self, rows.ids))
        if not self.settings.height:
            existing = torch.cat([self._scan().ids, self.edits.ids]).unique()
            gone = existing[~torch.isin(existing, rows.ids)]
            changed = changed.updated(Rows(gone, self.settings.first_rows()(gone)))
            self._erases = True
        self._edit(changed)

    @_writable_later
    def copy(self) -> LocalTable:
        rows = self._read_whole() if self.pretrained else self._scan().updated(self.edits)
        copy = LocalTable(_copy_of(self.settings), rows)
        copy.pretrained, copy.original = self.pretrained is not None, weakref.ref(self)
        return copy

    def send_edits(self) -> None:
        """The rows keep their optimizer state."""
        edits, erases = self.edits, self._erases
        self.drop_edits()
        if self.pretrained and edits:
            whole = read_in_batches(self, all_ids(self.settings.height or 0))
            self.client.set_parameter(self.name, whole.index_copy_(0, edits.ids, edits.values))
            return
        for batch in edits.batches():
            if erases:
                kept = batch.differing(self.settings.first_rows()(batch.ids))
                self.client.delete_rows(self.name, batch.ids[~torch.isin(batch.ids, kept.ids)])
                batch = kept
            _calls.set_array(self.client, self.name, batch.ids, batch.values, 0)

    def drop_edits(self) -> None:
        self.edits, self._erases, self._loan = self._no_edits, False, None

    def _edit(self, changed: Rows) -> None:
        if not changed.values.isfinite().all():
            raise InvalidArgumentError(f"table {self.name!r} cannot take NaN or infinity")
        if changed:
            self.edits = self.edits.updated(changed)
        if not self.defers:
            self.send_edits()

    def _catch_up(self) -> None:
        self.end_loan()
        if self.client.mode == "geo" and not self.pretrained:
            # An edit makes a geo trainer send its steps, even if it names no row.
            self.client.delete_rows(self.name, all_ids(0))

    def _read_whole(self) -> Rows:
        if not self.settings.height:
            return self._scan().updated(self.edits)
        check_size(self.settings, self.settings.height)
        self._catch_up()
        ids = all_ids(self.settings.height)
        return Rows(ids, read_in_batches(self, ids))

    def _scan(self) -> Rows:
        self._catch_up()
        return scan(self.client, self.settings)


class TableReader:
    """Reads a table that some other model trains. Its methods are as RemoteTable's."""

    def __init__(self, client: Client, settings: TableSettings) -> None:
        self.client, self.settings = client, settings
        self._masks: bool | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableReader":
        return self

    @property
    def name(self) -> str:
        return str(self.settings.name)

    def before_read(self) -> None:
        if self._masks is None:
            fetch(self.client, self.settings, all_ids(0))
            # Release 1 kept the padding out of its tables, and so does an import.
            pads = self.settings.padding is not None
            self._masks = pads and _calls.lacks_padding(self.client, self.name)

    def amends(self) -> bool:
        return bool(self._masks)

    def amend(self, ids: Tensor, fetched: Tensor) -> Tensor:
        return fetched.masked_fill(
            (ids == self.settings.padding).unsqueeze(-1).to(fetched.device), 0
        )

    def read(self, ids: Tensor) -> Tensor:
        self.before_read()
        rows = fetch(self.client, self.settings, ids)
        return self.amend(ids, rows) if self.amends() else rows


Table = LocalTable | RemoteTable


def _copy_of(settings: TableSettings) -> TableSettings:
    return TableSettings(**{**vars(settings), "options": dict(settings.options)})


def check_size(settings: TableSettings, rows: int) -> None:
    if not fits(size := 4 * rows * settings.width):
        raise TooLargeError(settings.name, size)


def fetch(client: Client, settings: TableSettings, ids: Tensor) -> Tensor:
    rows: Tensor = client.lookup(str(settings.name), ids, read_only=True)
    if rows.shape[-1] != settings.width:
        raise InvalidArgumentError(
            f"table {settings.name!r} has width {rows.shape[-1]}, not {settings.width}"
        )
    return rows


def scan(client: Client, settings: TableSettings) -> Rows:
    """The rows that exist on the servers."""
    name = str(settings.name)
    check_size(settings, count_rows(client, name))
    batches = list(client.scan_rows(name, device="cpu"))
    if not batches:
        return Rows.none(settings.width)
    return Rows.sorted(torch.cat([b.rows for b in batches]), torch.cat([b.values for b in batches]))


def count_rows(client: Client, name: str) -> int:
    listed = client.list(name.rpartition("/")[0])
    return next((info.shape[0] for info in listed if info.name == name), 0)


def read_in_batches(table: Table, ids: Tensor) -> Tensor:
    rows = torch.empty(len(ids), table.settings.width, device="cpu", dtype=torch.float32)
    size = rows_in_a_batch(table.settings.width)
    for some, out in zip(ids.split(size), rows.split(size), strict=True):
        if len(some):
            out.copy_(table.read(some))
    return rows


def rescue(table: RemoteTable) -> LocalTable | None:
    """A copy for other servers, unless its own can no longer be asked."""
    try:
        return table.copy()
    except Error:
        return None
