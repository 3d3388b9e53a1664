"""Seeded modules for the comparison with the safetensors library: plain ones, and every unusual kind."""

import functools
import random
import types

import torch
from torch import nn

LAYERS = [
    lambda n: nn.Linear(n, 3),
    lambda n: nn.Linear(2, n, bias=False).half(),
    lambda n: nn.Embedding(n * 40_000 if n == 4 else n, 2),
    lambda n: nn.Conv2d(2, n, 2).to(memory_format=torch.channels_last),
    lambda n: nn.LayerNorm(n).bfloat16(),
    lambda n: nn.BatchNorm1d(n),
    lambda n: nn.BatchNorm2d(n, track_running_stats=False),
    lambda n: nn.InstanceNorm1d(n, affine=True),
    lambda n: nn.InstanceNorm2d(n, track_running_stats=True),
    lambda n: nn.LSTM(n, 2),
    lambda n: nn.MultiheadAttention(2 * n, 2),
    lambda n: nn.ParameterList([torch.zeros(n), torch.zeros(())]),
    lambda n: nn.ParameterDict({"a": torch.zeros(0, n), "b": torch.zeros(n).double()}),
    lambda n: nn.ReLU(),
]
FEATURES = {}


def feature(function):
    """Registers a function that makes a module unusual. The module has a `weight` of shape (4, 4)."""
    FEATURES[function.__name__] = function
    return function


def doubled(state):
    return {name: tensor * 2 if name.endswith("weight") else tensor for name, tensor in state.items()}


def override(module, choose, **methods):
    """Overrides methods on the instance, in a subclass, or in a base that comes late in the MRO."""
    kind, place = type(module), choose.randrange(3)
    if place == 0 and "get_extra_state" not in methods:
        vars(module).update({name: types.MethodType(it, module) for name, it in methods.items()})
    elif place == 1 and kind is not nn.Module:
        module.__class__ = type("Mixed", (kind, type("Base", (nn.Module,), methods)), {})
    else:
        module.__class__ = type("Derived", (kind,), methods)


@feature
def own_load_state_dict(root, module, choose):
    @functools.wraps(nn.Module.load_state_dict)
    def load(self, state, strict=True):
        return nn.Module.load_state_dict(self, doubled(state), strict)

    override(choose.choice([root, root, module]), choose, load_state_dict=load)


@feature
def loads_by_assignment(root, module, choose):
    def load(self, state, strict=True):
        return nn.Module.load_state_dict(self, state, strict, assign=True)

    override(root, choose, load_state_dict=load)
    if choose.random() < 0.5 and "unusual_child" not in root.features:
        root.to("meta")


@feature
def own_load_from_state_dict(root, module, choose):
    def load(self, state, *rest):
        nn.Module._load_from_state_dict(self, doubled(state), *rest)

    override(module, choose, _load_from_state_dict=load)


@feature
def own_state_dict(root, module, choose):
    def state_dict(self, **keywords):
        state = nn.Module.state_dict(self, **keywords)
        state[keywords.get("prefix", "") + "alias"] = self.weight.detach()
        return state

    def save(self, state, prefix, keep_vars):
        state[prefix + "weight"] = self.weight.detach() + 1

    override(module, choose, **choose.choice([{"state_dict": state_dict}, {"_save_to_state_dict": save}]))


@feature
def extra_state(root, module, choose):
    def keep(self, state):
        root.calls.append(state.tolist())

    state = choose.choice([torch.tensor([7]), torch.tensor([7]), {"step": 7}])
    override(module, choose, get_extra_state=lambda self: state, set_extra_state=keep)


@feature
def load_hook(root, module, choose):
    def rename(_, state, prefix, *rest):
        state[prefix + "old"] = state.pop(prefix + "weight", torch.ones(1))

    before = [rename, lambda _, state, *rest: state.update(doubled(state))]
    after = [lambda _, names: names.missing_keys.clear(), lambda _, names: root.calls.append(repr(names))]
    if choose.random() < 0.5:
        module.register_load_state_dict_pre_hook(choose.choice(before))
    else:
        module.register_load_state_dict_post_hook(choose.choice(after))


@feature
def save_hook(root, module, choose):
    def add_alias(_, state, prefix, metadata):
        state[prefix + "zeta"] = state[prefix + "weight"]

    if choose.random() < 0.5:
        module.register_state_dict_pre_hook(lambda it, *rest: it.register_buffer("late", torch.ones(1)))
    else:
        module.register_state_dict_post_hook(add_alias)


