"""Redacting passwords, tokens and keys from whatever torchpipe records or prints.

A secret is recognized by its name, by its position in a URL, or by a known prefix such as ``hf_``. Its value is then
remembered, and redacted wherever else it appears. The environment and the command line are always searched.
"""

import ast
import contextlib
import functools
import itertools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from torchpipe.utils.user_code import is_users_module

REDACTED = "***"

_PASSWORDS = {"password", "passwords", "passwd", "passphrase"}
_SECRETS = {*_PASSWORDS, "secret", "secrets", "credential", "credentials", "authorization", "apikey", "authtoken"}
# These are secrets after a word of _ACCESS, but usually mean something else: sort_key, max_tokens, low_pass.
_AMBIGUOUS = {"key", "keys", "token", "tokens", "pass", "pwd", "auth", "cookie"}
_ACCESS = {"api", "access", "account", "auth", "basic", "bearer", "db", "encryption", "license", "private", "refresh"}
_ACCESS |= {"secret", "session", "signing", "smtp", "ssh", "aws", "comet", "hf", "hub", "mlflow", "openai", "wandb"}
_VOCABULARY = {"pad", "padding", "bos", "eos", "unk", "sep", "cls", "mask", "start", "end", "stop", "special", "per"}
_VOCABULARY |= {"class", "image", "initializer", "instance", "placeholder", "next", "first", "last"}
_STAGES = {"prod", "production", "staging", "dev", "test", "local", "old", "new", "backup", "admin", "default"}

_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)"
# A quote before `) ` closes a prompt, as in getpass("Password: ").
_QUOTED = r"""[bru]?(?=(?P<quote>["'])(?![),][\s.)])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n])++)(?P=quote))"""
_IN_ANY_TEXT = (
    _NAME + r"""["']?\]?(?:: [\w\[\]| ]+?)? *[=:]\s*""" + _QUOTED,  # an assignment, an argument, an entry of a dict
    r"""["'](?P<name>--[\w.-]++|[A-Z_]++)["'],\s*(?:[^()]{0,200}?default=)?""" + _QUOTED,  # add_argument, os.getenv
    r"""(?<![\w-])(?P<name>--[\w.-]++)[ =](?P<value>[^\s"'-][^\s"']{5,})""",
    r"""\w:/{1,2}[^\s/:"']*+:(?!\d+(?:/|[^@\w]))(?P<value>[^\s/"']{1,2000}|[^\s"']{1,200}?)@""",  # a Path has one slash
    r"https?://(?P<value>[\w.%-]{20,}+)@",
    r"""(?i)[?&][\w-]*?(?:sig|signature|credential|token|key|keyid|password|secret)=(?P<value>[^\s&#"']+)""",
    r"\b(?:Bearer|Basic) (?P<value>(?=[a-zA-Z]*[\d._~+/=-])[\w.~+/=-]{12,})",
    r"(?<![\w-])(?P<value>(?:hf|gh[pousr])_[a-zA-Z0-9]{30,}|(?:sk-|xox[abp]-|glpat-|github_pat_)(?=[\w-]*\d)[\w-]{20,})",
    r"(?s)PRIVATE KEY-----(?P<value>[^-]+)-----END",
)
_OUTSIDE_PYTHON = (  # in Python, a value without quotes is an expression
    _NAME + r"""=(?=(?P<value>[^\s"'&,;()\[\]{}]++))""",
    r"""(?m)^[ \t-]*+(?P<name>[\w.-]++)(?::| =) +(?P<value>[^\s"']\S*+)(?= *\r?$| +#)""",  # YAML and INI
)

_LITERAL = r"""(?s)#[^\n]*|(?P<quote>"{3}|'{3}|"|')(?P<value>(?:\\.|(?!(?P=quote)).)*+)(?P=quote)"""

_known_secrets: set[str] = set()
_searched: list[Any] = []  # the environment and the command line, as they last were. Decoding them takes far longer.


@functools.lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


