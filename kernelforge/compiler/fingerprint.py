"""A kernel's fingerprint: a digest of its generated code, whatever its comments, its layout and its variables' names.

Two different kernels must never share one, so a name is replaced only where its declaration and its scope are certain.
In doubt it stays. At worst, a harmless edit then has a kernel tuned again.
"""

import json
import re
from collections.abc import Iterator, Sequence

from kernelforge.store.files import checksum

_STRING = r"""(?:u8|[uUL])?(?:R"(?P<fence>[^\s()\\]*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_TOKEN = re.compile(
    rf"""//(?:\\\n|[^\n])* | /\*.*?\*/
    | (?P<token>
        \#(?:"(?:\\.|[^"\\\n])*"|//(?:\\\n|[^\n])*|/\*.*?\*/|\\\n|[^\n])*
        | {_STRING}
        | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
        | [\w$]+
        | <<=|>>=|->\*?|\+\+|--|<<|>>|&&|\|\||::|\.\*|[-+*/%&|^!=<>]=
        | \S
    )""",
    re.DOTALL | re.VERBOSE,
)
_MACRO = re.compile(r"#\s*define\s+(\w+)")
_UNROLL = re.compile(r"#\s*pragma\s+(no)?unroll\s*\d*")
#: How TileLang names the functions of its C target, which have no `__global__` to mark them.
_C_KERNEL = re.compile(r"\w+_kernel(_\d+)?")

_QUALIFIERS = {"const", "constexpr", "volatile", "static", "register", "__restrict__", "__restrict"}
_QUALIFIERS |= {"__shared__", "__grid_constant__"}
_ALIGNMENTS = {"alignas", "__align__"}
_BASIC_TYPES = {"void", "bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "auto"}
#: These can stand where a type does, and begin no declaration of a variable.
_NOT_TYPES = {"return", "else", "do", "case", "new", "delete", "throw", "sizeof", "typename", "extern", "not", "compl"}
#: In a function with one of these, a name may be a member's, a type's or a label's. It keeps all its names.
_OBSCURING = {"struct", "class", "union", "enum", "typedef", "using", "namespace", "goto", "offsetof", "catch"}
#: What else can stand before the parentheses that end a function's head.
_NOT_FUNCTIONS = {"decltype", "noexcept", "requires", "throw", "__attribute__"}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def fingerprint(sources: Sequence[str], plan: object, flags: Sequence[str]) -> str:
    """`sources` has the generated CUDA or C++ and then its headers. `plan` is JSON data that holds no names."""
    texts = [[found["token"].rstrip() for found in _TOKEN.finditer(text) if found["token"]] for text in sources]
    macros = {found[1] for text in sources for found in _MACRO.finditer(text)}
    # TileLang defines `alignas` for the sake of MSVC alone.
    obscuring = _OBSCURING | (macros - _ALIGNMENTS)
    canonical = [_canonical(tokens, obscuring, is_generated=index == 0) for index, tokens in enumerate(texts)]
    return checksum(json.dumps([canonical, plan, list(flags)], sort_keys=True).encode())[:16]


def _canonical(tokens: list[str], obscuring: set[str], *, is_generated: bool) -> list[str]:
    try:
        functions = list(_functions(tokens))
        result, kernels = list(tokens), dict[str, str]()
        for start, opening, end in functions:
            name = tokens[opening - 1]
            is_c_kernel = tokens[opening - 2] == "int32_t" and _C_KERNEL.fullmatch(name)
            if is_generated and (is_c_kernel or "__global__" in tokens[start:opening]):
                kernels.setdefault(name, f"@kernel{len(kernels)}")
            is_plain = obscuring.isdisjoint(tokens[start:end]) and all(
                _UNROLL.fullmatch(token) for token in tokens[opening:end] if token[0] == "#"
            )
            if is_plain:
                result[opening:end] = _Function(tokens[opening:end]).renamed()
    except IndexError:
        # Its brackets do not balance, as can happen across the branches of an `#if`.
        return tokens
    return [kernels.get(token, token) for token in result]


def _after(tokens: list[str], opening: int) -> int:
    """The position that follows the bracket which closes the one at `opening`."""
    opener, closer = tokens[opening], _CLOSERS[tokens[opening]]
    depth, at = 1, opening + 1
    while depth:
        if tokens[at] == opener:
            depth += 1
        elif tokens[at] == closer:
            depth -= 1
        at += 1
    return at


def _functions(tokens: list[str]) -> Iterator[tuple[int, int, int]]:
    """For each function and each prototype outside a class: where it starts, its parameters open, and it ends."""
    start = at = 0
    while at < len(tokens):
        token, head = tokens[at], tokens[start:at]
        if token == "(":
            opening, at = at, _after(tokens, at)
            is_named = len(head) > 1 and head[-1].isidentifier() and head[-1] not in _NOT_FUNCTIONS
            if not is_named or "=" in head or ":" in head:
                continue
            if tokens[at] == "{":
                at = _after(tokens, at)
                yield start, opening, at
                start = at
            elif tokens[at] == ";" and '"C"' in head:
                yield start, opening, at
        elif token == "{" and "namespace" not in head and head[-1:] != ['"C"']:
            start = at = _after(tokens, at)
        else:
            at += 1
            if token in (";", "{", "}"):
                start = at


class _Function:
    """Numbers the parameters and variables of a function, which is given from the `(` of its parameters on."""

    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens
        #: For each name, its declarations so far: the position at which each one's scope ends, and its new name.
        self._declared: dict[str, list[tuple[int, str]]] = {}
        #: Where the scope ends of each name that is declared, by the position of that name.
        self._scope_ends: dict[int, int] = {}

    def renamed(self) -> list[str]:
        tokens = self._tokens
        self._find_parameters()
        result, count = list(tokens), 0
        # The brackets that are open, each with the position at which it ends if it is a brace.
        brackets: list[int | None] = []
        for at, token in enumerate(tokens):
            if token in _CLOSERS:
                brackets.append(_after(tokens, at) if token == "{" else None)
            elif token in (")", "]", "}"):
                brackets.pop()
            elif at in self._scope_ends:
                self._declared.setdefault(token, []).append((self._scope_ends[at], f"@{count}"))
                count += 1
            if token in self._declared and self._may_be_variable(at):
                result[at] = self._in_scope(token, at) or token

            if token == "for":
                body = _after(tokens, at + 1)
                if tokens[body] == "{":
                    self._find_variable(at + 2, _after(tokens, body))
            elif (token in (";", "{", "}") or token[0] == "#") and brackets and (block_end := brackets[-1]):
                self._find_variable(at + 1, block_end)
        return result

    def _in_scope(self, name: str, at: int) -> str | None:
        return next((new for end, new in reversed(self._declared.get(name, ())) if at < end), None)

    def _may_be_variable(self, at: int) -> bool:
        before, following = self._tokens[at - 1], self._tokens[at + 1 : at + 3]
        names_asm_operand = before == "[" and following[0] == "]" and following[-1][0] == '"'
        return before not in (".", "->", "::") and following[0] != "::" and not names_asm_operand

    def _find_parameters(self) -> None:
        tokens, at = self._tokens, 0
        end = _after(tokens, 0)
        while at < end - 1:
            if at == 0 or tokens[at] == ",":
                name = self._declarator(at + 1)
                if name is not None and tokens[name + 1] in (",", ")", "[", "="):
                    self._scope_ends[name] = len(tokens)
                    at = name
                elif "<" in tokens[at:end]:
                    # The next comma may be one between a template's arguments.
                    return
            at = _after(tokens, at) if at and tokens[at] in _CLOSERS else at + 1

    def _find_variable(self, start: int, scope_end: int) -> None:
        """Note the variable that the statement at `start` declares, if it declares one."""
        tokens = self._tokens
        if tokens[start : start + 2] == ["extern", "__shared__"]:
            start += 1
        if (name := self._declarator(start)) is None or self._in_scope(tokens[start], start):
            return
        following = name + 1
        while tokens[following] == "[":
            following = _after(tokens, following)
        # `a * b;` could be a product.
        may_be_expression = not tokens[name - 1].isidentifier() and self._in_scope(tokens[name], name)
        if tokens[following] == "=" or (tokens[following] == ";" and not may_be_expression):
            self._scope_ends[name] = scope_end

    def _declarator(self, at: int) -> int | None:
        """The position of the name, if a type and a name stand at `at`."""
        tokens = self._tokens
        at = self._after_qualifiers(at)
        if tokens[at] in _BASIC_TYPES:
            while tokens[at] in _BASIC_TYPES:
                at = self._after_qualifiers(at + 1)
        elif tokens[at].isidentifier() and tokens[at] not in _NOT_TYPES:
            at += 1
            while tokens[at] in ("::", "<"):
                following = at + 2 if tokens[at] == "::" else self._after_template_arguments(at)
                if following is None:
                    return None
                at = following
        else:
            return None
        while tokens[at := self._after_qualifiers(at)] in ("*", "&"):
            at += 1
        return at if tokens[at].isidentifier() and tokens[at] not in _BASIC_TYPES else None

    def _after_qualifiers(self, at: int) -> int:
        while self._tokens[at] in _QUALIFIERS or self._tokens[at] in _ALIGNMENTS:
            at = _after(self._tokens, at + 1) if self._tokens[at] in _ALIGNMENTS else at + 1
        return at

    def _after_template_arguments(self, opening: int) -> int | None:
        depth = 0
        for at in range(opening, len(self._tokens)):
            if self._tokens[at] in (";", "{", "}", "(", ")", "?", "&&", "||"):
                break
            depth += {"<": 1, ">": -1, ">>": -2}.get(self._tokens[at], 0)
            if depth <= 0:
                return at + 1 if depth == 0 else None
        return None
