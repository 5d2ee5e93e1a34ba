"""The stub, the extension and the package, kept in step."""

import ast
import inspect
import pathlib

import pytest
import tensorverbs
from tensorverbs import _native

STUB = ast.parse(pathlib.Path(tensorverbs.__file__).with_name("_native.pyi").read_text())


def defined_in(scope):
    """The last of several overloads is the general one."""
    return {it.name: it for it in scope.body if isinstance(it, ast.FunctionDef | ast.ClassDef)}


CLASSES = {name: it for name, it in defined_in(STUB).items() if isinstance(it, ast.ClassDef) and name[0] != "_"}


def parameters_of(declared):
    given, make = declared.args, inspect.Parameter
    positional = [(it, make.POSITIONAL_ONLY) for it in given.posonlyargs]
    positional += [(it, make.POSITIONAL_OR_KEYWORD) for it in given.args]
    listed = list(zip(positional, [None] * (len(positional) - len(given.defaults)) + given.defaults))
    listed += [((given.vararg, make.VAR_POSITIONAL), None)] if given.vararg else []
    listed += [((it, make.KEYWORD_ONLY), default) for it, default in zip(given.kwonlyargs, given.kw_defaults)]
    return [make(it.arg, kind, default=value.value if value else make.empty) for (it, kind), value in listed]


def assert_same_parameters(declared, real):
    """The stub has the names, kinds and defaults of the real function, where that shows its defaults."""
    stub, real = (
        [it for it in parameters if it.name not in ("self", "cls")]
        for parameters in (parameters_of(declared), inspect.signature(real).parameters.values())
    )
    assert [(it.name, it.kind) for it in stub] == [(it.name, it.kind) for it in real], declared.name
    for ours, theirs in zip(stub, real):
        assert ours.default == theirs.default or (theirs.default is ... and ours.default is not ours.empty), ours


def test_the_module_has_what_the_stub_has():
    functions = {name: it for name, it in defined_in(STUB).items() if isinstance(it, ast.FunctionDef)}
    assert {name for name in vars(_native) if not name.startswith("__")} == {*functions, *CLASSES}
    for name, declared in functions.items():
        assert_same_parameters(declared, getattr(_native, name))


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_has_what_its_stub_has(name):
    real, members = getattr(_native, name), defined_in(CLASSES[name])
    # Python shows the buffer protocol as methods only from 3.12.
    unlisted = {*dir(object), "__module__", "__weakref__", "__buffer__", "__release_buffer__"}
    assert set(vars(real)) - unlisted == set(members) - unlisted
    for member, declared in members.items():
        if "property" in map(ast.unparse, declared.decorator_list):
            assert inspect.isgetsetdescriptor(getattr(real, member)), member
        elif member == "__new__":
            assert_same_parameters(declared, real)
        elif member != "__buffer__":
            assert_same_parameters(declared, getattr(real, member))


@pytest.mark.parametrize("name", sorted(set(tensorverbs.__all__) - {"__version__"}))
def test_what_is_public_has_a_docstring(name):
    public = getattr(tensorverbs, name)
    members = [it for member, it in getattr(public, "__dict__", {}).items() if callable(it) or member != "rank"]
    members = [it for it in members if not getattr(it, "__name__", "_").startswith("_")]
    assert [it for it in [public, *members] if not it.__doc__] == []


def test_an_operation_is_generic_at_run_time():
    assert tensorverbs.Operation[int].__args__ == (int,)
