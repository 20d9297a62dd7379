import atexit
import contextlib
import warnings
import weakref
from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor, nn

from .. import _native
from .._client import Client
from .._errors import DeadlineExceededError, Error, InvalidArgumentError, NotFoundError
from .._optimizers import Optimizer as Rule
from .._results import VariableInfo
from .._variables import SelectedRows
from ._dense import DenseWeights, as_real
from ._post import Post
from ._record import ModelRecord
from ._rows import Rows, all_ids
from ._table import LocalTable, RemoteTable, rescue
from ._table_weight import TableWeight
from ._team import Team

# Outside sync mode a job can run without its rank 0.
_SECONDS_TO_AWAIT_RANK_0 = 30

Listing = Mapping[str, VariableInfo]


def wants_a_name(parameter: Tensor) -> bool:
    """A table is on the servers even while frozen. PyTorch steps whatever has a gradient."""
    if isinstance(parameter, TableWeight):
        return True
    return parameter.requires_grad or parameter.grad is not None


def own_name(path: str, parameter: Tensor) -> str:
    if not isinstance(parameter, TableWeight):
        return path
    return parameter.table.settings.name or path.rpartition(".")[0] or "embedding"


_living: "weakref.WeakSet[Members]" = weakref.WeakSet()


def _update_records_at_exit() -> None:
    """An edit that no search has reached yet must not go unnoticed."""
    for members in list(_living):
        if members.record.watch.is_behind and not _native.forked():
            with contextlib.suppress(Error):
                members.update_record()


