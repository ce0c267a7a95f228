import re

import pytest

from kernelforge.compiler.fingerprint import fingerprint

CUDA = r"""
#define alignas(N) _tl_orig_alignas(N)
#include <tl_templates/cuda/copy.h>
extern "C" __global__ void op_1a2b_0_kernel(__grid_constant__ const CUtensorMap map, float* __restrict__ x, int N);
extern "C" __global__ void __launch_bounds__(256, 1) op_1a2b_0_kernel(__grid_constant__ const CUtensorMap map,
    float* __restrict__ x, int N) {
  extern __shared__ __align__(1024) uchar pool[];
  void* lines = ((void*)((char*)pool + 0));
  alignas(16) half_t held[8];
  tl::Descriptor<2, tl::Major<1>> described;
  auto full = reinterpret_cast<Barrier*>(lines);
  unsigned long long first = ((int)threadIdx.x);
  #pragma unroll
  for (int half = 0; half < 2; ++half) {
    held[half] = expf(x[first + half] * 0x1p+0f/*1.0*/);
  }
  for (int half_1 = 0; half_1 < N; ++half_1) {
    x[half_1] = (half)held[half_1] - first;
  }
  asm volatile("fence.proxy.async; // first" :: "r"(first));
  tl::load(map, full[0], described);
}
"""
VARIABLES = ["map", "N", "pool", "lines", "held", "described", "full", "half_1"]


def of(*sources):
    return fingerprint(sources, {"grid": [1, 2]}, ["-O3"])


@pytest.mark.parametrize("name", VARIABLES)
def test_a_variable_may_have_any_name(name):
    head, body = CUDA.split("copy.h")
    assert of(head + "copy.h" + re.sub(rf"\b{name}\b", "other", body)) == of(CUDA)


@pytest.mark.parametrize(
    "old, new",
    [("1a2b_0", "ffff_12"), ("/*1.0*/", ""), ("\n  ", "\n\n\t"), ("half_1", "y"), ("  auto", "  // why\n  auto")],
)
def test_symbols_comments_and_layout_do_not_count(old, new):
    assert of(CUDA.replace(old, new)) == of(CUDA)


def test_a_variable_may_share_its_name_with_a_member_a_type_or_another_variable():
    assert of(re.sub(r"(?<!\.)\bx\b", "y", CUDA)) == of(CUDA)
    assert of(re.sub(r"(?<!\()\bhalf\b", "y", CUDA)) == of(CUDA)
    assert of(CUDA.replace("half_1", "i")) == of(re.sub(r"(?<!\()\bhalf(_1)?\b", "i", CUDA))


@pytest.mark.parametrize(
    "old, new",
    [
        *[("expf", "logf"), ("threadIdx.x", "threadIdx.y"), ("threadIdx", "blockIdx"), ("half_t", "bfloat16_t")],
        *[("(half)", "(float)"), ("0x1p+0f", "0x1p+1f"), ("// first", "// last"), ("256, 1", "256, 2")],
        *[("#pragma unroll", ""), ("copy.h", "scan.h"), ("- first", "- N"), ("++half)", "+ +half)"), ("[8]", "[9]")],
    ],
)
def test_everything_else_counts(old, new):
    assert old in CUDA and of(CUDA.replace(old, new)) != of(CUDA)


def test_the_plan_the_flags_and_the_headers_count():
    others = [fingerprint([CUDA], {"grid": [2, 1]}, ["-O3"]), fingerprint([CUDA], {"grid": [1, 2]}, ["-O2"])]
    others += [of(CUDA, "int f(int a) { return a; }"), of(CUDA, "int f(int a) { return -a; }")]
    assert len({of(CUDA), *others}) == 5
    assert of(CUDA, "int f(int b) { return b; }  // the same") in others
    assert re.fullmatch("[0-9a-f]{16}", of(CUDA))


@pytest.mark.parametrize(
    "template",
    [
        "void f(int A, int B) { use(a); }",
        "#define GET a\nvoid f(int A, int B) { use(GET); }",
        "void f() { struct { int A; int B; } s = {1, 2}; use(s.a); }",
        'void f(int A, int B) { asm("mov %[a]" :: [A] "r"(A), [B] "r"(B)); }',
        "void f(int a, int b) { for (int A = 0; A < 2; ++A) g(); use(A); }",
        "void f() { { int A = 0; } use(A); }",
        "void f() { int c[2] = {SIZE * A, 1}; }",
        "void f() { int c[1] = {SIZE * A[0]}; }",
        "void f() { for (; SIZE * A;) {} }",
        "int f() { return A; }",
        "void f() { extern int A; use(A); }",
        "void f() { float A(float); use(A(1)); }",
        "void f(const A) {}",
        "void f(int A, int B) {\n#pragma omp parallel private(a)\n g(A, B); }",
        "void f(int A, int B) {\n#if X\n if (A) {\n#else\n if (B) {\n#endif\n use(a); } }",
        "int A(int c) { return c; } int B(int c) { return -c; } void f() { a(1); }",
        "int c(SIZE * A);",
        "auto f() -> decltype(SIZE * A) { return 0; }",
        'const char *text = R"x(" /* A */ ")x";',
    ],
)
def test_a_name_counts_where_it_is_not_surely_a_variable(template):
    one = re.sub(r"\b[AB]\b", lambda found: found[0].lower(), template)
    other = re.sub(r"\b[AB]\b", lambda found: {"A": "b", "B": "a"}[found[0]], template)
    assert of(one) != of(other)


def test_kernels_keep_their_order_and_those_of_the_c_target_lose_their_names_too():
    def source(name, first, second):
        head = 'extern "C" int32_t'
        return f"{head} {name}_kernel(float* y) {{ {first}(y); }}\n{head} {name}_kernel_1(float* y) {{ {second}(y); }}"

    assert of(source("one", "f", "g")) == of(source("two", "f", "g")) != of(source("one", "g", "f"))
