"""Generated cases, each run by the safetensors library and by gpuferry, which must give the same outcome.

docs/safetensors.md lists the deliberate differences. The comments that start with "Difference" allow them.
"""

import collections
import contextlib
import math
import os
import pathlib
import random
import traceback

import gpuferry.safetensors as ours
import numpy
import pytest
import safetensors.torch as theirs
import torch
from generated_files import STORED, random_tensors, write_by_hand
from generated_models import Negating, build, tensors_of
from support import Daemon, new_folder, raw

pytestmark = pytest.mark.filterwarnings("ignore")

SEED, CASES = (int(os.environ.get(f"GPUFERRY_TEST_{it}", n)) for it, n in (("SEED", 1), ("CASES", 300)))


@pytest.fixture(scope="module")
def place():
    with new_folder() as folder, Daemon(folder) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFERRY_SOCKET", daemon.socket)
        yield folder
        ours.default_client().close()


def attempt(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        return error


def failed(outcome):
    return isinstance(outcome, Exception)


def assert_same(expected, actual, *context):
    if not (isinstance(actual, type(expected)) if failed(expected) else actual == expected):
        raise AssertionError(*context, expected, actual)


def traits(value, layout=True):
    """All that a program can see of a result."""
    if isinstance(value, dict):
        return type(value), {name: traits(it, layout) for name, it in value.items()}
    if isinstance(value, numpy.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    if not isinstance(value, torch.Tensor):
        return value
    dense = value.detach().to_dense().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    # The library's own backends disagree on whether an empty tensor can be resized.
    more = layout and not value.is_sparse and (value.stride(), value.numel() and can_resize(value))
    data = None if value.is_meta else hash(raw(dense.clone(memory_format=torch.contiguous_format).flatten()))
    return type(value), value.dtype, value.shape, value.device, value.requires_grad, more, data


def can_resize(tensor):
    return tensor.untyped_storage().resizable()


def contents(path):
    """The library gives empty tensors in a random order, so only the others' order is compared."""
    with theirs.safe_open(path, "pt") as file:
        tensors = file.get_tensors()
        return traits(tensors), [name for name, it in tensors.items() if it.numel()], file.metadata()


# Loading into a model.


def stored_state(seed, choose):
    """What a file for this model might hold: its own state, or one that has drifted from it."""
    source = build(seed, values=1)
    state = source.state_dict()
    state = {name: it for name, it in state.items() if isinstance(it, torch.Tensor)}
    state = {name: torch.ones(2, 2) if torch.nn.parameter.is_lazy(it) else it for name, it in state.items()}
    if choose.random() < 0.6 and not failed(ties := attempt(theirs._remove_duplicate_names, state)):
        state = {name: it for name, it in state.items() if name not in sum(ties.values(), [])}
    for name, tensor in state.items():
        tensor = torch.full(tensor.shape, 5.0) if tensor.is_meta else tensor.detach().to_dense()
        tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        state[name] = tensor if tensor.dtype in STORED else tensor.to(torch.complex64)
    if choose.random() < 0.3:
        state = {name: it for name, it in state.items() if not name.endswith("num_batches_tracked")}
    for _ in range(choose.choice([0, 0, 0, 1, 1, 3])):
        name = choose.choice(list(state) or ["weight"])
        tensor, prefix = state.get(name, torch.ones(1)), name.rpartition(".")[0] + "." * ("." in name)
        added = choose.choice(["new", "child.weight", "a.b", "_extra_state", "running_mean", "unusual", ""])
        changes = [
            {name: None},
            {name: None},
            {prefix + added: torch.ones(2)},
            {prefix + added: torch.ones(2)},
            {name: tensor.to(choose.choice([torch.float64, torch.bfloat16, torch.int32, torch.bool]))},
            {name: tensor.unsqueeze(0)},
            {it: torch.full_like(state[it], len(it)) for it in state if "head" in it or "view" in it},
            {it: state[it] + 1 for it in state if it.endswith("right")},
        ]
        state = {name: it for name, it in (state | choose.choice(changes)).items() if it is not None}
    return dict(choose.sample(list(state.items()), len(state)))


def load_with(load, seed, mode):
    """Returns a load's result or error, and what became of the model."""
    model = build(seed, values=2)
    before = {name: (it, it.is_inference() or it._version) for name, it in tensors_of(model).items()}
    with mode():
        result = attempt(load, model)
    after = {}
    for name, tensor in tensors_of(model).items():
        old, version = before.get(name, (None, None))
        is_new, is_modified = tensor is not old, tensor.is_inference() or tensor._version != version
        after[name] = traits(tensor, layout=False), tensor.is_sparse or tensor.stride(), is_new, is_modified
    return result, (after, model.calls), model


@contextlib.contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def can_hold(seed, stored, names):
    """Whether the model's tensors of these names, and those tied to them, can all hold the file's values."""
    state = (model := build(seed, values=2)).state_dict()
    if len(set(names)) < len(names) or not set(names) <= tensors_of(model).keys() & stored.keys():
        return False
    storages = {state[name].untyped_storage().data_ptr() for name in names}
    tied = [name for name in stored if name in state and not state[name].is_sparse]
    tied = [name for name in tied if state[name].untyped_storage().data_ptr() in storages]
    for name in tied:
        state[name].copy_(stored[name])
    return all(torch.equal(state[name], stored[name].to(state[name].dtype)) for name in tied)


def compare_load_model(seed, choose, folder):
    write_by_hand(path := folder / "f", stored := stored_state(seed, choose))
    strict = choose.random() < 0.6
    keywords = choose.choice([{}, {"backend": "pread"}, {"device": "cpu"}])
    mode = choose.choice([contextlib.nullcontext] * 5 + [swapping, torch.no_grad, torch.inference_mode])

    def run(library, strict=strict):
        return load_with(lambda model: library.load_model(model, path, strict, **keywords), seed, mode)

    def load_state_dict(model):
        model.state_dict()
        model.load_state_dict(theirs.load_file(path), strict=False)

    (expected, state, model), (actual, our_state, _) = run(theirs), run(ours)
    if failed(expected) and "_remove_duplicate_names" in "".join(traceback.format_tb(expected.__traceback__)):
        # Difference: the library refuses the model for how its tensors are stored. We may load it.
        if failed(actual):
            assert isinstance(actual, (RuntimeError, type(expected))) or "uninitialized" in str(actual)
        else:
            loaded = load_with(load_state_dict, seed, mode)
            assert our_state == loaded[1]
        return "unusual storage"
    if failed(expected) and strict:
        # Difference: a tied tensor may be stored under each of its names, if the copies are equal.
        names, *rest = run(theirs, strict=False)
        if not (failed(names) or names[0]) and attempt(can_hold, seed, stored, names[1]) is True:
            expected, state, model = (set(), []), *rest
    if not failed(expected):
        # Difference: a tensor that stays on the meta device is an error.
        left = [name for name, it in model.state_dict().items() if it.is_meta and name not in expected[0]]
        expected = RuntimeError("meta") if left else expected
    assert_same(expected, actual)
    # Difference: after an error, the model may be unchanged.
    if not failed(expected):
        assert our_state == state and type(actual) is tuple and type(actual[1]) is list
    return "refused" if failed(expected) else "loaded"


# Saving.


def assert_same_file(folder, expected, actual):
    assert_same(expected, actual)
    if not failed(expected):
        assert contents(folder / "ours") == contents(folder / "theirs")
    return "refused" if failed(expected) else "saved"


def compare_save_model(seed, choose, folder):
    given, force = (
        choose.choice([None, {}, {"format": "pt"}, {"z_head.weight": "mine"}]),
        choose.random() < 0.8,
    )

    def save(library, name):
        metadata = None if given is None else dict(given)
        library.save_model(build(seed, values=1), str(folder / name), metadata, force_contiguous=force)
        return metadata

    expected, actual = attempt(save, theirs, "theirs"), attempt(save, ours, "ours")
    if not failed(actual):
        state = build(seed, values=1).state_dict()
        # Difference: the library stores a conjugate's bytes as they are, and fails on some tied views.
        is_lazy_view = any(it.is_conj() or it.is_neg() for it in state.values())
        if is_lazy_view or (failed(expected) and "view" in build(seed, values=1).features):
            with theirs.safe_open(folder / "ours", "pt") as file:
                assert {*file.keys(), *(file.metadata() or ())} >= state.keys()
                assert all(torch.equal(it, state[name]) for name, it in file.get_tensors().items())
            return "unusual storage"
    if failed(expected) and failed(actual) and len(build(seed, values=1).features) + (not force) > 1:
        # With several faults, either may be found first.
        return "refused"
    return assert_same_file(folder, expected, actual)


class Dispatching(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, kinds, arguments=(), keywords=None):
        with torch._C._DisableTorchDispatch():
            return function(*arguments, **keywords or {})


def compare_save_file(seed, choose, folder):
    tensors, metadata, name = random_tensors(choose), choose.choice([None, {"a": "1", "é\n": ""}]), "{}"
    one = torch.arange(6.0)
    unusual = [torch.nn.Parameter(one), torch.nn.UninitializedParameter(), one.as_subclass(Negating), None]
    unusual += one[2:], one.cdouble(), one.to("meta"), one.to_sparse(), one.view(torch.float4_e2m1fn_x2)[0]
    unusual += one._make_subclass(Dispatching, one), one._make_wrapper_subclass(Dispatching, (2,)), [1]
    if (fault := choose.randrange(10)) < 3:
        tensors["unusual"] = choose.choice(unusual)
    elif fault == 3:
        tensors[choose.choice([1, None, b"w", "\ud800"])] = one
    elif fault == 4:
        metadata = choose.choice([{"a": 1}, {1: "a"}, {"a": None}, {"a": "\ud800"}, ["a"], "a"])
    elif fault == 5:
        name = choose.choice(["none/{}", "f/{}", "{}" + "x" * 300, "{}\0", ""])
    tensors = choose.choice([dict, dict, collections.OrderedDict, dict, lambda it: list(it.items())])(tensors)
    as_path = choose.choice([str, pathlib.Path])
    expected, actual = (
        attempt(library.save_file, tensors, as_path(folder / name.format(who)), metadata)
        for library, who in ((theirs, "theirs"), (ours, "ours"))
    )
    return assert_same_file(folder, expected, actual)


# Reading files.

FIRST_ENTRY = '{"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}'
HEADER_EDITS = [
    *(lambda text, pad=pad: pad + text for pad in (" ", "\n", "\ufeff")),
    *(lambda text, pad=pad: text + pad for pad in (" ", "   ", "\t\r\n", "\0", "x")),
    *(
        lambda text, added=added: "{" + added + ", " * (text != "{}") + text[1:]
        for added in (
            '"__metadata__": null',
            '"__metadata__": {"k": "1", "k": "2"}',
            '"__metadata__": {"k": 1}',
            f'"a": {FIRST_ENTRY}',
            '"a": 1',
            '"array": ["U8", [0], [0, 0]]',
            '"array": ["U8", [0]]',
            f'"\\ud800": {FIRST_ENTRY}',
        )
    ),
    *(
        lambda text, old=old, new=new: text.replace(old, new, 1)
        for old, new in (
            *(('"dtype"', f'{it}, "dtype"') for it in ('"x": [{}], "x": 1', '"x": NaN', '"dtype": "U8"')),
            *(('"shape": [', f'"shape": [{it}, ') for it in ("1", "2", "1.0", "-1", "true", '"1"')),
            ('"data_offsets": [0', '"data_offsets": [1'),
            ('"dtype": "', '"dtype": "X'),
            ('"shape"', '"size"'),
        )
    ),
]


def compare_load_file(seed, choose, folder):
    tensors, path = random_tensors(choose), folder / choose.choice(["f", "f", "f.json"])
    edit = choose.choice(HEADER_EDITS) if choose.random() < 0.5 else str
    write_by_hand(path, tensors, edit, choose.choice([None, {}, {"a": "b"}]))
    arguments = {"filename": choose.choice([str, pathlib.Path])(path)}
    bad = {
        "filename": [*(f"{path}{it}" for it in ("x", "x.json", "/x", "\0", "x" * 300)), "", 3, None],
        "device": ["cpu", None, "gpu", "cuda:x", "cuda:0:0", -1, 1.0, 0, "cuda:1", numpy.int64(1)],
        "backend": ["mmap", "read", "", 1],
    }
    if edit is str and choose.random() < 0.6:
        arguments |= {(name := choose.choice(sorted(bad))): choose.choice(bad[name])}

    def load(library):
        loaded = library.load_file(**arguments)
        order = [name for name, it in loaded.items() if it.numel()]
        on_host = {name: it if it.is_cpu else (it.device, raw(it)) for name, it in loaded.items()}
        return traits(on_host), order, [it._version for it in loaded.values()]

    assert_same(expected := attempt(load, theirs), attempt(load, ours))
    return "refused" if failed(expected) else "loaded"


def random_index(choose):
    def bound():
        return choose.choice([None, None, 0, 1, 2, 3, 5, 6, -1, -2, -9, 1 << 40])

    def item():
        unusual = [None, True, 1.0, [], [0, 1], numpy.int64(1), torch.tensor(0), torch.tensor([1]), 1 << 40]
        unusual += [
            slice(1.0, None),
            slice(None, None, -1),
            slice(None, None, 0),
            slice(numpy.int32(1), None),
        ]
        step = choose.choice([None, None, 1, 2, 3])
        usual = [choose.randint(-4, 5), slice(None), slice(bound(), bound(), step), ...]
        return choose.choice(unusual) if choose.random() < 0.1 else choose.choices(usual, [2, 2, 4, 1])[0]

    return item() if choose.random() < 0.3 else tuple(item() for _ in range(choose.randrange(4)))


def compare_slices(file, our_file, name, choose, is_indexed_by_torch, whole):
    lazy, our_lazy = file.get_slice(name), our_file.get_slice(name)
    assert (our_lazy.get_shape(), our_lazy.get_dtype()) == (lazy.get_shape(), lazy.get_dtype())
    for index in (random_index(choose) for _ in range(8)):
        items = index if isinstance(index, tuple) else (index,)
        slices = [it for it in items if isinstance(it, slice)]
        if not is_indexed_by_torch and any(0 <= (it.stop or 0) < (it.start or 0) for it in slices):
            # The library's subtraction overflows, and it may abort the process.
            continue
        expected, actual = attempt(lazy.__getitem__, index), attempt(our_lazy.__getitem__, index)
        if failed(expected) and not is_indexed_by_torch:
            is_out_of_range = "out of bounds" in str(expected) and math.prod(whole.shape)
            if not (failed(actual) or is_out_of_range):
                # Difference: these modes also take any other index that PyTorch takes.
                integers = tuple(int(it) if isinstance(it, (bool, torch.Tensor)) else it for it in items)
                is_basic = not any(it is None or isinstance(it, list) for it in items)
                by_torch = whole[integers if is_basic else index]
                expected = by_torch if isinstance(actual, torch.Tensor) else by_torch.numpy().copy()
            elif isinstance(expected, (OverflowError, TypeError)):
                # The library stops at a bound that it cannot convert, and we report any other fault.
                expected = Exception()
        # Difference: a slice is contiguous.
        if isinstance(actual, numpy.ndarray) and not failed(expected):
            expected, actual = expected.copy(), actual.copy()
        assert_same(traits(expected, layout=False), traits(actual, layout=False), index)


def compare_safe_open(seed, choose, folder):
    # Difference: we can slice F4 and read it with any backend, which the library cannot.
    tensors = {name: it for name, it in random_tensors(choose).items() if STORED[it.dtype] != "F4"}
    tensors = {name: it for name, it in tensors.items() if it.dim() < 64}
    tensors["grid"] = torch.arange(150).view(5, 6, 5)
    write_by_hand(path := folder / "f", tensors, metadata=choose.choice([None, {}, {"a": "b"}]))
    framework = choose.choice(["pt", "pt", "pt", "torch", "pytorch", "np", "np", "numpy", "tensor", 1])
    keywords = choose.choice([{}, {"backend": "pread"}, {"device": None}])
    keywords = {"device": 0} if framework == "numpy" and choose.random() < 0.5 else keywords
    file, our_file = (attempt(it.safe_open, path, framework, **keywords) for it in (theirs, ours))
    if failed(file):
        assert_same(file, our_file)
        return "refused"

    def compare(call):
        assert_same(traits(attempt(call, file)), traits(attempt(call, our_file)))

    calls = [
        lambda it: it.keys(),
        lambda it: [name for name in it.offset_keys() if tensors[name].numel()],
        lambda it: (it.metadata() or {}).clear() or it.metadata(),
        lambda it: it.get_slice("none"),
        lambda it: it.get_tensor(1),
        *(lambda it, name=name: it.get_tensor(name) for name in [*tensors, "none"]),
    ]
    if framework in ("pt", "torch"):
        calls.append(lambda it: it.get_tensors())
    with file, our_file:
        for call in calls:
            compare(call)
        is_indexed_by_torch = framework in ("pt", "torch", "pytorch") and "backend" not in keywords
        for name in "grid", choose.choice(list(tensors)):
            if not failed(attempt(file.get_tensor, name)):
                compare_slices(file, our_file, name, choose, is_indexed_by_torch, tensors[name])
    for call in calls:
        compare(call)
    return "read"


# Each comparison, with its share of the cases and the outcomes that it must reach.
COMPARISONS = {
    compare_load_model: (0.45, {"loaded", "refused"}),
    compare_save_model: (0.15, {"saved", "refused"}),
    compare_save_file: (0.1, {"saved", "refused"}),
    compare_load_file: (0.2, {"loaded", "refused"}),
    compare_safe_open: (0.1, {"read"}),
}


@pytest.mark.timeout(300 + CASES)
@pytest.mark.parametrize("compare", COMPARISONS, ids=lambda it: it.__name__)
def test_generated_cases_match_the_library(place, compare):
    share, needed = COMPARISONS[compare]
    outcomes, failures = collections.Counter(), []
    for seed in range(SEED, SEED + max(round(CASES * share), 20)):
        try:
            outcomes[compare(seed, random.Random(f"case {seed}"), place)] += 1
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[1:3]
            lines = ", ".join(str(it.lineno) for it in where)
            failures.append(f"GPUFERRY_TEST_SEED={seed}, lines {lines}: {error!r:.400}")
    print(dict(outcomes))
    if failures:
        pytest.fail(f"{len(failures)} cases differ:\n" + "\n".join(failures[:30]), pytrace=False)
    assert needed <= outcomes.keys()
