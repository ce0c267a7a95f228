from kernelforge.plugin.reference import Reference, normal


def broken(x, total):
    total += x
    return 2 * x


def inputs(key, generator):
    return tuple(normal((key.size("rows"), key.size("cols")), key.dtype, generator) for _ in range(2))


REFERENCES = {"broken": Reference(broken, inputs)}
