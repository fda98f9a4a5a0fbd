"""Writes the sizes of a family of graphs as formulas in a few variables.

A size is known by its column: its values in each of the members. Equal columns are one size. A size is a product only
where two views of one storage show it to be, and else a variable of its own, so `L + 1` is unrelated to `L`.
Each later graph is checked against the formulas, so a wrong guess costs a compile and never a wrong answer.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch_pjrt._cache import Cache
from torch_pjrt._ir.array_types import InputTypes
from torch_pjrt._ir.graph import Graph, Statement
from torch_pjrt._ir.plans import Constraint, OpPlan
from torch_pjrt._ir.views import BOXED, View, fits_in_box
from torch_pjrt._passes.numbers import differing, picker
from torch_pjrt._shapes import costs, shardings
from torch_pjrt._shapes.bounded import Form, Storage, grouped
from torch_pjrt._shapes.formulas import Formula, Shape, shape_at

Column = tuple[int, ...]
Columns = tuple[Column, ...]


class Unbounded(Exception):
    """It says why a graph has no bounded form."""

    def __init__(self, reason: str, position: int, rigid_ops: Iterable[str] = ()) -> None:
        """`rigid_ops` are those in the way that are planned for one shape at a time."""
        super().__init__(reason)
        self.position, self.rigid_ops = position, frozenset(rigid_ops)


class Member(NamedTuple):
    graph: Graph
    numbers: Sequence[Any]
    types: InputTypes


def changes(column: Column) -> bool:
    return len(set(column)) > 1


class _Variables:
    def __init__(self, is_varying: Callable[[Column], bool]) -> None:
        self.is_varying = is_varying
        self.columns: dict[Column, int] = {}
        self.ratios: dict[Column, tuple[Columns, Columns]] = {}  # how to work out those that no plan has
        self._factors: dict[Column, list[Column]] = {}

    def learn_from(self, shapes: Iterable[Columns]) -> dict[Column, list[Column]]:
        """They are shapes of one storage. A dimension of one that spans several of another is their product.

        Returns the factors of those dimensions, in the order that they have in this storage.
        """
        shapes, found = list(shapes), dict[Column, list[Column]]()
        tails = {_product(shape[start:]): shape[start:] for shape in shapes for start in range(len(shape))}
        cuts, atoms = sorted(tails), list[Column]()
        for inner, outer in itertools.pairwise(cuts):
            if any(large % small or large == small for small, large in zip(inner, outer)):
                return found
            atoms.append(tuple(map(operator.floordiv, outer, inner)))
            self.ratios.setdefault(atoms[-1], (tails[outer], tails[inner]))
        for shape in shapes:
            for dim, column in enumerate(shape[:-1]):
                spanned = atoms[cuts.index(_product(shape[dim + 1 :])) : cuts.index(_product(shape[dim:]))]
                if len(spanned) > 1 and self.is_varying(column):
                    found.setdefault(column, spanned[::-1])
        self._factors = found | self._factors
        return found

    def factors_within(self, column: Column, found: dict[Column, list[Column]]) -> Shape:
        """Batch by length and length by batch are one size, but a storage in the wrong order needs a gather."""
        if column in found and sorted(found[column]) == sorted(self._factors[column]):
            return tuple(factor for each in found[column] for factor in self.factors(each))
        return self.factors(column)

    def factors(self, column: Column) -> Shape:
        if column in self._factors:
            return tuple(factor for each in self._factors[column] for factor in self.factors(each))
        if self.is_varying(column):
            return (Formula(1, (self.columns.setdefault(column, len(self.columns)),)),)
        return (Formula(column[0]),)

    def formula(self, column: Column) -> Formula:
        return Formula.product(self.factors(column))


def _product(columns: Columns) -> Column:
    return tuple(map(math.prod, zip(*columns)))


def _as_columns(sizes: Sequence[int], like: Columns, varying: Sequence[Column]) -> Columns | None:
    """Return the last member's shape of a storage as one for all members, given another of its shapes."""
    options = [[*(c for c in varying if c[-1] == size), (size,) * len(like[-1])] for size in sizes if size > 1]
    shapes = ((*shape, like[-1]) for shape in itertools.islice(itertools.product(*options), 64))
    return next((shape for shape in shapes if _product(shape) == _product(like)), None)


