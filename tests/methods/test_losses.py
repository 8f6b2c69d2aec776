"""Each method's loss against lightly's, or the formula written out, in value and in gradient."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from lightly import loss as peer
from lightly.loss.swav_loss import sinkhorn
from lightly.models.modules import NNMemoryBankModule
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.nn import functional as F

from sslnb.data.loading.batch import Batch
from sslnb.methods.base import Task
from sslnb.methods.names import METHODS, find_method
from sslnb.models.build import build_trunk
from sslnb.settings import Settings
from sslnb.training.plan import make_plan

N, DIM = 12, 16
TASK = Task(image_size=16, images=48, batch_size=N, steps=1000, classes=("a", "b"), preset="quick")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def make(name, task=TASK, **args):
    kind = find_method(name)
    trunk, trunk_args = kind.default_trunk("quick", 16) or ("convnet", {"widths": [8, 16], "strides": [2, 2]})
    return kind(build_trunk(trunk, image_size=16, trunk_args=trunk_args), task, **args).train()


def batch_for(method, **position):
    views = [torch.randn(N, 3, view.size, view.size) for view in method.views()]
    return Batch.of(views, torch.arange(N) % 2, **{"progress": 0.5} | position)


def embeddings(views, dim=DIM):
    "Views that resemble each other, as they do in training."
    return list((0.5 * torch.randn(N, dim) + 0.5 * torch.randn(views, N, dim)).requires_grad_())


def assert_same(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs.squeeze(), rtol=1e-5, atol=1e-6)
    found, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)])
        for loss in (ours, theirs)
    )
    assert expected.norm() > 0 and (found - expected).norm() < 1e-4 * expected.norm()


def test_simclr():
    method, z = make("simclr", temperature=0.3), embeddings(2)
    assert_same(method.loss(z, batch_for(method)), peer.NTXentLoss(0.3)(*z), z)


@pytest.mark.parametrize("local_views", [0, 3])
def test_swav(local_views):
    method, z = make("swav", dim=DIM, local_views=local_views), embeddings(2 + local_views)
    weight = method.centres.weight
    scores = [F.normalize(view, dim=1) @ F.normalize(weight, dim=1).T for view in z]
    assert_same(
        method.loss(z, batch_for(method)),
        peer.SwaVLoss(sinkhorn_epsilon=method.epsilon)(scores[:2], scores[2:]),
        [*z, weight],
    )


@pytest.mark.parametrize("queue", [0, 2 * N])
def test_moco(queue):
    "lightly's loss for one image at a time, with the batch's other keys and the queue as its memory bank."
    method = make("moco", dim=DIM, queue=queue, temperature=0.2)
    reference, older = peer.NTXentLoss(0.2, memory_bank_size=(N - 1 + queue, DIM)), method.keys.rows.clone()
    for _ in range(4):  # twice round the queue
        queries, keys, losses = embeddings(2), [F.normalize(key.detach(), dim=1) for key in embeddings(2)], []
        for q, k in zip(queries, keys, strict=True):
            for i in range(N):
                reference.memory_bank.bank = torch.cat([k[:i], k[i + 1 :], older])
                losses.append(reference(q[[i]], k[[i]]))
        assert_same(method.loss((queries, keys), batch_for(method)), sum(losses) / len(losses), queries)
        older = torch.cat([older, keys[0]])[N:]


def test_moco_cannot_find_the_key_by_a_trace_of_its_batch():
    "Embeddings that tell only which batch they are from do no better than a guess among that batch."
    method = make("moco", dim=DIM, queue=4 * N, temperature=0.01)
    for trace in torch.eye(DIM)[:3]:
        views = [trace.expand(N, DIM)] * 2
        assert method.loss((views, views), batch_for(method)).item() == pytest.approx(math.log(N), abs=1e-3)


def test_moco_takes_its_keys_from_the_other_view():
    method = make("moco", predictor=False)  # at the start, teacher and student are equal
    queries, keys = method(batch_for(method))
    torch.testing.assert_close(queries, keys[::-1])


def test_nnclr():
    method, bank = make("nnclr", dim=DIM, queue=2 * N, temperature=0.1), NNMemoryBankModule((2 * N, DIM))
    bank.bank.copy_(method.support.rows)
    for _ in range(4):
        z1, z2, p1, p2 = inputs = embeddings(4)
        second, first = bank(z2.detach()), bank(z1.detach(), update=True)
        theirs = (peer.NTXentLoss(0.1)(first, p2) + peer.NTXentLoss(0.1)(second, p1)) / 2
        assert_same(method.loss(((p1, p2), torch.cat([z1, z2])), batch_for(method)), theirs, inputs)


@pytest.mark.parametrize(("name", "offset", "scale"), [("simsiam", 0, 0.5), ("byol", 4, 2)])
def test_simsiam_and_byol(name, offset, scale):
    method, cosine = make(name), peer.NegativeCosineSimilarity()
    p1, p2, z1, z2 = inputs = embeddings(4)
    theirs = offset + scale * (cosine(p1, z2.detach()) + cosine(p2, z1.detach()))
    assert_same(method.loss(((p1, p2), (z1, z2)), batch_for(method)), theirs, inputs)


@pytest.mark.parametrize("dim", [4, 512])
def test_barlow(dim):
    method, z = make("barlow", redundancy=0.01, scale=0.5), embeddings(2, dim)
    assert_same(method.loss(z, batch_for(method)), 0.5 * peer.BarlowTwinsLoss(0.01)(*z), z)


@pytest.mark.parametrize("dim", [4, 512])
def test_vicreg(dim):
    method, z = make("vicreg", invariance=20, variance=10, covariance=3), embeddings(2, dim)
    assert_same(method.loss(z, batch_for(method)), peer.VICRegLoss(20, 10, 3)(*z), z)


def test_lejepa(monkeypatch):
    method, z = make("lejepa", dim=DIM, regularise=0.05), embeddings(5)
    batch, reference = batch_for(method), peer.LeJEPALoss(0.05, sigreg_num_vectors=method.slices)
    monkeypatch.setattr(reference.sigreg, "_generate_unit_vectors", lambda *_, **__: method.directions(batch))
    assert_same(method.loss(z, batch), reference(local_proj=torch.stack(z[2:]), global_proj=torch.stack(z[:2])), z)
    assert not torch.equal(method.directions(batch), method.directions(batch_for(method, step=1)))


def test_dino():
    method = make("dino", prototypes=DIM, teacher_temperature=(0.04, 0.07), centring="mean")
    reference = peer.DINOLoss(DIM)
    for progress, temperature in [(0, 0.04), (0.1, 0.05), (0.9, 0.07)]:  # the centre moves in between
        scores, taught = embeddings(5), [view.detach() for view in embeddings(2)]
        ours = method.loss((scores, taught), batch_for(method, progress=progress))
        assert_same(ours, reference(taught, scores, teacher_temp=temperature), scores)


def test_dino_with_sinkhorn():
    method = make("dino", prototypes=DIM, centring="sinkhorn", teacher_temperature=(0.04, 0.04))
    scores, taught = embeddings(4), [view.detach().tanh() for view in embeddings(2)]
    targets = [sinkhorn(view, epsilon=0.04) for view in taught]
    pairs = [F.cross_entropy(scores[w] / 0.1, targets[v]) for v in range(2) for w in range(4) if w != v]
    assert_same(method.loss((scores, taught), batch_for(method)), sum(pairs) / 6, scores)


def test_deepclusterv2_predicts_the_clusters_of_the_epoch_before():
    task = Task(16, images=2 * N, batch_size=N, steps=1000)
    method = make("deepclusterv2", task, dim=DIM, prototypes=3, clusterings=2, temperature=0.1)
    remembered = torch.zeros(2 * N, DIM)
    for step in range(4):
        batch, z = batch_for(method, step=step), embeddings(3)
        batch.indices = (torch.arange(N) + N * (step % 2)).flip(0)
        if step < 3:  # step 2 clusters for the last time
            remembered[batch.indices] = F.normalize(sum(F.normalize(view, dim=1) for view in z[:2]), dim=1).detach()
        ours = method.loss(z, batch)
    plainly = 0
    for centroids in method.centroids:
        clusters = torch.cdist(remembered, centroids).argmin(1)
        means = torch.stack([remembered[clusters == k].mean(0) for k in range(3)])
        torch.testing.assert_close(centroids, F.normalize(means, dim=1))
        for view in z:
            odds = (F.cosine_similarity(view[:, None], centroids[None], dim=2) / 0.1).exp()
            plainly -= (odds[range(N), clusters[batch.indices]] / odds.sum(1)).log().mean() / 6
    assert_same(ours, plainly, z)


@pytest.mark.parametrize("normalise", [False, True])
def test_mae(normalise):
    method = make("mae", normalise_patches=normalise)
    batch = batch_for(method)
    painted, shown, hidden = outputs = method(batch)
    assert shown.shape == (N, 4) and torch.cat([shown, hidden], 1).sort().values.tolist() == [list(range(16))] * N
    errors, changed = [], batch.views[0].clone()
    for image in range(N):
        for guess, place in zip(painted[image], hidden[image].tolist(), strict=True):
            where = image, slice(None), *(slice(4 * at, 4 * at + 4) for at in divmod(place, 4))
            patch, changed[where] = batch.views[0][where].flatten(1).T, 9
            patch = (patch - patch.mean()) / (patch.var() + 1e-6).sqrt() if normalise else patch
            errors.append((guess - patch).square().mean())
    assert_same(method.loss(outputs, batch), sum(errors) / len(errors), [painted])
    assert torch.equal(method(Batch.of([changed]))[0], painted), "hidden pixels must not reach the network"


def test_mae_with_nothing_hidden_runs_the_trunk_as_extraction_does():
    method, images = make("mae"), torch.randn(N, 3, 16, 16)
    expected = method.trunk.net.fc_norm(method.trunk.net.forward_features(images))
    for segments in (0, 2):
        method.trunk.checkpoint_activations(segments)
        torch.testing.assert_close(method._encode(images, torch.arange(16).repeat(N, 1)), expected)


def test_rotnet():
    method = make("rotnet").eval()
    batch, plainly = batch_for(method), 0
    images = batch.views[0]
    for turns in range(4):
        plainly -= method.head(method.trunk(images)).softmax(1)[:, turns].log().mean() / 4
        images = images.transpose(2, 3).flip(2)
    assert_same(method.loss(method(batch), batch), plainly, list(method.parameters()))


def test_supervised():
    method, (logits,) = make("supervised", label_smoothing=0.2), embeddings(1, 2)
    batch = batch_for(method)
    plainly = -((0.8 * F.one_hot(batch.labels) + 0.1) * logits.softmax(1).log()).sum(1).mean()
    assert_same(method.loss([logits], batch), plainly, [logits])


@pytest.mark.parametrize("name", METHODS)
def test_every_parameter_gets_a_gradient_and_evaluation_changes_nothing(name):
    method = make(name)
    batch = batch_for(method, progress=0)
    method.loss(method(batch), batch).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in method.parameters() if p.requires_grad)
    before, batch = deepcopy(method.eval().state_dict()), batch_for(method)
    batch.indices += TASK.images  # held-out images have numbers of their own
    assert math.isfinite(method.loss(method(batch), batch).item())
    torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", METHODS)
def test_a_step_reads_nothing_back_from_the_device(name):
    "Fake tensors have no values, so whatever would make the host wait for a GPU fails on them."
    method = make(name)
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = batch_for(method)
        loss = method.loss(method(batch), batch)
        method.after_step(0.5)
        with pytest.raises(DataDependentOutputException):
            loss.item()


@pytest.mark.parametrize("name", ["moco", "byol", "dino"])
def test_only_dino_keeps_its_teacher(name):
    method = make(name)
    assert method.trained_trunk is (method.teacher[0] if name == "dino" else method.trunk)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_pretrained_trunk_keeps_its_statistics_and_so_does_its_teacher(pretrained):
    method = make("dino", replace(TASK, pretrained=pretrained))
    method(batch_for(method))
    for trunk in (method.trunk, method.trained_trunk):
        assert trunk.net.block1[1].running_mean.any() != pretrained
    assert method.head.project[1].running_mean.any()


def test_stochastic_depth_reaches_the_student_and_not_the_teacher():
    trunk = build_trunk("test_vit", image_size=16, trunk_args={"drop_path_rate": 0.5, "depth": 2})
    method = find_method("dino")(trunk, TASK).train()
    batch = batch_for(method)
    (scores, taught), (scores_again, taught_again) = method(batch), method(batch)
    assert torch.equal(taught[0], taught_again[0]) and not torch.equal(scores[0], scores_again[0])


def test_mae_keeps_the_positions_of_a_users_transformer():
    net = build_trunk("test_vit", image_size=16, trunk_args={"depth": 1}).net
    method = find_method("mae")(build_trunk(net, image_size=16), TASK)
    assert torch.equal(method.trunk.net.pos_embed, net.pos_embed)


def test_mae_chooses_a_transformer_and_refuses_a_resnet(shapes):
    given = {"data": str(shapes), "method": "mae", "preset": "quick", "image_size": 16}
    assert len(make_plan(Settings(**given, trunk_args={"depth": 1})).method.trunk.net.blocks) == 1
    with pytest.raises(ValueError, match="plain vision transformer, and resnet18 is not"):
        make_plan(Settings(**given, trunk="resnet18"))
    with pytest.raises(ValueError, match="Use image_size=16"):
        make_plan(Settings(**given | {"image_size": 17}))
