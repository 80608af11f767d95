import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megamm.losses.distillation import online_distillation
from megamm.losses.divergence import Divergence
from megamm.losses.head import Head
from megamm.losses.offline_distillation import offline_distillation
from megamm.losses.top_k import TopK, linear_top_k
from megamm.objectives.distillation.flags import DIVERGENCES
from tests.losses.test_cross_entropy import LargestTensor
from tests.support.launch import launch


class Case:
    def __init__(self, tokens, student=2101, teacher=2101, sharpness=1.0):
        torch.manual_seed(0)
        self.hidden = torch.randn(tokens, 8, requires_grad=True)
        self.weight = torch.randn(student, 8, requires_grad=True)
        self.teacher = sharpness * torch.randn(tokens, 12), Head.whole(torch.randn(teacher, 12))
        self.targets, self.upstream = torch.randint(student, (tokens,)), torch.randn(2, tokens)
        self.student, self.shared = (self.hidden, Head.whole(self.weight), self.targets), min(student, teacher)

    def teacher_logprobs(self, temperature):
        return (self.teacher[0].double() @ self.teacher[1].weight[: self.shared].double().T / temperature).log_softmax(
            1
        )

    def exact(self, kind, temperature, ids=None):
        """On full logits in fp64. With `ids`, all other ids are one bucket."""
        logits = self.hidden.double() @ self.weight.double().T
        p, q = self.teacher_logprobs(temperature).exp(), (logits[:, : self.shared] / temperature).softmax(1)
        if ids is not None:
            p, q = (torch.cat([x.gather(1, ids), x.scatter(1, ids, 0).sum(1, keepdim=True)], 1) for x in (p, q))

        def kl(a, b):
            return (a * (a / b).log()).sum(1)

        pairs = {"forward-kl": [(p, q)], "reverse-kl": [(q, p)], "jsd": [(p, (p + q) / 2), (q, (p + q) / 2)]}[kind]
        return F.cross_entropy(logits, self.targets, reduction="none"), sum(kl(*pair) for pair in pairs) / len(pairs)

    def gradients(self, losses):
        """Of each loss apart, so that the cross-entropy's cannot hide an error in the divergence's."""
        inputs = self.hidden, self.weight
        return [
            gradient
            for loss, upstream in zip(losses, self.upstream, strict=True)
            for gradient in torch.autograd.grad(loss, inputs, upstream.to(loss.dtype), retain_graph=True)
        ]

    def assert_equal(self, ours, exact, reduce=lambda gradient: None):
        for value, wanted in zip(ours, exact, strict=True):
            torch.testing.assert_close(value, wanted.float(), rtol=1e-5, atol=0)
        for gradient, wanted in zip(self.gradients(ours), self.gradients(exact), strict=True):
            reduce(gradient)
            assert (gradient - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(("tokens", "student", "teacher"), [(0, 50, 50), (1, 50, 57), (600, 2101, 2003)])
def test_online_equals_the_formulas_on_full_logits(kind, tokens, student, teacher):
    case = Case(tokens, student, teacher)
    ours = online_distillation(*case.student, *case.teacher, Divergence(case.shared, kind, 2.0))
    case.assert_equal(ours, case.exact(kind, 2.0))


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize(("tokens", "sharpness"), [(0, 1), (600, 1), (20, 12)])
def test_offline_equals_the_formulas_with_one_tail_bucket(kind, tokens, sharpness):
    case = Case(tokens, teacher=2003, sharpness=sharpness)
    top = linear_top_k(*case.teacher, 16, 1.5)
    assert sharpness == 1 or top.tail.min() < math.log(1e-12)
    ours = offline_distillation(*case.student, top, Divergence(case.shared, kind, 1.5))
    case.assert_equal(ours, case.exact(kind, 1.5, top.ids))


@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize("teacher", [293, 300, 311])
def test_offline_with_the_whole_vocabulary_equals_online(kind, teacher):
    case = Case(9, 300, teacher)
    top, options = linear_top_k(*case.teacher, teacher, 0.7), Divergence(case.shared, kind, 0.7)
    for stored in (top, TopK.with_remainder(top.ids, top.logprobs)):
        online = online_distillation(*case.student, *case.teacher, options)
        case.assert_equal(offline_distillation(*case.student, stored, options), online)


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_tokens_with_fewer_entries_or_none(kind):
    case = Case(6, 50, 50)
    wide, narrow = (linear_top_k(*case.teacher, k) for k in (7, 3))
    top = TopK.join([wide[:2], TopK.with_remainder(narrow.ids, narrow.logprobs)[2:4], TopK.unknown(2)])
    assert (top.ids >= 0).any(1).tolist() == [True] * 4 + [False] * 2
    (cross_entropy, first), (_, second) = (case.exact(kind, 1.0, one.ids) for one in (wide, narrow))
    wanted = cross_entropy, torch.cat([first[:2], second[2:4], torch.zeros(2)])
    case.assert_equal(offline_distillation(*case.student, top, Divergence(50, kind)), wanted)


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_a_student_whose_tail_is_tiny_and_a_teacher_whose_tail_is_zero(kind):
    case = Case(5, 50, 50)
    case.hidden.data *= 10
    top = linear_top_k(*case.student[:2], 20)
    ids = top.ids
    logprobs = case.teacher_logprobs(1.0)
    stored = TopK(ids, logprobs.gather(1, ids).float(), logprobs.scatter(1, ids, -math.inf).logsumexp(1).float())
    assert top.tail.max() < math.log(1e-9)
    case.assert_equal(offline_distillation(*case.student, stored, Divergence(50, kind)), case.exact(kind, 1.0, ids))
    certain = TopK(case.targets[:, None], torch.zeros(5, 1), torch.full((5,), -math.inf))
    losses = offline_distillation(*case.student, certain, Divergence(50, kind))
    assert all(value.isfinite().all() for value in (*losses, *case.gradients(losses)))


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_a_teacher_equal_to_the_student_gives_zero(kind):
    case, options = Case(40), Divergence(2101, kind, 2.0)
    assert not online_distillation(*case.student, *case.student[:2], options)[1].any()
    top = linear_top_k(*case.student[:2], 16, 2.0)
    assert offline_distillation(*case.student, top, options)[1].abs().max() < 1e-12


def test_top_k_equals_that_of_full_logits():
    case = Case(600, sharpness=4)
    top, exact = linear_top_k(*case.teacher, 16, 2.0), case.teacher_logprobs(2.0)
    torch.testing.assert_close(top.logprobs, exact.topk(16).values.float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(top.logprobs, exact.gather(1, top.ids).float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(top.tail, exact.scatter(1, top.ids, -math.inf).logsumexp(1).float())


def test_no_tensor_of_tokens_times_vocabulary_is_made_and_a_sink_takes_the_gradient():
    case = Case(1000, 5001, 5001)
    with LargestTensor() as largest:
        top = linear_top_k(*case.teacher, 8)
        for loss, teacher in ((online_distillation, case.teacher), (offline_distillation, [top])):
            sink, others = torch.ones(5001, 8), (case.targets, *teacher, Divergence(5001, "jsd"))
            sum(loss(case.hidden, Head(case.weight, range(5001), main_grad=sink), *others)).sum().backward()
            assert case.weight.grad is None
            (wanted,) = torch.autograd.grad(sum(loss(*case.student[:2], *others)).sum(), case.weight)
            torch.testing.assert_close(sink, wanted + 1)
    assert largest.elements < 1.05 * 2**21 < 1000 * 5001 / 2


def on_a_rank(folder):
    dist.init_process_group("gloo")
    rank, group = dist.get_rank(), dist.group.WORLD
    case = Case(7, student=100, teacher=60)  # The last rank holds padding, and nothing of the teacher.
    rows = range(34 * rank, min(34 * rank + 34, 100))
    held = case.teacher[1].weight[rows.start : rows.stop]
    teacher = case.teacher[0], Head(held, range(rows.start, rows.start + len(held)), group)
    top = linear_top_k(*teacher, 40, 2.0)
    assert torch.equal(top.ids, case.teacher_logprobs(2.0).topk(40).indices)
    for kind in DIVERGENCES:
        head = Head(F.pad(case.weight, (0, 0, 0, 2))[rows.start : rows.start + 34], rows, group)
        student = case.hidden, head, case.targets
        options = Divergence(60, kind, 2.0)
        case.assert_equal(online_distillation(*student, *teacher, options), case.exact(kind, 2.0), dist.all_reduce)
        offline = offline_distillation(*student, top, options)
        case.assert_equal(offline, case.exact(kind, 2.0, top.ids), dist.all_reduce)
    dist.destroy_process_group()


def test_three_ranks_that_share_the_vocabulary_equal_one(tmp_path):
    launch(on_a_rank, tmp_path, ranks=3).succeeded()