class Fit:
    """The formulas for these members, of which the last is the example."""

    def __init__(self, members: Sequence[Member], is_varying: Callable[[Column], bool] = changes) -> None:
        self.example = graph = members[-1].graph
        self.varying_numbers = differing([member.numbers for member in members])
        # A flag costs nothing to pass, and is likely to change.
        self.varying_numbers |= {index for index, slot in enumerate(graph.slots) if slot.dtype == bool}
        firsts: dict[Hashable, int] = {}
        groups = [firsts.setdefault(plans, at) for at, plans in enumerate(zip(*(m.graph.plans for m in members)))]
        columns = {at: tuple(zip(*(p.sized.sizes for p in plans))) for plans, at in firsts.items()}  # type: ignore[attr-defined]
        rigid = [position for position in columns if graph.plans[position].sized.pattern.is_rigid]
        if resized := {at: graph.plans[at].name for at in rigid if changes(columns[at][0])}:
            raise Unbounded(f"{resized[min(resized)]} is made anew for each shape", min(resized), resized.values())
        columns |= dict.fromkeys(rigid, ())
        self._terms: dict[bool, list[Formula]] = {}
        self._works = Cache[tuple[Any, ...], int](64)
        variables, statements = _Variables(is_varying), list(graph.statements())
        storages = self._storages(statements, [columns[group] for group in groups], variables, members)
        formulas = {position: tuple(map(variables.formula, own)) for position, own in columns.items()}
        self.seen = list(variables.columns)  # each variable's values in the members
        self.inputs = {~source: storage for source, storage in storages.items() if source < 0}
        self.inputs_by_storage = grouped(self.inputs.items())
        self.sizes = [formulas[group] for group in groups]
        self._steady_offsets: dict[int, int] = {}
        self._boxes: dict[tuple[Shape, Shape, Shape], set[int]] = defaultdict(set)  # with the offsets' indices
        self.constrained: dict[int, Storage] = {}  # by position, the storages that vary and are given a sharding
        self.forms = [self._form(statement, members[-1].numbers, storages) for statement in statements]
        self._prepare_reading(groups, columns, formulas, variables)

    def _storages(
        self,
        statements: Sequence[Statement],
        columns: Sequence[Columns],
        variables: _Variables,
        members: Sequence[Member],
    ) -> dict[int, Storage]:
        """Return the storages whose size varies, by their first source."""
        seen: dict[int, dict[Columns, View]] = defaultdict(dict)  # each shape ends in the bytes of an element
        for statement, own in zip(statements, columns):
            if own and isinstance(statement.plan, OpPlan):
                for source, (view, numbers) in zip(self._origins(statement), statement.plan.by_view(own)):
                    if view.numel:
                        dims = [column for column in view.storage_shape(numbers) if column[0] > 1]
                        seen[source].setdefault((*dims, (view.dtype.itemsize,) * len(members)), view)
        varying = list(dict.fromkeys(filter(variables.is_varying, itertools.chain(*dict.fromkeys(columns)))))
        chosen = {}
        for source, views in seen.items():
            shape, view = max(views.items(), key=lambda item: item[1].is_whole)
            given = members[-1].types[~source] if source < 0 else None
            if given is not None and any(map(variables.is_varying, shape[:-1])):  # it should need no copy
                shape = _as_columns(given.sizes or given.shape, shape, varying) or shape
            chosen[source] = shape, view.dtype
        shapes = {source: (chosen[source][0], *views) for source, views in seen.items()}
        found = {each: variables.learn_from(each) for each in dict.fromkeys(shapes.values())}
        orders = {source: found[each] for source, each in shapes.items()}
        for statement in statements:  # a storage that is only seen flat is ordered as what it is computed from
            origins = [source for source in self._origins(statement) if source in orders]
            inherited = {column: order for source in origins[::-1] for column, order in orders[source].items()}
            orders.update({source: inherited | orders[source] for source in origins if source in statement.outputs})
        return {
            source: Storage(sum((variables.factors_within(c, orders[source]) for c in shape[:-1]), ()), dtype)
            for source, (shape, dtype) in chosen.items()
            if any(variables.formula(column).variables for each in seen[source] for column in each[:-1])
        }

    def _origins(self, statement: Statement) -> list[int]:
        """Return the storages of its operands, and then of its new tensors."""
        sources = (*statement.sources, *statement.outputs[len(statement.plan.written) :])
        return [self.example.origins.get(source, source) for source in sources]

    def _form(self, statement: Statement, numbers: Sequence[Any], storages: dict[int, Storage]) -> Form | None:
        plan, sizes, origins = statement.plan, self.sizes[statement.position], self._origins(statement)
        own = tuple(map(storages.get, origins))
        if not (any(own) or any(size.variables for size in sizes)):
            return None
        if plan.sized.pattern.is_rigid:
            raise Unbounded(f"{plan.name} is made anew for each shape", statement.position, [plan.name])
        if isinstance(plan, Constraint):
            if own[0] is None:
                raise Unbounded("a tensor is given a sharding, and nothing else is done with it", statement.position)
            self.constrained[statement.position] = own[0]
            return None
        assert isinstance(plan, OpPlan)
        offsets: list[int | None] = []
        for operand, (view, formulas) in zip(plan.operands, plan.by_view(sizes)):
            index = None if operand.offset_slot is None else statement.numbers[operand.offset_slot]
            offsets.append(0 if index is None else None if index in self.varying_numbers else numbers[index])
            if index is not None and index not in self.varying_numbers:
                self._steady_offsets[index] = numbers[index]
            if view.numel and view.reach == BOXED and (own[operand.index] or any(f.variables for f in formulas)):
                self._boxes[view.box(formulas)].add(-1 if index is None else index)
        return Form(plan, sizes, own, tuple(offsets), tuple(map(origins.index, origins[: len(plan.operands)])))

    def _prepare_reading(
        self, groups: list[int], columns: dict[int, Columns], formulas: dict[int, Shape], variables: _Variables
    ) -> None:
        rigid = [position for position in columns if self.example.plans[position].sized.pattern.is_rigid]
        self._pick_rigid, self._pick_sized = picker(rigid), picker([at for at in columns if at not in rigid])
        self._pick_firsts = picker(groups)
        places: dict[Column, int] = {}
        for place, column in enumerate(itertools.chain(*columns.values())):
            places.setdefault(column, place)
        self._ratios = [
            tuple(
                (math.prod(c[0] for c in side if c not in places), [places[c] for c in side if c in places])
                for side in (((column,), ()) if column in places else variables.ratios[column])
            )
            for column in variables.columns
        ]
        distinct: dict[Formula, int] = {}
        self._pick_sizes = picker([distinct.setdefault(f, len(distinct)) for f in itertools.chain(*formulas.values())])
        self._formulas = tuple(distinct)
        self._pick_steady = picker(self._steady_offsets)

    def variables_of(self, graph: Graph, numbers: Sequence[Any]) -> tuple[int, ...] | None:
        """Return the variables' values in a graph of the family, or None if the formulas do not hold for it."""
        plans = graph.plans
        if self._pick_firsts(plans) != plans or self._pick_rigid(plans) != self._pick_rigid(self.example.plans):
            return None
        sizes = tuple(itertools.chain.from_iterable([plan.sized.sizes for plan in self._pick_sized(plans)]))
        at = sizes.__getitem__
        sides = ([math.prod(map(at, places), start=factor) for factor, places in ratio] for ratio in self._ratios)
        values = tuple([above // below for above, below in sides])
        if min(values, default=0) < 2 or self._pick_sizes(shape_at(self._formulas, values)) != sizes:
            return None
        if self._pick_steady(numbers) != tuple(self._steady_offsets.values()):
            return None
        for formulas, indices in self._boxes.items():
            dims, lengths, steps = (shape_at(each, values) for each in formulas)
            offsets = {numbers[i] if i >= 0 else 0 for i in indices}
            if not all(fits_in_box(dims, lengths, steps, offset) for offset in offsets):
                return None
        return values

    def work_at(self, values: Sequence[int], products_skip_padding: bool) -> int:
        if (known := self._works.get(key := (products_skip_padding, *values))) is not None:
            return known
        if (terms := self._terms.get(products_skip_padding)) is None:
            terms = costs.terms_of_work(self.example.plans, self.sizes, products_skip_padding)
            self._terms[products_skip_padding] = terms
        return self._works.put(key, sum([term.at(values) for term in terms]))

    def would_gather(self, types: InputTypes, values: Sequence[int]) -> bool:
        """Return whether one of these inputs is split over a mesh along an axis that would be padded."""
        given = ((types[index], storage.shape) for index, storage in self.inputs.items())
        return any(each and shardings.is_split_where_it_varies(each, shape, values) for each, shape in given)
