"""What it means for answers to agree with a reference, in f32 on a CPU and rounded on CUDA."""

import copy
from statistics import mean

import torch
from binary import DEVICE

TOLERANCE = 1e-3


def overlap(answers, expected):
    return mean(len(got.keys() & want.keys()) / len(want) for got, want in zip(answers, expected))


def errors(answers, expected):
    pairs = zip(answers, expected)
    return [abs(got[sid] - want[sid]) for got, want in pairs for sid in got.keys() & want.keys()]


def assert_ranked(answers, expected):
    for got, want in zip(answers, expected, strict=True):
        assert list(got.values()) == sorted(got.values(), reverse=True)
        assert len(got) == len(want)


def assert_same(answers, expected, report):
    """The same SIDs with the same scores. Only a tie with the last place may go either way."""
    report(overlap=overlap(answers, expected), max_error=max(errors(answers, expected)))
    assert_ranked(answers, expected)
    assert max(errors(answers, expected)) <= TOLERANCE
    for got, want in zip(answers, expected):
        for sid in got.keys() ^ want.keys():
            assert abs((got | want)[sid] - min(want.values())) <= TOLERANCE


def through_fp8(matrix):
    """Rounds to FP8, with a scale for each row."""
    scales = matrix.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((matrix / scales).to(torch.float8_e4m3fn).float() * scales).to(matrix.dtype)


def in_low_precision(model, fp8):
    """A copy in bf16. With `fp8`, all its projections but the head round both operands to that."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():  # Buffers, such as rotary frequencies, stay in f32.
        parameter.data = parameter.data.to(torch.bfloat16)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):  # It needs its statistics in its gain's type.
            module.to(torch.bfloat16)
    for module in model.base_model.modules() if fp8 else []:
        if isinstance(module, torch.nn.Linear):
            module.weight.data = through_fp8(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: through_fp8(*inputs))
    return model


def assert_agrees(answers, search, model, bind, caps, report, fp8=False):
    """`bind(model, i)` is the model with request i's context, and `caps[i]` is its beam."""
    requests = range(len(answers))
    expected = [search.rank(bind(model, i), caps[i]) for i in requests]
    if DEVICE == "cpu":
        return assert_same(answers, expected, report)

    rounded = in_low_precision(model, fp8)
    exact = [search.score(bind(model, i), answers[i]) for i in requests]
    peer_scores = [search.score(bind(rounded, i), answers[i]) for i in requests]
    peer_answers = [search.rank(bind(rounded, i), caps[i]) for i in requests]
    error, peer_error = mean(errors(answers, exact)), mean(errors(peer_scores, exact))
    found, peer_found = overlap(answers, expected), overlap(peer_answers, expected)
    report(overlap=found, torch_overlap=peer_found, error=error, torch_error=peer_error)
    assert_ranked(answers, expected)
    assert overlap(exact, answers) == 1, "some SID is not one that the search can return"
    assert error <= 1.5 * peer_error
    assert found >= min(0.95, peer_found - 0.03)
