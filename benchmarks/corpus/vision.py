"""Vision and graphics."""

import torch
import torch.nn.functional as F

from .entry import POSITIVE, UNIT, Entry, positions


def nchw(x):
    return x.permute(0, 3, 1, 2)


def nhwc(x):
    return x.permute(0, 2, 3, 1)


def windows(x, size):
    """Every square window over the last two axes."""
    return x.unfold(-2, size, 1).unfold(-2, size, 1)


def clamped(x, by):
    return F.pad(x, (by,) * 4, mode="replicate")


def bilateral(x):
    near, offset = windows(clamped(x, 3), 7), torch.arange(7, device=x.device, dtype=x.dtype) - 3
    weight = (-(offset[:, None] ** 2 + offset**2) / 8 - (near - x[..., None, None]) ** 2 / 0.5).exp()
    return (weight * near).sum((3, 4)) / weight.sum((3, 4))


def ssim(x, y):
    mx, my, xx, yy, xy = (F.avg_pool2d(each, 7, 1) for each in (x, y, x * x, y * y, x * y))
    return (
        (2 * mx * my + 0.01) * (2 * (xy - mx * my) + 0.03) / ((mx**2 + my**2 + 0.01) * (xx - mx**2 + yy - my**2 + 0.03))
    )


def stereo_cost(left, right):
    shifted = F.pad(right, (23, 0)).unfold(3, left.shape[3], 1).flip(3)
    return (left[:, :, :, None] - shifted).abs().sum(1).transpose(1, 2)


def template_match(image, patch):
    image = image[None, None]
    energy = F.conv2d(image * image, torch.ones_like(patch)[None, None])
    return (F.conv2d(image, patch[None, None]) / (energy * patch.square().sum()).sqrt())[0, 0]


def colour_table(image, table):
    cell = (image * 16).long()
    return table[cell[..., 0], cell[..., 1], cell[..., 2]]


def skinning(point, bone, weight, matrix):
    m = matrix.index_select(0, bone.flatten()).unflatten(0, bone.shape)
    return (((m[..., :3] * point[:, None, None]).sum(3) + m[..., 3]) * weight[..., None]).sum(1)


def disparity_warp(image, shift):
    left = positions(image, 3) + shift.floor().long()
    a, b = (image.gather(3, (left + k).clamp(0, image.shape[3] - 1)[:, None].expand_as(image)) for k in (0, 1))
    return torch.lerp(a, b, (shift - shift.floor())[:, None])


def back_project(sinogram, across, down):
    ray = (across[:, None] + down[:, :, None]).flatten(1).long() // 2
    return sinogram.gather(1, ray).mean(0).view(down.shape[1], -1)


