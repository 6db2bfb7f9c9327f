import dataclasses
import itertools
import pickle

from varprep.base.frozen import frozen


def declared_with(decorator):
    @decorator
    class Span:
        start: int
        tags: tuple = ()
        note: str = dataclasses.field(default="", compare=False, repr=False)

    @decorator
    class Turn(Span):
        role: str = "user"

    return [Span(1), Span(1, note="x"), Span(2), Span(1, ("a",)), Turn(1), Turn(1, role="tool"), Turn(1), 1]


def test_values_compare_hash_and_print_as_those_of_a_frozen_dataclass():
    def behaviour(values):
        equal = [first == second for first, second in itertools.product(values, repeat=2)]
        return equal, len(set(values)), list(map(repr, values)), dataclasses.asdict(values[5])

    assert behaviour(declared_with(frozen)) == behaviour(declared_with(dataclasses.dataclass(frozen=True)))


@frozen(kw_only=True, eq=False)
class Handle:
    path: str

    def __repr__(self):
        return f"<{self.path}>"


def test_a_class_keeps_its_own_methods_and_may_compare_by_identity():
    handle = Handle(path="a")
    assert handle != dataclasses.replace(handle)
    assert repr(pickle.loads(pickle.dumps(handle))) == "<a>"
