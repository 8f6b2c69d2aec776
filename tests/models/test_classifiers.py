"""A classifier given as a trunk yields what goes into its last layer, or is refused."""

import pytest
import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models.resnet import BasicBlock

from sslnb.identity.code import name_of
from sslnb.models.build import build_trunk, trunk_from_spec

X = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def resnet(fc=None):
    net = models.ResNet(BasicBlock, [1, 1, 1, 1], num_classes=7).eval()
    net.fc = fc or net.fc
    return net


def input_of(net, path):
    "What the module at `path` is given, averaged if it is a map."
    given = []
    with net.get_submodule(path).register_forward_pre_hook(lambda _, args: given.append(args[0].clone())):
        net.eval()(X)
    return given[0] if given[0].ndim == 2 else given[0].mean((2, 3))


def assert_gives(net, expected):
    trunk = build_trunk(net, image_size=64).eval()
    assert_close(trunk(X), expected)
    again = trunk_from_spec(trunk.spec)
    again.load_state_dict(trunk.state_dict())
    assert_close(again.eval()(X), expected)
    assert trunk.train()(X).shape == expected.shape


@pytest.mark.parametrize(
    ("make", "last"),
    [
        (models.squeezenet1_1, "classifier.1"),
        (lambda: models.DenseNet(4, (1, 1), 8), "classifier"),
        (lambda: models.mobilenet_v3_small(width_mult=0.25), "classifier.3"),
        (lambda: models.mobilenet_v2(width_mult=0.1), "classifier.1"),
        (lambda: models.GoogLeNet(7, init_weights=False), "fc"),
        (lambda: models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)]), "classifier.2"),
        (lambda: models.VisionTransformer(64, 16, 1, 2, 8, 8, representation_size=6), "heads.head"),
        (lambda: models.SwinTransformer([4, 4], 8, [2], [2], [4, 4]), "head"),
    ],
)
def test_torchvisions_families(make, last):
    net = make()
    assert_gives(net, input_of(net, last))


@pytest.mark.parametrize(
    "head",
    [
        lambda: nn.Sequential(nn.Linear(512, 7), nn.LogSoftmax(1)),
        lambda: nn.Sequential(nn.Dropout(), nn.Sequential(nn.Linear(512, 7), nn.Sigmoid())),
        lambda: nn.Sequential(nn.Linear(512, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 7), nn.Softmax(1)),
    ],
)
def test_a_replaced_head_goes_whole(head):
    net = resnet(head())
    assert_gives(net, input_of(net, "fc"))


def test_hidden_layers_stay_whether_or_not_the_user_took_the_classifier_off():
    net = models.mobilenet_v3_small(width_mult=0.25)
    expected = input_of(net, "classifier.3")
    for last in (nn.Sequential(nn.Linear(expected.shape[1], 7), nn.LogSoftmax(1)), nn.Identity()):
        net.classifier[3] = last
        assert_gives(net, expected)


def test_wrappers_and_chains(tmp_path):
    class Renamed(models.ResNet):
        pass

    net, theirs = resnet(), timm.create_model("test_resnet").eval()
    renamed = Renamed(BasicBlock, [1, 1, 1, 1], num_classes=7)
    renamed.load_state_dict(net.state_dict())
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for wrapped in (
            nn.DataParallel(net),
            nn.parallel.DistributedDataParallel(net),
            torch.compile(nn.DataParallel(net), backend="eager"),
            torch.optim.swa_utils.AveragedModel(net),
            nn.Sequential(nn.Identity(), nn.Sequential(nn.DataParallel(net), nn.Softmax(1))),
            [net, nn.Sigmoid()],
            renamed,
        ):
            assert_gives(wrapped, input_of(net, "fc"))
    finally:
        dist.destroy_process_group()
    assert "res4" in build_trunk(nn.DataParallel(net), image_size=64).layer_names and net(X).shape == (2, 7)
    assert_gives(nn.DataParallel(theirs), input_of(theirs, "fc"))


def test_what_can_only_give_scores_is_refused():
    class Mine(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean((2, 3))).log_softmax(1)

    own = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 7)]
    frozen = nn.Sequential(*own, nn.Softmax(1)).requires_grad_(False)
    graph = torch.fx.symbolic_trace(resnet())
    for net in (Mine(3, 7), frozen, [*own, nn.Sigmoid()], [resnet(), nn.Linear(7, 2)], graph):
        with pytest.raises(ValueError, match="class scores"):
            build_trunk(net, image_size=64)
    assert build_trunk([resnet(nn.Identity()), nn.Linear(512, 9)], image_size=64).dim == 9


def test_an_earlier_run_rebuilds_the_trunk_that_it_trained():
    net = resnet(nn.Sequential(nn.Linear(512, 16), nn.ReLU(), nn.Linear(16, 7)))
    spec = build_trunk("convnet").spec | {"trunk": name_of(net)}
    assert trunk_from_spec(spec).dim == 16