@functools.lru_cache(4096)
def _is_secret(name: str, value: str) -> bool:
    """Judge a value by the last words of its name, and by how the value looks."""
    *earlier, (before, last) = itertools.pairwise(("", "", *_words(name)))
    in_secrets = any(part.lower() in _SECRETS for part in re.split("[./]", name)[:-1])
    if any(word in _SECRETS or (word in _AMBIGUOUS and first in _ACCESS) for first, word in earlier):
        # DB_PASSWORD_PROD is a secret, while password_file and secret_name only tell of one.
        in_secrets |= last in _STAGES or (last not in ("name", "id") and _looks_made_up(value))
    if not (last in _SECRETS or last in _AMBIGUOUS or in_secrets):
        return False
    if re.fullmatch(r"(?i)\**|none|null|true|false|\$?\{[^:]*\}", value):
        return False
    if re.fullmatch(r"-?[\d.]{1,15}", value):
        return last in _PASSWORDS
    if last in _SECRETS or in_secrets or before in _ACCESS:
        return True
    if last == "token":
        is_vocabulary = before in _VOCABULARY or re.search(r"^[<\[].*[>\]]$|\s", value) is not None
        return not is_vocabulary and len(value) >= (8 if before else 4)
    is_random = re.search(r"(?=[a-zA-Z]{0,19}\d)(?=\d{0,19}[a-zA-Z])[a-zA-Z\d]{20}", value) is not None
    return is_random and before != "cache"


def _looks_made_up(value: str) -> bool:
    """Whether it is no word, path, model or variable name: it has digits in several places, or both cases and one."""
    is_one_word = re.fullmatch(r"(?=.*[a-z])(?=.*\d)[^\s/.]{8,}", value) is not None
    return is_one_word and re.search(r"[A-Z]|\d[a-z]+\d", value) is not None


def _remember(value: str) -> None:
    """Remember a secret, unless harmless text could contain it: a short value, a word like "postgres", or a path."""
    if len(value) >= (16 if value.isalpha() else 8) and not os.path.exists(value):
        _known_secrets.update((value, unquote(value)))


def _secret_spans(text: str, patterns: Sequence[str]) -> Iterator[tuple[int, int]]:
    for pattern in patterns:
        for match in re.finditer(pattern, text):
            name, value = match.groupdict().get("name"), match["value"]
            if not re.match(r"\$?\{|-\w$|\*+$", value) and (name is None or _is_secret(name, value)):
                _remember(value)
                yield match.span("value")


def _python_spans(text: str) -> Iterator[tuple[int, int]]:
    """The string literals that Python source binds to a secret's name, through any expression."""
    source = text.removeprefix("\ufeff").encode(errors="replace").decode()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return  # the patterns still apply
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", source)
    starts = list(itertools.accumulate(map(len, lines), initial=len(text) - len(source)))

    def offset(line: Any, column: Any) -> int:  # columns count bytes
        return int(starts[line - 1] + len(lines[line - 1].encode()[:column].decode()))

    for name, bound in (each for node in ast.walk(tree) for each in _bindings(node)):
        for literal, is_whole in _literals(bound, is_plural=name.endswith(("s", "S"))):
            value = literal.value if isinstance(literal.value, str) else literal.value.decode("latin-1")
            if (is_whole or _looks_made_up(value)) and not re.match(r"\$?\{", value) and _notice(name, value):
                ends = offset(literal.lineno, literal.col_offset), offset(literal.end_lineno, literal.end_col_offset)
                yield from (part.span("value") for part in re.compile(_LITERAL).finditer(text, *ends) if part["value"])