class Members:
    """The parameters that one optimizer has on the servers, by their names there."""

    def __init__(self, client: Client, model: nn.Module, slot: int, scope: str) -> None:
        self._client, self._team, self._model, self.scope = client, Team.of(client), model, scope
        self.dense = DenseWeights(client)
        self.tables: dict[str, TableWeight] = {}
        self.names: dict[int, str] = {}
        """By the parameter's id."""
        self.record = ModelRecord(client, slot, model)
        self.keeps_record = client.rank == 0
        _living.add(self)
        # Handlers run last to first, and this one needs the client.
        atexit.unregister(_update_records_at_exit)
        atexit.register(_update_records_at_exit)

    def __getitem__(self, name: str) -> Tensor:
        return self.tables[name] if name in self.tables else self.dense.parameters[name]

    def remote_tables(self) -> list[RemoteTable]:
        tables = (weight.table for weight in self.tables.values())
        return [table for table in tables if isinstance(table, RemoteTable)]

    def name_for(self, path: str, parameter: Tensor) -> str:
        if (known := self._team.name_of(parameter)) is not None:
            return known
        if isinstance(parameter, TableWeight) and parameter.table.settings.name:
            table = parameter.table
            # The name of a copy is its original's, which the user need not have chosen.
            if not (self.scope and isinstance(table, LocalTable) and table.original):
                return own_name(path, parameter)
        return f"{self.scope}/" * bool(self.scope) + own_name(path, parameter)

    def begin(self, named: dict[str, Tensor], rule_of: Callable[[str], Rule]) -> None:
        """Puts a model on the servers. Its values are those that they have, or else rank 0's."""
        client, record = self._client, self.record
        text = self._await_record()
        listed = {info.name: info for info in client.list()}
        uploading = f"{record.name}.uploading"
        first = text is None
        self.keeps_record |= first
        if first and any(isinstance(p, TableWeight) for p in named.values()):
            if uploading in listed:
                listed = {n: info for n, info in listed.items() if n not in self._cut_short(named)}
            client.put(uploading, torch.tensor([name in listed for name in named], device="cpu"))
        if first or client.rank == 0:
            self._team.found_at_start |= {name for name in listed if listed[name].trainable}
        uploads = self._declare(named, rule_of, listed)
        for table, rows in uploads if first or client.rank == 0 else ():
            table.edits = rows
            self._take_imported(table, listed)
            table.send_edits()
        if first:
            self._zero_old_padding(listed)
        self.dense.add({n: p for n, p in named.items() if n not in self.tables})
        if text is not None:
            record.load(text, self.names)
        self._load_frozen(listed)
        if self.keeps_record:
            record.save(self.names)
        with contextlib.suppress(NotFoundError):
            if first and self.tables:
                client.delete(uploading)

    def add(self, named: dict[str, Tensor], rule_of: Callable[[str], Rule]) -> set[str]:
        """Adds to a model that is on the servers. Returns the names whose state must restart."""
        team = self._team
        # What another rank has only just declared does not count, so that all ranks decide alike.
        trained = {info.name for info in self._client.list() if info.trainable and info.version > 1}
        listed = trained | team.owners.keys() | team.found_at_start
        for name in named.keys() & team.owners.keys():
            if team.owners[name]() is not named[name] and self._make_room(name, named[name]):
                listed.remove(name)
        restarting = named.keys() & team.owners.keys() & listed
        for table, rows in self._declare(named, rule_of, listed):
            table.edits = rows
        dense = {n: p for n, p in named.items() if n not in self.tables}
        self.dense.add({n: p for n, p in dense.items() if n in listed}, as_edits=True)
        fresh = {n: p for n, p in dense.items() if n not in listed}
        before = {n: p.detach().clone() for n, p in fresh.items() if p.grad is not None}
        self.dense.add(fresh)
        if late := [name for name, own in before.items() if not torch.equal(own, fresh[name])]:
            warnings.warn(
                f"this rank's first gradient of {late[0]} is of other values than rank 0's; call "
                "the optimizer's zero_grad or add_param_group before the new layer runs",
                stacklevel=4,
            )
        return restarting

    def remove(self, names: set[str]) -> None:
        self.dense.remove(names)
        self.tables = {name: weight for name, weight in self.tables.items() if name not in names}
        self.names = {key: name for key, name in self.names.items() if name not in names}

    def update_record(self, *, in_step: bool = False) -> None:
        """`in_step` is for the end of a step, which must not wait long for a search of edits."""
        if self.keeps_record:
            await_readers = self._team.await_other_ranks if in_step else lambda: None
            self.record.update(self.names, await_readers, thorough=not in_step)

    def _await_record(self) -> object | None:
        """None if this rank is to write the first one."""
        client, name = self._client, self.record.name
        if client.rank == 0 or client.rank is None:
            with contextlib.suppress(NotFoundError):
                return client.get(name)
            return None
        if client.mode == "sync":
            return client.get(name, min_version=1, timeout=client._handle.step_timeout())
        with contextlib.suppress(DeadlineExceededError):
            return client.get(name, min_version=1, timeout=_SECONDS_TO_AWAIT_RANK_0)
        warnings.warn("rank 0 has not come, so the job starts from this rank's model", stacklevel=4)
        return None

    def _cut_short(self, named: dict[str, Tensor]) -> set[str]:
        """The names that an earlier attempt of this rank did not find, and so has made."""
        found = self._client.get(f"{self.record.name}.uploading").tolist()
        return {name for name, existed in zip(named, found, strict=False) if not existed}

    def _declare(
        self, named: dict[str, Tensor], rule_of: Callable[[str], Rule], listed: Container[str]
    ) -> list[tuple[RemoteTable, Rows]]:
        """Returns the rows that new tables should start with."""
        team, uploads = self._team, []
        for name, parameter in named.items():
            if not isinstance(parameter, TableWeight):
                if name not in team.owners or name not in listed:
                    self._client.declare(name, as_real(parameter).float(), rule_of(name))
                    team.rules[name] = rule_of(name)
            else:
                table = parameter.table
                if not (isinstance(table, RemoteTable) and table.client is self._client):
                    local = self._as_local(parameter, name in listed)
                    table = parameter.table = RemoteTable(self._client, name, local, rule_of(name))
                    team.rules[name] = rule_of(name)
                    if name not in listed and not local.pretrained:
                        uploads.append((table, local.changed_rows()))
                table.defers = team.lockstep
                self.tables[name] = parameter
            team.owners[name] = weakref.ref(parameter)
            team.shapes[name] = None if name in self.tables else as_real(parameter).shape
            self.names[id(parameter)] = name
        return uploads

    @staticmethod
    def _as_local(weight: TableWeight, exists: bool) -> LocalTable:
        table = weight.table
        if isinstance(table, LocalTable):
            return table
        if not exists and (copy := rescue(table)) is not None:
            return copy
        if not exists:
            warnings.warn(
                f"table {table.name!r} starts anew, as its servers are gone", stacklevel=5
            )
        return table.pretrained or LocalTable(table.settings)

    def _make_room(self, name: str, parameter: Tensor) -> bool:
        """Has the parameter that a new one replaces dropped if it must. Returns whether it was."""
        before = self._team.shapes[name]
        if isinstance(parameter, TableWeight) or before is None:
            raise InvalidArgumentError(f"an earlier table was named {name!r}; pass another name")
        shape = tuple(as_real(parameter).shape)
        if before == shape:
            return False

        def is_gone() -> bool | None:
            now = [info.shape for info in self._client.list() if info.name == name]
            return now in ([], [shape]) or None

        if self._team.lockstep:
            # A slower rank may still be reading the earlier one.
            Post(self._team, f"replace {name}").meet()
        if self._client.rank == 0 or not self._team.lockstep:
            with contextlib.suppress(NotFoundError):
                self._client.drop(name)
        self._team.await_result(f"rank 0 to replace {name}", is_gone)
        return True

    def _take_imported(self, table: RemoteTable, listed: Listing) -> None:
        """A state_dict that was imported has the table under the key of its weight."""
        info, settings = listed.get(f"{table.name}.weight"), table.settings
        if info is None or not info.trainable or info.shape[1:] != (settings.width,):
            return
        value = self._client.get(info.name, device="cpu")
        table.drop_edits()
        if isinstance(value, SelectedRows):
            table.load(Rows.sorted(value.rows, value.values))
        else:
            table.load(Rows(all_ids(len(value)), value))

    def _zero_old_padding(self, listed: Listing) -> None:
        """Release 1 left a row there that its model never read."""
        for table in self.remote_tables():
            trained = table.name in listed and listed[table.name].version > 1
            if trained and table.settings.padding is not None and not table.pretrained:
                self._client.delete_rows(table.name, [table.settings.padding])

    def _load_frozen(self, listed: Listing) -> None:
        """The servers may have trained what is frozen now, or have imported it."""
        tensors = [*self._model.named_parameters(), *self._model.named_buffers()]
        for path, tensor in tensors:
            info = listed.get(f"{self.scope}/" * bool(self.scope) + path)
            if id(tensor) in self.names or info is None or info.name in self._team.owners:
                continue
            if info.trainable and info.kind == "lod_tensor" and info.shape == as_real(tensor).shape:
                as_real(tensor).copy_(self._client.get(info.name, device="cpu"))
