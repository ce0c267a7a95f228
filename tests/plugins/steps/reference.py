from kernelforge.plugin.reference import Reference, normal


def inputs(key, generator):
    return (normal((key.size("rows"), key.size("cols")), key.dtype, generator),)


REFERENCES = {"staged": Reference(lambda x: x + 1, inputs)}