@feature
def tied(root, module, choose):
    name, how = choose.choice(["a_head", "z_head"]), choose.randrange(3)
    root.add_module(name, module if how == 0 and module is not root else nn.Linear(4, 4))
    if how == 1:
        getattr(root, name).weight = module.weight
    elif how == 2:
        getattr(root, name).weight = nn.Parameter(module.weight.data)


@feature
def view(root, module, choose):
    weight = module.weight.data
    views = [weight[1], weight[0, 0], weight.reshape(-1), weight.t(), weight[:, 1], weight.view(torch.int32)]
    root.register_buffer(choose.choice(["a_view", "z_view"]), choose.choice(views))


@feature
def parts_of_a_buffer(root, module, choose):
    flat = torch.zeros(12)
    pairs = [flat.split(6), (flat[:8], flat[4:]), (flat[::2], flat[1::2]), (flat[2:], flat[2:])]
    for name, part in zip(("left", "right"), choose.choice(pairs)):
        module.register_buffer(name, part)


@feature
def two_storages_on_one_memory(root, module, choose):
    memory = bytearray(32)
    for name in choose.sample(["outer", "inner"], 2):
        offset = 8 * (name == "inner")
        module.register_buffer(name, torch.frombuffer(memory, dtype=torch.float32, offset=offset))


@feature
def unusual_buffer(root, module, choose):
    def inference():
        with torch.inference_mode():
            return torch.zeros(2)

    makers = [
        lambda: torch.zeros(3).expand(2, 3),
        lambda: torch.zeros(3).expand(1, 3),
        lambda: torch.zeros(5).unfold(0, 3, 1),
        lambda: torch.zeros(2, 3).t(),
        lambda: torch.zeros(2, dtype=torch.complex64).conj(),
        lambda: torch._neg_view(torch.zeros(2)),
        lambda: torch.zeros(2, dtype=torch.complex128),
        lambda: torch.zeros(2, dtype=torch.bool),
        lambda: torch.zeros(2, dtype=torch.float8_e4m3fn),
        lambda: torch.zeros(2, requires_grad=True),
        lambda: torch.zeros(2).to_sparse(),
        lambda: torch.zeros(2).share_memory_(),
        lambda: torch.zeros(()),
        lambda: None,
        inference,
    ]
    module.register_buffer("unusual", choose.choice(makers)(), persistent=choose.random() < 0.9)


class Doubling(nn.Parameter):
    def copy_(self, source):
        return torch.Tensor.copy_(self, source * 2)

    def module_load(self, other, assign=False):
        return other * 3


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), keywords=None):
        if function is torch.Tensor.copy_:
            arguments = arguments[0], -arguments[1]
        return super().__torch_function__(function, kinds, arguments, keywords or {})


@feature
def tensor_subclass(root, module, choose):
    if choose.random() < 0.5:
        module.scale = Doubling(torch.zeros(3))
    else:
        module.register_buffer("shift", torch.zeros(3).as_subclass(Negating))


@feature
def reparametrized(root, module, choose):
    wrappers = [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
    module.wrapped = choose.choice([*wrappers, nn.utils.spectral_norm])(nn.Linear(3, 3))


@feature
def unusual_child(root, module, choose):
    makers = [lambda: None, lambda: nn.LazyLinear(2), lambda: nn.Linear(2, 2, device="meta")]
    module.add_module("child", choose.choice(makers)())


@feature
def frozen(root, module, choose):
    module.weight.requires_grad_(False)


def tensors_of(model):
    """Every parameter and buffer that has been made, whatever the model's methods and hooks say."""
    named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
    return {name: tensor for name, tensor in named if not nn.parameter.is_lazy(tensor)}


def build(seed, values):
    """The seed decides the model's structure, and `values` what its tensors hold."""
    choose = random.Random(seed)
    torch.manual_seed(values)
    root, linear = nn.Linear(4, 4), [nn.Linear(4, 4) for _ in range(2)]
    layers = [choose.choice(LAYERS)(choose.randint(1, 4)) for _ in range(choose.randrange(4))]
    root.body = choose.choice([nn.ModuleList, lambda it: nn.Sequential(*it)])([linear[0], *layers])
    root.body.append(nn.ModuleDict({"deep": linear[1]}))
    root.calls, root.features = [], choose.sample(sorted(FEATURES), choose.choice([0, 1, 1, 1, 2, 2, 3]))
    for name in sorted(root.features, key=lambda name: name == "loads_by_assignment"):
        FEATURES[name](root, choose.choice([root, *linear]), choose)
    for tensor in tensors_of(root).values():
        if not (tensor.is_meta or tensor.is_sparse or tensor.is_inference() or 0 in tensor.stride()):
            torch.Tensor.copy_(tensor.data, torch.randint(1, 9, tensor.shape))
    return root
