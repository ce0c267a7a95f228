from kernelforge.plugin.reference import Reference, normal, widen


def product(x, w):
    return widen(x) @ widen(w).T


def inputs(key, generator):
    return tuple(normal((key.size(dim), key.size("k")), key.dtype, generator) for dim in ("rows", "n"))


REFERENCES = {
    "split_k": Reference(lambda x, w: product(x, w).to(x.dtype), inputs),
    "split_k_atomic": Reference(product, inputs, varies=True),
}