def _bindings(node: Any) -> Iterator[tuple[str, Any]]:
    """The names that one node gives to expressions: as variables, attributes, keys or arguments."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr, ast.keyword)):
        pairs = [(target, node.value) for target in getattr(node, "targets", [getattr(node, "target", node)])]
    elif isinstance(node, ast.Dict):
        pairs = list(zip(node.keys, node.values))
    elif isinstance(node, ast.arguments):
        pairs = [
            *zip([*node.posonlyargs, *node.args][::-1], node.defaults[::-1]),
            *zip(node.kwonlyargs, node.kw_defaults),
        ]
    elif _is_lookup(node):
        pairs = [(node.args[-2], node.args[-1])]
    for target, value in pairs:
        if isinstance(target, (ast.Tuple, ast.List)):
            pairs += zip(target.elts, getattr(value, "elts", itertools.repeat(value)))
        target = getattr(target, "slice", target)
        names = (getattr(target, field, None) for field in ("id", "attr", "arg", "value"))
        yield from ((name, value) for name in names if isinstance(name, str))


def _is_lookup(node: Any) -> bool:
    """Whether it is a call that ends in a name and its value, as ``settings.get("password", "default")`` does."""
    name = (
        isinstance(node, ast.Call) and len(node.args) > 1 and getattr(node.func, "attr", getattr(node.func, "id", ""))
    )
    return name in ("get", "getenv", "putenv", "setdefault", "getattr", "setattr")


def _literals(expression: Any, is_plural: bool) -> Iterator[tuple[Any, bool]]:
    """Each string in an expression, and whether it can be the whole value or item. Others may be names or prompts."""
    pending = [(expression, True)] if expression is not None else []
    for node, is_whole in pending:
        if isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
            yield node, is_whole
        elif not isinstance(node, ast.JoinedStr):
            is_choice = isinstance(node, (ast.BoolOp, ast.IfExp, ast.Lambda, ast.keyword))
            is_choice |= is_plural and isinstance(node, (ast.List, ast.Tuple))
            default = node.args[-1] if _is_lookup(node) else None
            for child in ast.iter_child_nodes(node):
                is_default = child is default or (isinstance(child, ast.keyword) and "default" in (child.arg or ""))
                pending.append((child, is_whole and (is_choice or is_default)))


def _named_arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each word of a command line, the option that it belongs to and its value."""
    for earlier, word in zip(["", *command], command):
        if earlier.startswith("-") and "=" not in earlier and not word.startswith("-"):
            yield earlier, word
        else:
            name, equals, value = word.partition("=")
            yield (name, value) if equals else ("", word)


def _notice(name: str, value: Any) -> bool:
    """Say whether a named value is a secret, and remember one that is."""
    is_secret = type(value) in (str, int) and _is_secret(name, str(value))
    if is_secret:
        _remember(str(value))
    return is_secret


def notice(variables: Mapping[Any, Any]) -> None:
    """Remember the secrets among named strings, such as an object's attributes."""
    for name, value in list(variables.items()):
        if type(value) is str:
            _notice(str(name), value)


def remember_global_secrets() -> None:
    """Remember the secrets among the global variables of the user's modules, such as an imported ``API_KEY``."""
    for name, module in sys.modules.copy().items():
        if is_users_module(name):
            notice(getattr(module, "__dict__", {}))


def redact(text: str, is_python: bool = False) -> str:
    """``text`` with ``***`` for each secret. Python source stays valid."""
    if len(text) < 8:  # too short to contain a remembered secret, or a name with a value
        return text
    if _searched != (process := [dict(getattr(os.environ, "_data", os.environ)), list(sys.argv)]):
        for name, value in (*os.environ.items(), *_named_arguments(sys.argv)):
            _notice(name, value)
        _searched[:] = process
    spans = list(_secret_spans(text, _IN_ANY_TEXT if is_python else (*_IN_ANY_TEXT, *_OUTSIDE_PYTHON)))
    spans += _python_spans(text) if is_python else ()
    for secret in [secret for secret in _known_secrets.copy() if secret in text]:
        spans += (match.span() for match in re.finditer(re.escape(secret), text))
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def redact_value(name: str, value: Any) -> Any:
    """A named value, replaced by ``***`` if it is a secret. Otherwise the strings inside it are redacted."""
    if isinstance(value, dict):
        notice(value)  # first, since an earlier item may quote a later one
        return {key: redact_value(f"{name}/{key}", item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(redact_value(name, item) for item in value)
    if _notice(name, value):
        return REDACTED
    return redact(value) if isinstance(value, str) else value


def redact_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    """Named values, such as hyperparameters, without their secrets."""
    return dict(redact_value("", dict(values)))


def redact_command(command: Sequence[str]) -> list[str]:
    """A command line without the secrets in ``--token X``, ``--token=X``, ``api_key=X`` and URLs."""
    named = zip(command, _named_arguments(command))
    words = [word.removesuffix(value) + REDACTED if _notice(name, value) else word for word, (name, value) in named]
    return list(map(redact, words))


@contextlib.contextmanager
def redacting_errors() -> Iterator[None]:
    """Replace another library's exception if it, or one in its chain, quotes a secret. An OSError keeps its type."""
    try:
        yield
    except Exception as error:
        texts = ["".join([*traceback.format_exception_only(each), repr(each)]) for each in _exception_chain(error)]
        if all(redact(text) == text for text in texts):
            raise
        built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        kind = built_in if issubclass(built_in, OSError) else RuntimeError
        raise kind(redact(f"{type(error).__name__}: {error}")) from None


def _exception_chain(error: BaseException | None) -> list[BaseException]:
    """The exceptions that a traceback prints."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return chain
