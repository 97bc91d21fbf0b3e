"""Small random products and convolutions, with every field that changes a kernel."""

from tests.making import conv, matmul


def _size(rng, most):
    """Often a multiple of 8 or 16, which the fast paths need."""
    return rng.choice([rng.randint(1, most), *(x * rng.randint(1, most // x) for x in (8, 16))])


def _epilogue(rng):
    activations = ["none", "none", "relu", "relu6", "hardswish", "silu", "gelu", "gelu_erf"]
    return {
        "dtype": rng.choice(["float32", "float16", "float16", "bfloat16"]),
        "allow_tf32": rng.random() < 0.5,
        "alpha": rng.choice([1, 1, 0.25, -0.3]),
        "bias": rng.random() < 0.5,
        "activation": rng.choice(activations),
        "residual": rng.choice(["none", "before_activation", "after_activation"]),
        "out_dtype": rng.choice([None, None, "float32"]),
    }


def random_product(rng):
    fields = _epilogue(rng)
    gated = fields["residual"] != "before_activation" and rng.random() < 0.6
    layout = rng.choice(["nn", "nt", "tn", "tt"])
    sizes = _size(rng, 208), _size(rng, 112), _size(rng, 272)
    return matmul(*sizes, batch=rng.randint(1, 2), layout=layout, gated=gated, **fields)


def random_convolution(rng):
    window = {
        name: [rng.randint(1, most), rng.randint(1, most)]
        for name, most in (("kernel", 3), ("stride", 2), ("dilation", 2))
    }
    padding = {"padding": [rng.randint(0, 2) for _ in range(4)]}
    window = rng.choice([{**window, **padding}, padding, {"kernel": 1}])
    groups = rng.choice([1, 1, 2, 3])
    return conv(
        rng.randint(5, 10),
        groups * _size(rng, 48),
        groups * _size(rng, 32),
        groups=groups,
        batch=rng.randint(1, 2),
        layout=rng.choice(["nhwc", "nhwc", "nchw"]),
        **window,
        **_epilogue(rng),
    )
