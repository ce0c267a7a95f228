from kernelforge.plugin.reference import Reference, normal


def _inputs(key, generator):
    return (normal((key.size("rows"), key.size("cols")), key.dtype, generator),)


REFERENCES = {"twice": Reference(lambda x: 2 * x, _inputs)}
