"""Trains a classifier with a custom layer, and the same model in plain PyTorch: python examples/train_rbf.py"""

import copy

import torch

import tcjit as tc


@tc.define
def radial(X, Centre, Width):
    """
    Dist(n, m) +=! gap * gap where gap = (X(n, d) - Centre(m, d)) * Width(m, d)
    Y(n, m) = exp(-Dist(n, m))
    """


def plain_radial(x, centre, width):
    return (-((x[:, None] - centre) * width).square().sum(2)).exp()


class Classifier(torch.nn.Module):
    def __init__(self, features=8, units=32, classes=3):
        super().__init__()
        self.embed, self.head = torch.nn.Linear(2, features), torch.nn.Linear(units, classes)
        self.centre = torch.nn.Parameter(torch.randn(units, features) / 2)
        self.width = torch.nn.Parameter(torch.full((units, features), 0.5))

    def forward(self, points, layer):
        return self.head(layer(self.embed(points), self.centre, self.width))


def train(model, layer, points, labels, steps):
    optimiser, losses = torch.optim.Adam(model.parameters(), lr=0.03), []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(points, layer), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def loss_curves(device, steps):
    torch.manual_seed(0)
    points = torch.randn(512, 2).to(device)
    rings = (points.norm(dim=1) / 0.8).long().clamp(max=2)
    model = Classifier().to(device)
    return [train(copy.deepcopy(model), layer, points, rings, steps) for layer in (radial, plain_radial)]


if __name__ == "__main__":
    ours, theirs = loss_curves("cuda" if torch.cuda.is_available() else "cpu", steps=100)
    print("step   tcjit  PyTorch")
    for step in range(0, 100, 11):
        print(f"{step:4} {ours[step]:7.4f} {theirs[step]:8.4f}")
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-4)
    print(radial.grad())
