"""Convolutions in float32, to set beside cuDNN: `python measure.py --suite corpus.convolutions --tf32`."""

import torch
import torch.nn.functional as F

from .entry import Entry


def first(x):
    """A view of channels-last data, with the channels where PyTorch wants them."""
    return x.movedim(-1, 1)


def last(x):
    return x.movedim(1, -1)


def grouped_last(x, k):
    y = F.conv2d(first(x.flatten(3)), first(k.flatten(0, 1)), padding=1, groups=len(k))
    return last(y).unflatten(3, k.shape[:2])


def weight_gradient(x, g):
    return torch.nn.grad.conv2d_weight(x, (g.shape[1], x.shape[1], 3, 3), g, padding=1)


KINDS = {
    "network_convolution": [
        Entry(
            """def resnet_3x3(float(N,C,H,W) X, float(F,C,3,3) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n,c,h+p-1,w+q-1), 0) * K(f,c,p,q) where h in 0:H, w in 0:W
            }""",
            "N=64 C=64 H=56 W=56 F=64",
            lambda x, k: F.conv2d(x, k, padding=1),
        ),
        Entry(
            """def vgg_3x3_last(float(N,H,W,C) X, float(F,3,3,C) K, float(F) Bias) -> (Y) {
                Y(n,h,w,f) +=! pad(X(n,h+p-1,w+q-1,c), 0) * K(f,p,q,c) where h in 0:H, w in 0:W
                Y(n,h,w,f) = relu(Y(n,h,w,f) + Bias(f))
            }""",
            "N=32 H=28 W=28 C=256 F=512",
            lambda x, k, b: last(F.conv2d(first(x), first(k), b, padding=1).relu()),
            K=0.02,
        ),
        Entry(
            """def bottleneck_1x1(float(N,C,H,W) X, float(F,C) K) -> (Y) {
                Y(n,f,h,w) +=! X(n,c,h,w) * K(f,c)
            }""",
            "N=96 C=1024 H=14 W=14 F=256",
            lambda x, k: F.conv2d(x, k[..., None, None]),
        ),
        Entry(
            """def strided_1x1(float(N,C,H,W) X, float(F,C) K) -> (Y) {
                Y(n,f,h,w) +=! X(n, c, 2*h, 2*w) * K(f,c)
            }""",
            "N=48 C=256 H=56 W=56 F=512",
            lambda x, k: F.conv2d(x, k[..., None, None], stride=2),
        ),
        Entry(
            """def strided_3x3(float(N,C,H,W) X, float(F,C,3,3) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n, c, 2*h + p - 1, 2*w + q - 1), 0) * K(f,c,p,q)
                    where h in 0:(H+1)/2, w in 0:(W+1)/2
            }""",
            "N=30 C=96 H=75:7 W=100 F=200",
            lambda x, k: F.conv2d(x, k, stride=2, padding=1),
        ),
        Entry(
            """def stem_7x7_last(float(N,H,W,3) X, float(F,7,7,3) K) -> (Y) {
                Y(n,h,w,f) +=! pad(X(n, 2*h + p - 3, 2*w + q - 3, c), 0) * K(f,p,q,c) where h in 0:H/2, w in 0:W/2
            }""",
            "N=48 H=224:8 W=224:10 F=64",
            lambda x, k: last(F.conv2d(first(x), first(k), stride=2, padding=3)),
        ),
        Entry(
            """def few_channels_5x5(float(N,C,H,W) X, float(F,C,5,5) K, float(F) Bias) -> (Y) {
                Y(n,f,h,w) +=! X(n,c,h+p,w+q) * K(f,c,p,q)
                Y(n,f,h,w) += Bias(f)
            }""",
            "N=4 C=12 H=270 W=481 F=20",
            F.conv2d,
        ),
        Entry(
            """def dilated_3x3(float(N,C,H,W) X, float(F,C,3,3) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n, c, h + 4*p - 4, w + 4*q - 4), 0) * K(f,c,p,q) where h in 0:H, w in 0:W
            }""",
            "N=8 C=512 H=33 W=33 F=256",
            lambda x, k: F.conv2d(x, k, padding=4, dilation=4),
        ),
        Entry(
            """def two_groups_5x5(float(N,D,H,W) X, float(F,C,5,5) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n, f / (F/2) * C + c, h+p-2, w+q-2), 0) * K(f,c,p,q) where h in 0:H, w in 0:W
            }""",
            "N=64:2 D=96:6 C=48:3 H=27 W=27 F=256:8",
            lambda x, k: F.conv2d(x, k, padding=2, groups=2),
        ),
        Entry(
            """def grouped_3x3_last(float(N,H,W,G,C) X, float(G,F,3,3,C) K) -> (Y) {
                Y(n,h,w,g,f) +=! pad(X(n,h+p-1,w+q-1,g,c), 0) * K(g,f,p,q,c) where h in 0:H, w in 0:W
            }""",
            "N=64:2 H=28 W=28 G=4 C=56 F=56",
            grouped_last,
        ),
        Entry(
            """def depthwise_7x7(float(N,C,H,W) X, float(C,7,7) K, float(C) Bias) -> (Y) {
                Y(n,c,h,w) +=! pad(X(n,c,h+p-3,w+q-3), 0) * K(c,p,q) where h in 0:H, w in 0:W
                Y(n,c,h,w) += Bias(c)
            }""",
            "N=32 C=192 H=28 W=28",
            lambda x, k, b: F.conv2d(x, k[:, None], b, padding=3, groups=len(k)),
        ),
        Entry(
            """def depthwise_strided_last(float(N,H,W,C) X, float(C,3,3) K) -> (Y) {
                Y(n,h,w,c) +=! pad(X(n, 2*h + p - 1, 2*w + q - 1, c), 0) * K(c,p,q) where h in 0:H/2, w in 0:W/2
            }""",
            "N=32 H=112:8 W=112:10 C=96",
            lambda x, k: last(F.conv2d(first(x), k[:, None], stride=2, padding=1, groups=len(k))),
        ),
        Entry(
            """def speech_strided_1d(float(B,C,T) X, float(F,C,3) K) -> (Y) {
                Y(b,f,t) +=! pad(X(b, c, 2*t + k - 1), 0) * K(f,c,k) where t in 0:T/2
            }""",
            "B=8 C=768 T=3000:10 F=768",
            lambda x, k: F.conv1d(x, k, stride=2, padding=1),
        ),
        Entry(
            """def dilated_1d(float(B,C,T) X, float(F,C,7) K) -> (Y) {
                Y(b,f,t) +=! X(b, c, t + 3*k) * K(f,c,k)
            }""",
            "B=12 C=128 T=8191:25 F=128",
            lambda x, k: F.conv1d(x, k, dilation=3),
        ),
        Entry(
            """def video_3x3x3(float(N,C,T,H,W) X, float(F,C,3,3,3) K) -> (Y) {
                Y(n,f,t,h,w) +=! pad(X(n,c,t+r-1,h+p-1,w+q-1), 0) * K(f,c,r,p,q) where t in 0:T, h in 0:H, w in 0:W
            }""",
            "N=4:2 C=64:3 T=16:4 H=28:5 W=28:6 F=128:4",
            lambda x, k: F.conv3d(x, k, padding=1),
        ),
        Entry(
            """def strided_3d_last(float(N,D,H,W,C) X, float(F,3,3,3,C) K) -> (Y) {
                Y(n,d,h,w,f) +=! X(n, 2*d + r, 2*h + p, 2*w + q, c) * K(f,r,p,q,c)
            }""",
            "N=6:2 D=41 H=65 W=65:8 C=32:3 F=64:4",
            lambda x, k: last(F.conv3d(first(x), first(k), stride=2)),
        ),
        Entry(
            """def generator_4x4(float(N,C,H,W) X, float(C,F,4,4) K) -> (Y) {
                Y(n,f,h,w) +=! (i % 2 == 0 && j % 2 == 0 ? pad(X(n, c, i/2, j/2), 0) : 0.0) * K(c,f,p,q)
                    where h in 0:2*H, w in 0:2*W, i = h + 1 - p, j = w + 1 - q
            }""",
            "N=128:2 C=256 H=16 W=16 F=128",
            lambda x, k: F.conv_transpose2d(x, k, stride=2, padding=1),
        ),
        Entry(
            """def transposed_5x5_last(float(N,H,W,C) X, float(C,5,5,F) K) -> (Y) {
                Y(n,h,w,f) +=! i >= 0 && i < 2*H && i % 2 == 0 && j >= 0 && j < 2*W && j % 2 == 0
                    ? X(n, i/2, j/2, c) * K(c,p,q,f) : 0.0
                    where h in 0:2*H-1, w in 0:2*W-1, p in 0:5, q in 0:5, i = h + 2 - p, j = w + 2 - q
            }""",
            "N=8:2 H=32:4 W=48:5 C=192 F=128",
            lambda x, k: last(F.conv_transpose2d(first(x), first(k), stride=2, padding=2)),
        ),
        Entry(
            """def transposed_cropped(float(N,C,H,W) X, float(C,F,3,3) K, float(F) Bias) -> (Y) {
                Full(n,f,h,w) = 0.0 where n in 0:N, f in 0:F, h in 0:2*H+1, w in 0:2*W+1
                Full(n, f, 2*h + p, 2*w + q) += X(n,c,h,w) * K(c,f,p,q)
                Y(n,f,h,w) = relu(Full(n,f,h+1,w+1) + Bias(f)) where h in 0:2*H, w in 0:2*W
            }""",
            "N=16:2 C=128 H=45 W=60 F=64",
            lambda x, k, b: F.conv_transpose2d(x, k, b, stride=2, padding=1, output_padding=1).relu(),
        ),
        Entry(
            """def weight_gradient_3x3(float(N,C,H,W) X, float(N,F,H,W) G) -> (K) {
                K(f,c,p,q) +=! pad(X(n,c,h+p-1,w+q-1), 0) * G(n,f,h,w) where p in 0:3, q in 0:3
            }""",
            "N=64 C=128 H=28 W=28 F=128",
            weight_gradient,
        ),
    ]
}

WORKLOADS = [each for kind, entries in KINDS.items() for entry in entries for each in entry.workloads(kind, False)]
