"""The embedding tables, divided among the ranks as sharding.py decides."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.dlrm.settings import STRIP
from mlperf_train.benchmarks.dlrm.sharding import shard
from mlperf_train.errors import InputError
from mlperf_train.interface.local_module import LocalModule
from mlperf_train.ops.adagrad import Bags
from mlperf_train.parallel.world import World

BLOCK_ROWS = 2**18  # Tables are drawn and saved in blocks of this many rows.


class Tables(LocalModule):
    """Maps a batch's indices, [samples, lookups], to the sums of their rows, [samples, tables x width].

    An index counts modulo its table's rows. This rank's pieces lie one above another in `weights`.
    """

    def __init__(self, rows: Sequence[int], lookups: Sequence[int], width: int, backend: Backend) -> None:
        super().__init__()
        self._rows, self._lookups, self._width = rows, lookups, width
        self._device, self._dtype, self._kernels = backend.device, backend.compute_dtype, backend.table_kernels()
        self._mark_step = backend.mark_step
        self._seed = int(torch.randint(2**62, ()))
        self._passes: list[tuple[Tensor, Tensor, Tensor]] = []  # The keys, routes and sums since the last update.

    def place(self, world: World) -> None:
        self._world, self._sharding = world, shard(self._rows, self._lookups, self._width, world.size)
        sharding, tables = self._sharding, [self._sharding.tables_of(rank) for rank in range(world.size)]
        own = tables[world.rank]
        *firsts, total = accumulate((self._rows[table] for table in own), initial=0)
        self._first_rows = dict(zip(own, firsts, strict=True))
        self._lookups_of, self._pieces_of = sharding.totals(self._lookups), list(map(len, tables))

        starts = [0, *accumulate(self._lookups)]
        sent = [(column, table) for each in tables for table in each for column in range(*starts[table : table + 2])]
        self._sent_columns = self._indices([column for column, _ in sent])
        self._moduli = self._indices([[self._rows[table]] for _, table in sent])
        self._offsets = self._indices([self._first_rows[table] for table in own for _ in range(self._lookups[table])])
        self._bags = Bags.of_sizes([self._lookups[table] for table in own], self._device)
        before = [0, *accumulate(self._pieces_of)]
        pieces = [(rank, table) for table, holders in enumerate(sharding.holders) for rank in holders]
        self._places = self._indices([(before[r], len(tables[r]), tables[r].index(table)) for r, table in pieces])

        self._require_memory(sum(sharding.totals(self._rows)) * world.placement.local_size / world.size)
        self.weights = torch.empty(total, sharding.width, device=self._device)
        self.squares = torch.zeros_like(self.weights)
        self._draw()

    def forward(self, indices: Tensor) -> Tensor:
        world, samples, width = self._world, len(indices), self._sharding.width
        lookups, pieces = self._lookups_of[world.rank], self._pieces_of[world.rank]
        sent = indices.T.index_select(0, self._sent_columns) % self._moduli
        received = self._exchange(sent, self._lookups_of, [lookups] * world.size)
        keys = received.view(world.size, lookups, samples).transpose(1, 2) + self._offsets
        keys = keys.reshape(world.size * samples, lookups).contiguous()
        if pieces:
            own = self._kernels.pool(self.weights, keys, self._bags, self._dtype).view(-1, width)
        else:
            own = self.weights.new_empty(0, width, dtype=self._dtype)
        sums = self._exchange(own, [samples * pieces] * world.size, [samples * count for count in self._pieces_of])
        routes = self._routes(samples)
        sums = (sums.index_select(0, routes) if world.size > 1 else sums).view(samples, -1)
        if torch.is_grad_enabled():  # The backward pass stops here, and `update` takes the gradient further.
            self._passes.append((keys, routes, sums.requires_grad_()))
        return sums

    def update(self, scale: float, rate: Tensor, options: Mapping[str, Any]) -> None:
        passes, self._passes = self._passes, []
        keys = _joined([keys for keys, _, _ in passes])
        gradients = _joined([self._own_gradient(routes, sums) for _, routes, sums in passes])
        if keys.numel():
            self._kernels.update(
                self.weights, self.squares, keys, self._bags, gradients, scale, rate, options["epsilon"]
            )

    def reset_optimizer(self) -> None:
        self.squares.zero_()

    def shards(self) -> dict[str, Tensor]:
        return {"weights": self.weights, "squares": self.squares}

    def blocks(self, shard: Tensor) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
        for table in self._first_rows:
            for number, block in enumerate(self._piece(table, shard).split(BLOCK_ROWS)):
                yield str(table), (number * BLOCK_ROWS, self._first_column(table)), block

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for table, rows in enumerate(self._rows):
            yield str(table), self._gathered(table, range(rows), range(self._world.size))

    def save(self, folder: Path) -> None:
        blocks = (
            (table, first, self._gathered(table, range(rows)[first : first + BLOCK_ROWS], range(1)))
            for table, rows in enumerate(self._rows)
            for first in range(0, rows, BLOCK_ROWS)
        )
        try:
            for table, first, block in blocks if self._world.rank == 0 else ():
                folder.mkdir(parents=True, exist_ok=True)
                with (folder / f"{table}.npy").open("ab") as file:
                    if first == 0:
                        header = {"descr": "<f4", "fortran_order": False, "shape": (self._rows[table], self._width)}
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(block.cpu().numpy().data)
        except OSError:
            deque(blocks, maxlen=0)  # The other ranks go on sending.
            raise
        deque(blocks, maxlen=0)

    def _piece(self, table: int, shard: Tensor) -> Tensor:
        return shard[self._first_rows[table] :][: self._rows[table]]

    def _first_column(self, table: int) -> int:
        return self._sharding.holders[table].index(self._world.rank) * self._sharding.width

    def _own_gradient(self, routes: Tensor, sums: Tensor) -> Tensor:
        """Send each piece's gradient back the way that its sum came."""
        assert sums.grad is not None
        world, samples, width = self._world, len(sums), self._sharding.width
        gradient, pieces = sums.grad.reshape(-1, width), self._pieces_of[world.rank]
        if world.size > 1:
            gradient = torch.empty_like(gradient).index_copy_(0, routes, gradient)
        own = self._exchange(gradient, [samples * count for count in self._pieces_of], [samples * pieces] * world.size)
        return own.view(world.size * samples, pieces, width)

    def _routes(self, samples: int) -> Tensor:
        """Return where each sample's pieces are among the sums that arrive, which are ordered by rank."""
        before, stride, slot = self._places.unbind(1)
        return (before * samples + slot + torch.arange(samples, device=self._device)[:, None] * stride).flatten()

    def _exchange(self, sent: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        """The counts are rows of `sent`. They follow from the shapes, so the host never waits for the device."""
        if self._world.size == 1:
            return sent
        received = sent.new_empty(sum(from_each), sent.shape[1])
        dist.all_to_all_single(received, sent.contiguous(), from_each, to_each)
        return received

    def _gathered(self, table: int, rows: range, receivers: range) -> Tensor:
        """Return these rows of a table on the receiving ranks, and no columns of them elsewhere."""
        rank, ranks, holders = self._world.rank, range(self._world.size), self._sharding.holders[table]
        own = self._piece(table, self.weights)[rows.start : rows.stop] if rank in holders else self.weights[:0]
        to_each = [len(own) * (each in receivers) for each in ranks]
        from_each = [len(rows) * (each in holders and rank in receivers) for each in ranks]
        pieces = self._exchange(own.repeat(len(receivers), 1), to_each, from_each)
        return pieces.view(len(pieces) // len(rows), len(rows), own.shape[1]).transpose(0, 1).flatten(1).contiguous()

    def _draw(self) -> None:
        """Each strip of each block has a generator of its own, so the values do not depend on who holds them."""
        for name, (row, column), block in self.blocks(self.weights):
            bound = self._rows[int(name)] ** -0.5
            for first in range(0, block.shape[1], STRIP):
                generator = np.random.default_rng([self._seed, int(name), row, column + first])
                values = torch.from_numpy(generator.random((len(block), STRIP), np.float32))
                block[:, first : first + STRIP].copy_(values.mul_(2 * bound).sub_(bound))
            self._mark_step()

    def _require_memory(self, rows_on_this_node: float) -> None:
        """Linux would grant the memory, and kill a process once it is filled."""
        needed, present = 2 * 4 * self._sharding.width * rows_on_this_node, psutil.virtual_memory().total
        if self._device.type == "cpu" and needed > present:
            raise InputError(
                f"the tables and their accumulators take {needed / 2**30:,.0f} GiB on this node, which has "
                f"{present / 2**30:,.0f}. Set MAX_TABLE_ROWS, or use more nodes."
            )

    def _indices(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