def relative_bias(x, table):
    i = torch.arange(49, device=x.device)
    return x + table[i[:, None] // 7 - i // 7 + 6, i[:, None] % 7 - i % 7 + 6].permute(2, 0, 1)


KINDS = {
    "convolution": [
        Entry(
            """def stem_conv(float(N,3,H,W) X, float(F,3,7,7) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n, c, 2*h + p - 3, 2*w + q - 3), 0) * K(f,c,p,q) where h in 0:H/2, w in 0:W/2
            }""",
            "N=32 H=224:8 W=224:10 F=64",
            lambda x, k: F.conv2d(x, k, stride=2, padding=3),
        ),
        Entry(
            """def atrous_conv(float(N,C,H,W) X, float(F,C,3,3) K) -> (Y) {
                Y(n,f,h,w) +=! K(f,c,p,q) * pad(X(n, c, h + 6*(p-1), w + 6*(q-1)), 0) where h in 0:H, w in 0:W
            }""",
            "N=4 C=96 H=65:8 W=65:9 F=128",
            lambda x, k: F.conv2d(x, k, padding=6, dilation=6),
            grad=True,
        ),
        Entry(
            """def pointwise_conv(float(N,C,H,W) X, float(F,C) K, float(F) Scale, float(F) Shift) -> (Y) {
                Z(n,f,h,w) +=! X(n,c,h,w) * K(f,c)
                Y(n,f,h,w) = min(max(Z(n,f,h,w) * Scale(f) + Shift(f), 0), 6)
            }""",
            "N=64 C=24 H=57 W=57 F=144",
            lambda x, k, a, b: F.relu6(F.conv2d(x, k[..., None, None]) * a[:, None, None] + b[:, None, None]),
            K=0.2,
        ),
        Entry(
            """def downsample_nhwc(bfloat16(N,H,W,C) X, bfloat16(F,3,3,C) K, bfloat16(F) Bias) -> (Y) {
                Z(n,h,w,f) +=! X(n, 2*h + p, 2*w + q, c) * K(f,p,q,c)
                Y(n,h,w,f) = z * sigmoid(z) where z = Z(n,h,w,f) + Bias(f)
            }""",
            "N=32 H=81 W=81 C=128 F=192",
            lambda x, k, b: nhwc(F.silu(F.conv2d(nchw(x), nchw(k), b, stride=2))),
            grad=True,
            K=0.03,
        ),
        Entry(
            """def to_rgb(float(N,C,H,W) X, float(3,C,5,5) K, float(3) Bias) -> (Y) {
                Y(n,f,h,w) +=! X(n,c,h+p,w+q) * K(f,c,p,q)
                Y(n,f,h,w) = tanh(Y(n,f,h,w) + Bias(f))
            }""",
            "N=2 C=32 H=364 W=644",
            lambda x, k, b: F.conv2d(x, k, b).tanh(),
            K=0.03,
        ),
        Entry(
            """def patch_embedding(half(N,3,H,W) X, half(D,3,14,14) K) -> (Y) {
                Y(n,i,j,d) +=! X(n, c, 14*i + p, 14*j + q) * K(d,c,p,q)
            }""",
            "N=48 H=224:28 W=224:42 D=1024",
            lambda x, k: nhwc(F.conv2d(x, k, stride=14)),
            K=0.04,
        ),
        Entry(
            """def small_map_conv(float(N,C,H,W) X, float(F,C,3,3) K, float(N,F,H,W) Skip) -> (Y) {
                Y(n,f,h,w) = Skip(n,f,h,w)
                Y(n,f,h,w) += pad(X(n,c,h+p-1,w+q-1), 0) * K(f,c,p,q)
            }""",
            "N=20 C=512 H=7 W=7 F=512",
            lambda x, k, s: s + F.conv2d(x, k, padding=1),
            K=0.02,
        ),
    ],
    "grouped_convolution": [
        Entry(
            """def resnext_conv(float(N,C,H,W) X, float(C,8,3,3) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n, f/8*8 + c, h+p-1, w+q-1), 0) * K(f,c,p,q) where h in 0:H, w in 0:W
            }""",
            "N=32 C=256:16 H=28 W=28",
            lambda x, k: F.conv2d(x, k, padding=1, groups=len(k) // 8),
        ),
        Entry(
            """def strided_depthwise(float(N,C,H,W) X, float(C,5,5) K) -> (Y) {
                Y(n,c,h,w) +=! X(n, c, 2*h + p, 2*w + q) * K(c,p,q)
            }""",
            "N=48 C=144 H=59 W=59",
            lambda x, k: F.conv2d(x, k[:, None], stride=2, groups=len(k)),
            grad=True,
        ),
        Entry(
            """def depthwise_nhwc(half(N,H,W,C) X, half(3,3,C) K, half(C) Bias) -> (Y) {
                T(n,h,w,c) +=! pad(X(n,h+p-1,w+q-1,c), 0) * K(p,q,c) where h in 0:H, w in 0:W
                Y(n,h,w,c) = T(n,h,w,c) + Bias(c)
            }""",
            "N=64 H=38 W=38 C=288",
            lambda x, k, b: nhwc(F.conv2d(nchw(x), k.permute(2, 0, 1)[:, None], b, padding=1, groups=len(b))),
        ),
        Entry(
            """def separable_conv(float(N,C,H,W) X, float(C,3,3) Depth, float(F,C) Point) -> (Y) {
                T(n,c,h,w) +=! X(n,c,h+p,w+q) * Depth(c,p,q)
                Y(n,f,h,w) +=! Point(f,c) * relu(T(n,c,h,w))
            }""",
            "N=16 C=64 H=114 W=114 F=128",
            lambda x, d, p: F.conv2d(F.conv2d(x, d[:, None], groups=len(d)).relu(), p[..., None, None]),
        ),
        Entry(
            """def causal_depthwise(float(B,T,D) X, float(D,4) K) -> (Y) {
                Z(b,t,d) +=! pad(X(b, t + k - 3, d), 0) * K(d,k) where t in 0:T
                Y(b,t,d) = Z(b,t,d) * sigmoid(Z(b,t,d))
            }""",
            "B=4 T=2000 D=1536",
            lambda x, k: F.silu(F.conv1d(F.pad(x.mT, (3, 0)), k[:, None], groups=len(k))).mT,
            grad=True,
        ),
    ],
    "transposed_convolution": [
        Entry(
            """def unet_up(float(N,C,H,W) X, float(C,F,2,2) K, float(F) Bias) -> (Y) {
                Y(n,f,h,w) +=! X(n, c, h/2, w/2) * K(c, f, h%2, w%2)
                Y(n,f,h,w) += Bias(f)
            }""",
            "N=8 C=128 H=68 W=68 F=64",
            lambda x, k, b: F.conv_transpose2d(x, k, b, stride=2),
            grad=True,
        ),
        Entry(
            """def vocoder_up(float(B,C,T) X, float(C,F,16) K, float(F) Bias) -> (Y) {
                Y(b,f,t) = Bias(f) where b in 0:B, t in 0:8*T+8
                Y(b, f, 8*t + k) += X(b,c,t) * K(c,f,k)
            }""",
            "B=8 C=256 T=801 F=128",
            lambda x, k, b: F.conv_transpose1d(x, k, b, stride=8),
        ),
        Entry(
            """def full_conv(float(N,C,H,W) X, float(C,F,5,5) K) -> (Y) {
                Y(n,f,h,w) +=! pad(X(n,c,h-p,w-q), 0) * K(c,f,p,q) where h in 0:H+4, w in 0:W+4
            }""",
            "N=50 C=32 H=45 W=45 F=20",
            F.conv_transpose2d,
        ),
        Entry(
            """def decoder_up_nhwc(float(N,H,W,C) X, float(C,3,3,F) K) -> (Y) {
                Y(n,h,w,f) = 0.0 where n in 0:N, h in 0:2*H+1, w in 0:2*W+1, f in 0:F
                Y(n, 2*h + p, 2*w + q, f) += X(n,h,w,c) * K(c,p,q,f)
            }""",
            "N=24 H=31 W=31 C=96 F=48",
            lambda x, k: nhwc(F.conv_transpose2d(nchw(x), nchw(k), stride=2)),
            grad=True,
        ),
        Entry(
            """def overlap_add(float(B,T,512) Frames, float(512) Window) -> (Y) {
                Y(b,i) = 0.0 where b in 0:B, i in 0:128*T+384
                Y(b, 128*t + k) += Frames(b,t,k) * Window(k)
            }""",
            "B=32:2 T=1251",
            lambda x, w: F.fold((x * w).mT, (1, 128 * x.shape[1] + 384), (1, 512), stride=(1, 128))[:, 0, 0],
        ),
    ],
    "convolution_3d": [
        Entry(
            """def volume_conv(float(N,C,D,H,W) X, float(F,C,3,3,3) K) -> (Y) {
                Y(n,f,d,h,w) +=! X(n,c,d+r,h+p,w+q) * K(f,c,r,p,q)
            }""",
            "N=2 C=16:3 D=42:5 H=50 W=50 F=24:4",
            F.conv3d,
            grad=True,
        ),
        Entry(
            """def temporal_conv(half(N,C,T,H,W) X, half(F,C,3) K) -> (Y) {
                Y(n,f,t,h,w) +=! pad(X(n,c,t+k-1,h,w), 0) * K(f,c,k) where t in 0:T
            }""",
            "N=8:2 C=144 T=16 H=28 W=28 F=64",
            lambda x, k: F.conv3d(x, k[..., None, None], padding=(1, 0, 0)),
            K=0.05,
        ),
        Entry(
            """def scan_stem(float(N,D,H,W) X, float(F,5,5,5) K) -> (Y) {
                Z(n,f,d,h,w) +=! X(n, 2*d + r, 2*h + p, 2*w + q) * K(f,r,p,q)
                Y(n,f,d,h,w) = Z(n,f,d,h,w) > 0 ? Z(n,f,d,h,w) : 0.01 * Z(n,f,d,h,w)
            }""",
            "N=2 D=155 H=121 W=145 F=16",
            lambda x, k: F.leaky_relu(F.conv3d(x[:, None], k[:, None], stride=2)),
        ),
        Entry(
            """def depthwise_video(float(N,C,T,H,W) X, float(C,3,3,3) K) -> (Y) {
                Y(n,c,t,h,w) +=! pad(X(n,c,t+r-1,h+p-1,w+q-1), 0) * K(c,r,p,q) where t in 0:T, h in 0:H, w in 0:W
            }""",
            "N=8:2 C=108:3 T=13 H=40 W=40",
            lambda x, k: F.conv3d(x, k[:, None], padding=1, groups=len(k)),
        ),
    ],
    "pooling": [
        Entry(
            """def padded_max_pool(float(N,C,H,W) X) -> (Y) {
                Y(n,c,h,w) max=! pad(X(n, c, 2*h + p - 1, 2*w + q - 1), -inf)
                    where p in 0:3, q in 0:3, h in 0:(H+1)/2, w in 0:(W+1)/2
            }""",
            "N=32 C=64 H=112 W=112",
            lambda x: F.max_pool2d(x, 3, 2, 1),
        ),
        Entry(
            """def average_pool_3d(float(N,C,D,H,W) X) -> (Y) {
                Y(n,c,d,h,w) +=! X(n, c, 2*d + r, 2*h + p, 2*w + q) / 8 where r in 0:2, p in 0:2, q in 0:2
            }""",
            "N=3 C=20:2 D=63 H=63 W=63",
            lambda x: F.avg_pool3d(x, 2),
            grad=True,
        ),
        Entry(
            """def generalised_mean(float(N,C,H,W) X) -> (Y) {
                Sum(n,c) +=! pow(X(n,c,h,w), 3)
                Y(n,c) = cbrt(Sum(n,c) / (H*W))
            }""",
            "N=128 C=2048 H=7 W=7",
            lambda x: x.pow(3).mean((2, 3)).pow(1 / 3),
            grad=True,
            X=POSITIVE,
        ),
        Entry(
            """def channel_pool(float(N,C,H,W) X) -> (Mean, Peak) {
                Mean(n,h,w) +=! X(n,c,h,w) / C
                Peak(n,h,w) max=! X(n,c,h,w)
            }""",
            "N=30 C=320 H=45 W=45",
            lambda x: (x.mean(1), x.amax(1)),
        ),
        Entry(
            """def masked_mean_pool(float(B,T,D) X, int32(B,T) Mask) -> (Y) {
                Count(b) +=! Mask(b,t)
                Sum(b,d) +=! X(b,t,d) * Mask(b,t)
                Y(b,d) = Sum(b,d) / max(Count(b), 1)
            }""",
            "B=100 T=317 D=768",
            lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1),
            Mask=2,
        ),
        Entry(
            """def local_response(float(N,C,H,W) X) -> (Y) {
                Sq(n,c,h,w) = X(n,c,h,w) * X(n,c,h,w)
                Near(n,c,h,w) +=! pad(Sq(n, c + k - 2, h, w), 0) where k in 0:5, c in 0:C
                Y(n,c,h,w) = X(n,c,h,w) / pow(1 + 0.1 * Near(n,c,h,w) / 5, 0.75)
            }""",
            "N=64:2 C=96 H=55 W=55",
            lambda x: F.local_response_norm(x, 5, 0.1),
            grad=True,
        ),
    ],
    "image_window": [
        Entry(
            """def bilateral(float(C,H,W) X) -> (Y) {
                Near(c,h,w,p,q) = X(c, min(max(h+p-3, 0), H-1), min(max(w+q-3, 0), W-1))
                    where h in 0:H, w in 0:W, p in 0:7, q in 0:7
                Weight(c,h,w,p,q) = exp(-((p-3)*(p-3) + (q-3)*(q-3)) / 8.0 - pow(Near(c,h,w,p,q) - X(c,h,w), 2) / 0.5)
                Num(c,h,w) +=! Weight(c,h,w,p,q) * Near(c,h,w,p,q)
                Den(c,h,w) +=! Weight(c,h,w,p,q)
                Y(c,h,w) = Num(c,h,w) / Den(c,h,w)
            }""",
            "C=3 H=720 W=1280",
            bilateral,
            X=UNIT,
        ),
        Entry(
            """def separable_blur(float(C,H,W) X, float(K) G) -> (Y) {
                Rows(c,h,w) +=! X(c,h,w+k) * G(k)
                Y(c,h,w) +=! Rows(c,h+k,w) * G(k)
            }""",
            "C=3 H=2160 W=3840 K=13:3",
            lambda x, g: F.conv2d(F.conv2d(x[:, None], g.view(1, 1, 1, -1)), g.view(1, 1, -1, 1))[:, 0],
        ),
        Entry(
            """def sobel(float(H,W) I) -> (Edge) {
                Gx(y,x) = I(y,x+2) + 2*I(y+1,x+2) + I(y+2,x+2) - I(y,x) - 2*I(y+1,x) - I(y+2,x)
                Gy(y,x) = I(y+2,x) + 2*I(y+2,x+1) + I(y+2,x+2) - I(y,x) - 2*I(y,x+1) - I(y,x+2)
                Edge(y,x) = hypot(Gx(y,x), Gy(y,x))
            }""",
            "H=4000 W=6000",
            lambda i: torch.hypot(
                (a := i[:, 2:] - i[:, :-2])[:-2] + 2 * a[1:-1] + a[2:],
                (b := i[2:] - i[:-2])[:, :-2] + 2 * b[:, 1:-1] + b[:, 2:],
            ),
        ),
        Entry(
            """def opening(float(N,H,W) X) -> (Y) {
                Eroded(n,h,w) min=! X(n,h+p,w+q) where p in 0:5, q in 0:5
                Y(n,h,w) max=! Eroded(n,h+p,w+q) where p in 0:5, q in 0:5
            }""",
            "N=8:2 H=1031:11 W=1031:12",
            lambda x: F.max_pool2d(-F.max_pool2d(-x, 5, 1), 5, 1),
        ),
        Entry(
            """def template_match(float(H,W) Image, float(P,Q) Patch) -> (Score) {
                Cross(y,x) +=! Image(y+p,x+q) * Patch(p,q)
                Energy(y,x) +=! Image(y+p,x+q) * Image(y+p,x+q) where p in 0:P, q in 0:Q
                Own +=! Patch(p,q) * Patch(p,q)
                Score(y,x) = Cross(y,x) / sqrt(Energy(y,x) * Own)
            }""",
            "H=600 W=800 P=24:3 Q=31:4",
            template_match,
        ),
    ],
    "two_image_window": [
        Entry(
            """def flow_correlation(float(N,C,H,W) A, float(N,C,H,W) B) -> (Cost) {
                Cost(n,p,q,h,w) +=! A(n,c,h,w) * pad(B(n,c,h+p-4,w+q-4), 0) / C where p in 0:9, q in 0:9
            }""",
            "N=4:2 C=64:3 H=48 W=112",
            lambda a, b: (a[..., None, None] * windows(F.pad(b, (4,) * 4), 9)).mean(1).permute(0, 3, 4, 1, 2),
            grad=True,
        ),
        Entry(
            """def stereo_cost(float(N,C,H,W) Left, float(N,C,H,W) Right) -> (Cost) {
                Cost(n,d,h,w) +=! abs(Left(n,c,h,w) - pad(Right(n,c,h,w-d), 0)) where d in 0:24
            }""",
            "N=4 C=32 H=94 W=311",
            stereo_cost,
        ),
        Entry(
            """def ssim(float(N,H,W) X, float(N,H,W) Y) -> (S) {
                Mx(n,h,w) +=! X(n,h+p,w+q) / 49 where p in 0:7, q in 0:7
                My(n,h,w) +=! Y(n,h+p,w+q) / 49 where p in 0:7, q in 0:7
                Xx(n,h,w) +=! X(n,h+p,w+q) * X(n,h+p,w+q) / 49 where p in 0:7, q in 0:7
                Yy(n,h,w) +=! Y(n,h+p,w+q) * Y(n,h+p,w+q) / 49 where p in 0:7, q in 0:7
                Xy(n,h,w) +=! X(n,h+p,w+q) * Y(n,h+p,w+q) / 49 where p in 0:7, q in 0:7
                S(n,h,w) = (2*a*b + 0.01) * (2 * (Xy(n,h,w) - a*b) + 0.03)
                    / ((a*a + b*b + 0.01) * (Xx(n,h,w) - a*a + Yy(n,h,w) - b*b + 0.03))
                    where a = Mx(n,h,w), b = My(n,h,w)
            }""",
            "N=24:2 H=321:9 W=481:10",
            ssim,
            grad=True,
        ),
        Entry(
            """def kernel_prediction(float(N,C,H,W) X, float(N,5,5,H,W) K) -> (Y) {
                Y(n,c,h,w) +=! K(n,p,q,h,w) * pad(X(n,c,h+p-2,w+q-2), 0)
            }""",
            "N=4 C=3 H=360 W=640",
            lambda x, k: (windows(F.pad(x, (2,) * 4), 5) * k.permute(0, 3, 4, 1, 2)[:, None]).sum((4, 5)),
            grad=True,
        ),
        Entry(
            """def block_matching(float(H,W) Frame, float(HP,WP) Previous) -> (Best) {
                Sad(i,j,u,v) +=! abs(Frame(8*i + p, 8*j + q) - Previous(8*i + p + u, 8*j + q + v))
                    where p in 0:8, q in 0:8, u in 0:9, v in 0:9
                Best(i,j) min=! Sad(i,j,u,v)
            }""",
            "H=1080:16 W=1920:24 HP=1088:24 WP=1928:32",
            lambda a, b: (F.avg_pool2d((a - b.unfold(0, len(a), 1).unfold(1, a.shape[1], 1)).abs(), 8) * 64).amin(
                (0, 1)
            ),
        ),
        Entry(
            """def siamese_tracking(float(N,C,H,W) Search, float(N,C,P,Q) Target) -> (Y) {
                Y(n,c,h,w) +=! Search(n,c,h+p,w+q) * Target(n,c,p,q)
            }""",
            "N=28 C=256 H=31 W=31 P=7:3 Q=7:3",
            lambda s, t: F.conv2d(s.flatten(0, 1), t.flatten(0, 1)[:, None], groups=t.shape[0] * t.shape[1]).unflatten(
                0, t.shape[:2]
            ),
        ),
    ],
    "computed_gather": [
        Entry(
            """def grid_sample(float(N,C,H,W) X, float(N,P,Q,2) Grid) -> (Y) {
                U(n,p,q) = (Grid(n,p,q,0) + 1) * (W - 1) / 2
                V(n,p,q) = (Grid(n,p,q,1) + 1) * (H - 1) / 2
                Y(n,c,p,q) +=! pad(X(n, c, y, x), 0) * (1 - abs(U(n,p,q) - x)) * (1 - abs(V(n,p,q) - y))
                    where i in 0:2, j in 0:2, y = int32(floor(V(n,p,q))) + i, x = int32(floor(U(n,p,q))) + j
            }""",
            "N=32 C=128 H=28 W=38 P=50 Q=50",
            lambda x, g: F.grid_sample(x, g, align_corners=True),
            Grid=(-1.0, 1.0),
        ),
        Entry(
            """def bilinear_upsample(float(N,C,H,W) X) -> (Y) {
                Y(n,c,h,w) = (1 - a) * ((1 - b) * X(n,c,top,left) + b * X(n,c,top,right))
                        + a * ((1 - b) * X(n,c,bottom,left) + b * X(n,c,bottom,right))
                    where h in 0:2*H, w in 0:2*W, y = max(h * 0.5 - 0.25, 0), x = max(w * 0.5 - 0.25, 0),
                        top = int32(y), left = int32(x), bottom = min(top + 1, H - 1), right = min(left + 1, W - 1),
                        a = y - top, b = x - left
            }""",
            "N=8:2 C=64:3 H=97 W=129",
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
            grad=True,
        ),
        Entry(
            """def colour_table(float(H,W,3) Image, float(17,17,17,3) Table) -> (Y) {
                Cell(h,w,k) = int32(Image(h,w,k) * 16)
                Y(h,w,c) = Table(Cell(h,w,0), Cell(h,w,1), Cell(h,w,2), c)
            }""",
            "H=2160 W=3840",
            colour_table,
            Image=UNIT,
        ),
        Entry(
            """def skinning(float(V,3) Point, int64(V,4) Bone, float(V,4) Weight, float(B,3,4) Matrix) -> (Y) {
                Blend(v,i,j) +=! Weight(v,k) * Matrix(Bone(v,k), i, j)
                Y(v,i) +=! Blend(v,i,j) * Point(v,j)
                Y(v,i) = Y(v,i) + Blend(v,i,3)
            }""",
            "V=1000003 B=150",
            skinning,
            Bone="B",
            Weight=UNIT,
        ),
        Entry(
            """def disparity_warp(float(N,C,H,W) Image, float(N,H,W) Shift) -> (Y) {
                Left(n,h,w) = w + int32(floor(Shift(n,h,w)))
                Part(n,h,w) = Shift(n,h,w) - floor(Shift(n,h,w))
                Y(n,c,h,w) = (1 - Part(n,h,w)) * Image(n, c, h, min(max(Left(n,h,w), 0), W - 1))
                    + Part(n,h,w) * Image(n, c, h, min(max(Left(n,h,w) + 1, 0), W - 1))
            }""",
            "N=6 C=16 H=188 W=621",
            disparity_warp,
            grad=True,
            Shift=4.0,
        ),
        Entry(
            """def back_project(float(A,R) Sinogram, int32(A,W) Across, int32(A,H) Down) -> (Image) {
                Image(y,x) +=! Sinogram(a, (Across(a,x) + Down(a,y)) / 2) / A
            }""",
            "A=360 R=729 H=500 W=500",
            back_project,
            Across="R",
            Down="R",
        ),
        Entry(
            """def relative_bias(float(B,H,49,49) X, float(13,13,H) Table) -> (Y) {
                Y(b,h,i,j) = X(b,h,i,j) + Table(i/7 - j/7 + 6, i%7 - j%7 + 6, h)
            }""",
            "B=700:2 H=12:2",
            relative_bias,
            grad=True,
        ),
    ],
    "layout": [
        Entry(
            """def pixel_shuffle(float(N,C,H,W) X) -> (Y) {
                Y(n,c,h,w) = X(n, 9*c + 3*(h%3) + w%3, h/3, w/3) where c in 0:C/9
            }""",
            "N=4 C=27:18 H=360 W=640",
            lambda x: F.pixel_shuffle(x, 3),
        ),
        Entry(
            """def image_to_planes(uint8(N,H,W,3) Image, float(3) Mean, float(3) Sd) -> (Y) {
                Y(n,c,h,w) = (Image(n,h,w,c) / 255.0 - Mean(c)) / Sd(c)
            }""",
            "N=100 H=299 W=299",
            lambda x, m, s: nchw((x.to(m.dtype) / 255 - m) / s),
            Image=256,
            Sd=POSITIVE,
        ),
        Entry(
            """def split_heads(half(B,T,3,H,D) X) -> (Q, Kt, V) {
                Q(b,h,t,d) = X(b,t,0,h,d)
                Kt(b,h,d,t) = X(b,t,1,h,d)
                V(b,h,t,d) = X(b,t,2,h,d)
            }""",
            "B=24 T=577 H=16 D=64",
            lambda x: (x[:, :, 0].transpose(1, 2), nhwc(x[:, :, 1]), x[:, :, 2].transpose(1, 2)),
        ),
        Entry(
            """def shifted_windows(float(N,H,W,C) X) -> (Y) {
                Y(n,i,j,p,q,c) = X(n, (7*i + p + 3) % H, (7*j + q + 3) % W, c)
                    where i in 0:H/7, j in 0:W/7, p in 0:7, q in 0:7
            }""",
            "N=64:2 H=56:14 W=56:21 C=96:3",
            lambda x: x.roll((-3, -3), (1, 2)).unflatten(2, (-1, 7)).unflatten(1, (-1, 7)).transpose(2, 3),
            grad=True,
        ),
        Entry(
            """def symmetrise(float(N,N) A) -> (S) { S(i,j) = (A(i,j) + A(j,i)) / 2 }""",
            "N=6007",
            lambda a: (a + a.T) / 2,
        ),
        Entry(
            """def image_to_columns(float(N,C,H,W) X) -> (Y) {
                Y(n,h,w,c,p,q) = X(n,c,h+p,w+q) where p in 0:3, q in 0:3
            }""",
            "N=16 C=48 H=58 W=58",
            lambda x: windows(x, 3).permute(0, 2, 3, 1, 4, 5),
        ),
        Entry(
            """def join_skip(float(N,C,H,W) Low, float(N,E,P,Q) Skip) -> (Y) {
                Y(n,c,h,w) = c < C ? Low(n, c, h/2, w/2) : Skip(n, c - C, h, w) where c in 0:C+E, h in 0:P, w in 0:Q
            }""",
            "N=8 C=128 H=50:3 W=76:4 E=64 P=100:6 Q=152:8",
            lambda a, b: torch.cat((F.interpolate(a, scale_factor=2), b), 1),
        ),
    ],
}
